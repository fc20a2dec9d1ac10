"""Turns an `nn.Embedding`, an `nn.EmbeddingBag` or a subclass into a drop-in module, in place, and back."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn, Self

import torch
from torch import nn

from ..callers import caller
from ..calls import bags_lookup, is_jagged, rows_lookup
from ..capture import check_eager, may_be_captured, outside_graphs
from ..lookups import Lookup
from ..remote import Remote
from .stand_in import SHAPE, StandIn
from .state_dicts import StateEntry
from .weight import Weight
from .whole_table import WholeTable

OWN_NAMES = ("table", "prefetch", "pending_gradient")
"""The public attributes that a module gains."""
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_in_forward: ContextVar[nn.Module | None] = ContextVar("pserver_module", default=None)


class Shared(NamedTuple):
    """What all the modules of one table have."""

    whole: WholeTable
    weight: Weight
    entry: StateEntry


class DropIn(Remote):
    """Comes before the module's own class, whose `forward` still runs and finds a `Weight` in `self.weight`.

    The parameter that is registered as "weight" is the stand-in.
    """

    _shared: Shared
    _was_sparse: bool

    @property
    def weight(self) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return self._pulled()
        registered, whole = self._parameters["weight"], self._shared.whole
        assert registered is not None
        if _in_forward.get() is not self:
            if caller().startswith("torch.distributed."):
                return registered  # FSDP2 and checkpoints find a parameter by its name.
            whole.check_fits()
        # `torch.func.functional_call` may have put a whole matrix there, for the length of one call.
        return self._shared.weight if registered.shape == SHAPE else registered

    @outside_graphs
    def _pulled(self) -> torch.Tensor:
        """A compiled graph takes only plain tensors."""
        return (
            self._shared.weight
            if _in_forward.get() is self
            else self._shared.whole.rows(differentiable=True, watched=False)
        )

    @outside_graphs
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if may_be_captured(ids := args[0] if args else None):
            check_eager(self._source.subject, ids, frozen=True)
        self._shared.entry.verify()
        if is_jagged(ids) and _has_stock_forward(self):
            return self._pull(*args, **kwargs)[
                0
            ]  # In F.embedding, jagged ids would ask for the whole weight.
        token = _in_forward.set(self)
        try:
            return super().forward(*args, **kwargs)
        finally:
            _in_forward.reset(token)

    def _lookups(
        self: Any,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> list[Lookup]:
        """What torch's own `forward` would look up."""
        self._shared.entry.verify()
        source = self._source
        if isinstance(self, nn.Embedding):
            return [rows_lookup(source, input, self.padding_idx, self.scale_grad_by_freq)]
        lookup = bags_lookup(
            source,
            input,
            offsets,
            per_sample_weights,
            mode=self.mode,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
            scale_grad_by_freq=self.scale_grad_by_freq,
        )
        return [lookup]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif (library := caller()).startswith(
            "torch.distributed.fsdp._fully_shard"
        ) or "_composable" in library:
            self._parameters[name] = value
            if hasattr(value, "full_tensor"):
                self._shared.whole.stand_in.sharded = value
        elif value is not self._shared.weight:
            self._refuse_replacement(library)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            self._refuse_replacement(caller())
        super().__delattr__(name)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            self._refuse_replacement(caller())
        super().register_parameter(name, param)

    def _refuse_replacement(self, library: str) -> NoReturn:
        if library.startswith("torch.distributed.fsdp"):
            raise RuntimeError(
                f"{self._source.subject} FullyShardedDataParallel (FSDP1) cannot flatten its stand-in parameter; "
                "use fully_shard (FSDP2) or DistributedDataParallel"
            )
        raise RuntimeError(
            f"{self._source.subject} its .weight is on the shards, so it cannot be replaced, tied or parametrized; "
            "set the rows with module.weight.data.copy_(values), or do this before offload or after onload"
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """`to`, `half` and the like convert the stand-in, and outputs follow it. `to_empty` loses its value."""
        stand_in = self._shared.whole.stand_in
        stand_in.check_value()
        stand_in.release_grad()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if stand_in.sharded is not None:
            stand_in.sharded = stand_in.in_module
        stand_in.reset_value()
        stand_in.adopt_grad()
        return self

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise RuntimeError(f"{self._source.subject} DataParallel cannot copy it; use DistributedDataParallel")

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # Tracers ask for the variables, and mean the model's parameters.
            destination[prefix + "weight"] = self._shared.entry.save()

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, *lists: Any
    ) -> None:
        key, (missing, _, errors) = prefix + "weight", lists
        hooks, parameter = self._load_state_dict_pre_hooks, self._parameters.pop("weight")
        try:
            for hook in hooks.values():
                hook(state_dict, prefix, metadata, strict, *lists)
            self._load_state_dict_pre_hooks = {}
            others = {name: value for name, value in state_dict.items() if name != key}
            super()._load_from_state_dict(others, prefix, metadata, strict, *lists)
        finally:
            self._load_state_dict_pre_hooks = hooks
            _put_first(self._parameters, "weight", parameter)
        if key not in state_dict:
            missing.append(key)
        elif problem := self._shared.entry.load(state_dict[key]):
            errors.append(f"{key}: {problem}")

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, on pserver as {self.table.name!r}"


def _put_first(entries: dict[str, Any], key: str, value: object) -> None:
    """An optimizer's state is saved by the order of the parameters."""
    rest = dict(entries)
    entries.clear()
    entries.update({key: value} | rest)


@functools.cache
def _drop_in_class(base: type) -> type:
    """It has the name of `base` and equals it, since code such as `if type(module) == nn.Embedding` is common."""
    comparisons = {"__eq__": lambda kind, other: other is kind or other is base, "__hash__": type.__hash__}
    metaclass = type("DropInType", (type(base),), comparisons)
    return metaclass(base.__name__, (DropIn, base), {"__module__": __name__})  # type: ignore[no-any-return]


def base_class(module: nn.Module) -> type:
    """The class that a drop-in module had before."""
    return next(kind.__bases__[1] for kind in type(module).__mro__ if kind.__bases__[0] is DropIn)


def convert(modules: list[Any], stand_in: StandIn, limit: int) -> None:
    """The modules share one weight, and `stand_in` has the first one's parameters."""
    weight = modules[0].weight
    parameter = stand_in.new_parameter(weight)
    for module in modules:
        module._parameters["weight"] = parameter
    whole = WholeTable(stand_in, len(weight), limit)
    shared = Shared(whole, Weight(whole, attached=True), StateEntry(whole))
    for module in modules:
        # DDP expects a sparse gradient of a module that says so.
        vars(module).update(
            _source=stand_in,
            _shared=shared,
            _was_sparse=module.sparse,
            sparse=False,
        )
        base: type = type(module)
        module.__class__ = _drop_in_class(base)


def revert(module: DropIn, weight: nn.Parameter) -> None:
    module.__class__ = base_class(module)
    attributes = vars(module)
    attributes["sparse"] = attributes.pop("_was_sparse")
    del attributes["_source"], attributes["_shared"]
    module._parameters["weight"] = weight


def shared_of(module: DropIn) -> Shared:
    return module._shared


def has_own_forward(module: nn.Module) -> bool:
    """Whether calling a drop-in module does more than look up rows."""
    if not isinstance(module, DropIn):
        return False
    has_hooks = any(getattr(module, kind) for kind in HOOKS)
    return has_hooks or "forward" in vars(module) or not _has_stock_forward(module)


def _has_stock_forward(module: DropIn) -> bool:
    base: Any = base_class(module)
    return base.forward in (nn.Embedding.forward, nn.EmbeddingBag.forward)
