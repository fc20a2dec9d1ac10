"""Lists the public Python names. Importing this has no effect; `describe` replaces the extras in its process."""

import ast
import dataclasses
import importlib
import inspect
import sys
import textwrap
from unittest import mock

MODULES = ["pserver", "pserver.aio", "pserver.autograd", "pserver.ray", "pserver.torch"]
MODULES += ["pserver.lightning", "pserver.transformers"]
# Python adds special methods of its own, which differ from version to version, so only these are listed.
OPERATORS = "add sub mul truediv matmul pow"
SPECIAL = {
    f"__{name}__"
    for name in f"aenter aexit enter exit call getitem iter len abs neg {OPERATORS}".split()
    + [f"r{operator}" for operator in OPERATORS.split()]
}


def describe():
    """Return `{heading: {fact: {...}}}`."""
    _stand_in_for_extras()
    modules = [importlib.import_module(name) for name in MODULES]
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in modules
        for name in sorted(module.__all__)
    }
    public = {value: name for name, value in exported.items()}
    return dict(
        (f"class {name}", _class(value, public)) if inspect.isclass(value) else _function(name, value)
        for name, value in exported.items()
    )


def _stand_in_for_extras():
    torch = mock.MagicMock()
    torch.nn.Module = type("Module", (), {"__module__": "torch.nn"})
    torch.optim.Optimizer = type("Optimizer", (), {"__module__": "torch.optim"})
    torch.Tensor = type("Tensor", (), {})
    torch.autograd.Function = type("Function", (), {})
    torch.compiler.disable = torch.no_grad.return_value = lambda function: function
    for name in (
        "",
        ".autograd",
        ".distributed",
        ".nn",
        ".optim",
        ".optim.optimizer",
        ".utils._pytree",
        ".utils.weak",
    ):
        sys.modules["torch" + name] = torch
    trainers = mock.MagicMock(CheckpointIO=object, ExportableState=object)
    trainers.Callback = type("Callback", (), {"__module__": "lightning"})
    trainers.TrainerCallback = type("TrainerCallback", (), {"__module__": "transformers"})
    for name in ("pytorch", "pytorch.plugins.io", "pytorch.strategies"):
        sys.modules["lightning." + name] = trainers
    for name in ("lightning", "transformers", "transformers.trainer_callback"):
        sys.modules[name] = trainers
    for name in ("ray", "ray.util", "ray.util.scheduling_strategies"):
        sys.modules[name] = mock.MagicMock()


def _function(name, function, *, method=False):
    function = inspect.unwrap(function)
    waits = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    # Python passes a special method's arguments itself.
    parameters = [] if name in SPECIAL else list(inspect.signature(function).parameters.values())[method:]
    facts = {_parameter(number, parameter): {} for number, parameter in enumerate(parameters, 1)}
    return f"{'async ' * waits}def {name}", facts


def _parameter(number, parameter):
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        return "*args" if parameter.kind is parameter.VAR_POSITIONAL else "**kwargs"
    place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{number}: "
    default = ", required" if parameter.default is parameter.empty else f" = {parameter.default!r}"
    return f"{place}{parameter.name}{default}"


def _class(kind, public):
    own = [base for base in kind.__mro__ if base.__module__.startswith("pserver")]
    bases = [
        public.get(base) or f"{base.__module__}.{base.__name__}".removeprefix("builtins.")
        for base in kind.__mro__[1:]
        if base in public or (base not in own and base not in (object, BaseException))
    ]
    facts = {f"is a {base}": {} for base in sorted(bases)}
    members = {name: value for base in reversed(own) for name, value in _members(base).items()}
    if "Made by" in (kind.__doc__ or ""):
        del members["__init__"]
    for name, value in sorted(members.items()):
        if name.startswith("_") and name not in {"__init__", *SPECIAL}:
            continue
        if callable(getattr(value, "__func__", value)):
            heading, parameters = _function(name, getattr(kind, name), method=inspect.isfunction(value))
            facts[heading] = parameters
        else:
            facts[f".{name}"] = {}
    return facts


def _members(kind):
    """What the class defines, and None for each attribute that its instances are given."""
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind))))
    stored = [
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    ]
    fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    return dict(vars(kind)) | dict.fromkeys(stored + fields)
