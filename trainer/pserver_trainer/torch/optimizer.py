"""The optimizer of a model's tables."""

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from pserver_kernels import SelectedRows
from pserver_kernels.errors import BadValue
from pserver_proto.checks import as_number

from ..client import Client
from ..connection import connection_of, router_of
from .callers import caller
from .capture import outside_graphs
from .drop_in.stand_in import StandIn
from .norms import joint_squares, squares
from .pushing import Gradient, Share, has_peers, push
from .remote import remotes_in, source_of
from .selections import ids_of
from .sources import Source

_FIXED_SETTINGS = (
    "weight_decay",
    "momentum",
    "dampening",
    "nesterov",
    "betas",
    "eps",
    "lr_decay",
    "maximize",
)


class TableParameter(torch.Tensor):
    """An empty tensor that stands for a table in a parameter group.

    Its `grad` is the merged gradient's values, as real numbers. `GradScaler` checks and unscales them in place
    like any other. They are merged only when asked for, so a plain step pays nothing for this.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    gradient: Gradient

    @classmethod
    def of(cls, gradient: Gradient) -> "TableParameter":
        parameter = torch.empty(0, device="cpu").as_subclass(cls)
        parameter.gradient = gradient
        return parameter

    @property
    def grad(self) -> torch.Tensor | None:
        if caller() == "torch.distributed.checkpoint.state_dict":
            raise TypeError(
                "get_state_dict and set_state_dict do not take a pserver.torch.Optimizer, whose parameters are "
                "not the model's; save its state_dict() beside theirs, or use offload(..., drop_in=True)"
            )
        source = self.gradient.sources[0]
        if isinstance(source, StandIn) and source.pieces():
            return source.parameter.grad
        # A GradScaler on a GPU copies its scale to the CPU without waiting for the copy.
        is_on_gpu = source.device.type == "cpu" and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        return self.gradient.values_on(torch.device("cuda") if is_on_gpu else source.device)

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is not None:
            raise TypeError(
                f"the gradient of {self.gradient.table!r} can only be changed in place, or set to None"
            )
        self.gradient.discard()


class Optimizer(torch.optim.Optimizer):
    """The optimizer of the remote modules in `model`. It pushes their gradients, and the shards apply them.

    There is one parameter group per table, with its name under "table" and its rate under "lr". With `wait=False`,
    `step` leaves the push to the background, and the client's next call raises its error.
    """

    # With this, GradScaler calls `step` after an overflow too, so that the other ranks are not left waiting.
    _step_supports_amp_scaling = True

    def __init__(self, client: Client, model: nn.Module, *, wait: bool = True) -> None:
        if not isinstance(client, Client) or not isinstance(model, nn.Module):
            raise TypeError(
                f"the arguments are a {type(client).__name__} and a {type(model).__name__}, "
                "expected what pserver.connect returns and an nn.Module"
            )
        if client.mode == "read":
            raise ValueError("this client is read-only; connect with mode='async' or 'sync' to train")
        self._client = client
        self._wait = wait
        groups = []
        for place, (name, sources) in enumerate(_sources_by_table(client, model).items()):
            for source in sources:
                source.has_optimizer = True
                source.is_summed_first = source is sources[0]
                if isinstance(source, StandIn):
                    source.scheduled_rate = functools.partial(_rate_in, weakref.ref(self), place)
            gradient = Gradient(sources)
            groups.append(
                {"params": [TableParameter.of(gradient)], "table": name, "lr": gradient.table.optimizer.lr}
            )
        super().__init__(groups, {"lr": groups[0]["lr"]})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        params = param_group["params"]
        if not (isinstance(params, list) and len(params) == 1 and isinstance(params[0], TableParameter)):
            raise TypeError(
                "this optimizer updates only tables; give dense parameters to one from torch.optim"
            )
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the rates. Moments and accumulators are on the shards, and `client.load` restores those."""
        saved = [group.get("table") for group in state_dict["param_groups"]]
        if saved != (present := [group["table"] for group in self.param_groups]):
            raise ValueError(f"the state is of the tables {saved}, expected {present}")
        super().load_state_dict(state_dict)

    def __getstate__(self) -> NoReturn:
        raise TypeError("a pserver.torch.Optimizer cannot be pickled or copied; save its state_dict()")

    def _gradients(self) -> list[Gradient]:
        return [group["params"][0].gradient for group in self.param_groups]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discard the gradients. Rows with a zero gradient would count as touched, so none are kept."""
        for gradient in self._gradients():
            gradient.discard()

    @outside_graphs
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One push, which uses up the gradients. In sync mode every rank calls it, with or without any."""
        with torch.enable_grad():
            loss = closure() if closure else None
        try:
            shares = [Share(group["params"][0].gradient, group["lr"]) for group in self.param_groups]
            self._check_settings()
            if shares := [share for share in shares if share.gradient.sources[0].takes_turn("pserver")]:
                wait = self._wait and all(share.gradient.sources[0].waits for share in shares)
                push(self._client, shares, self, wait=wait)
        finally:
            self.zero_grad()
        return loss

    def _check_settings(self) -> None:
        for group in self.param_groups:
            for name in filter(group.get, _FIXED_SETTINGS):
                problem = BadValue(
                    f"table {group['table']!r}: its parameter group sets {name}, but only lr can change there; "
                    "give the table its rule when it is made, as in pserver.SGD(momentum=0.9, decay=0.01)"
                )
                connection_of(self._client).refuse_push(problem)

    def _multiply(self, factor: float) -> None:
        for gradient in self._gradients():
            gradient.gathered().multiply(factor)

    @outside_graphs
    @torch.no_grad()
    def clip_grad_norm_(
        self,
        max_norm: float,
        parameters: Iterable[torch.Tensor] | torch.Tensor = (),
        *,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> torch.Tensor:
        """Scale the tables' gradients and those of the dense `parameters` to a joint 2-norm of at most `max_norm`.

        It returns the norm that they had. In a synchronous job that has `torch.distributed`, or given a
        `process_group`, it is collective, and the norm is that of all ranks' combined gradient.
        """
        limit = math.inf if max_norm == math.inf else as_number(max_norm, "max_norm")
        dense = self._dense_gradients([parameters] if isinstance(parameters, torch.Tensor) else parameters)
        norm = math.sqrt(self._squares(process_group) + sum(map(squares, dense)))
        if norm < math.inf and (factor := limit / (norm + 1e-6)) < 1:
            self._multiply(factor)
            for gradient in dense:
                gradient.mul_(factor)
        elif limit < math.inf and not norm < math.inf:
            # Finite rows must not go unclipped because a dense gradient overflowed. Those that are not finite
            # stay so, for the step to name the cause.
            self._multiply(0.0)
        return torch.tensor(norm, dtype=torch.float64, device="cpu")

    def _dense_gradients(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        sources = [gradient.sources[0] for gradient in self._gradients()]
        stand_ins = {source.parameter for source in sources if isinstance(source, StandIn)}
        dense = [
            p for p in dict.fromkeys(parameters) if p not in stand_ins and not isinstance(p, TableParameter)
        ]
        if any(hasattr(p, "_is_flat_param") or hasattr(p, "_fsdp_flattened") for p in dense):
            raise TypeError(
                "clip_grad_norm_ cannot find the norm of parameters that FullyShardedDataParallel (FSDP1) has "
                "flattened; use fully_shard (FSDP2) or DistributedDataParallel"
            )
        return [p.grad for p in dense if p.grad is not None]

    def _squares(self, group: "dist.ProcessGroup | None") -> float:
        client = self._client
        pieces = [gradient.gathered().merged() for gradient in self._gradients()]
        merged = [SelectedRows(ids_of(piece.selection), piece.values, None) for piece in pieces]
        if group is None and not has_peers(client):
            return sum(squares(torch.from_numpy(rows.values)) for rows in merged)
        if client.mode == "sync" and (ranks := dist.get_world_size(group)) != client.world_size:
            raise ValueError(
                f"the process group has {ranks} ranks, but the job has {client.world_size}; "
                "pass the job's ranks as process_group"
            )
        means = [router_of(gradient.table).spec.reduce == "mean" for gradient in self._gradients()]
        return joint_squares(merged, [1 / client.world_size if mean else 1 for mean in means], group)


def _sources_by_table(client: Client, model: nn.Module) -> dict[str, list[Source]]:
    by_name: dict[str, list[Source]] = {}
    for source in dict.fromkeys(map(source_of, remotes_in(model))):
        if connection_of(source.table) is not connection_of(client):
            raise ValueError(f"{source.table!r} belongs to another client than the optimizer's")
        by_name.setdefault(source.table.name, []).append(source)
    if not by_name:
        raise ValueError(
            f"the {type(model).__name__} has no pserver.torch modules; call pserver.torch.offload first"
        )
    for name, sources in by_name.items():
        if len(sources) > 1 and any(source.has_parameter for source in sources):
            raise ValueError(
                f"table {name!r} is behind a drop-in module and another; have them share one weight before offload"
            )
    return by_name


def _rate_in(reference: "weakref.ref[Optimizer]", place: int) -> float | None:
    """The rate of one group of the optimizer, if that has been moved from the table's own."""
    if (optimizer := reference()) is None:
        return None
    group = optimizer.param_groups[place]
    return None if group["lr"] == group["params"][0].gradient.table.optimizer.lr else float(group["lr"])
