"""The optimizer of a model's tables."""

import logging
import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn

from pserver_kernels.arrays import as_real
from pserver_proto.checks import as_number
from pserver_proto.errors import StepSkipped

from ..client import Client
from ..connection import connection_of, router_of
from .gradients import Gradient, TableParameter
from .modules import RemoteModule, pieces_of
from .norms import joint_squares, squares

logger = logging.getLogger("pserver")


class Optimizer(torch.optim.Optimizer):
    """The optimizer of the remote modules in `model`. It pushes their gradients, and the shards apply them.

    There is one parameter group per table, with its name under "table" and its rate under "lr".
    """

    # With this, GradScaler calls `step` after an overflow too, so that the other ranks are not left waiting.
    _step_supports_amp_scaling = True

    def __init__(self, client: Client, model: nn.Module) -> None:
        if not isinstance(client, Client) or not isinstance(model, nn.Module):
            raise TypeError(
                f"the arguments are a {type(client).__name__} and a {type(model).__name__}, "
                "expected what pserver.connect returns and an nn.Module"
            )
        if client.mode == "read":
            raise ValueError("this client is read-only; connect with mode='async' or 'sync' to train")
        by_name: dict[str, list[RemoteModule]] = {}
        for module in model.modules():
            if isinstance(module, RemoteModule):
                if connection_of(module.table) is not connection_of(client):
                    raise ValueError(f"{module.table!r} belongs to another client than the optimizer's")
                by_name.setdefault(module.table.name, []).append(module)
        if not by_name:
            raise ValueError(
                f"the {type(model).__name__} has no pserver.torch modules; call pserver.torch.offload first"
            )
        self._client = client
        groups = []
        for name, modules in by_name.items():
            gradient = Gradient(modules[0].table, list(map(pieces_of, modules)))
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
            gradient.clear()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One push, which uses up the gradients. In sync mode every rank calls it, with or without any."""
        with torch.enable_grad():
            loss = closure() if closure else None
        try:
            if hasattr(self, "found_inf"):
                self._push_scaled(bool(self.found_inf), getattr(self, "grad_scale", None))
            else:
                self._push()
        except BaseException:
            # GradScaler removes these only after a success, and would multiply a leftover into its next scale.
            for name in ("found_inf", "grad_scale"):
                vars(self).pop(name, None)
            raise
        finally:
            self.zero_grad()
        return loss

    def _push(self) -> None:
        gradients = {gradient.table: gradient.joined() for gradient in self._gradients() if gradient}
        rates = {group["params"][0].gradient.table: group["lr"] for group in self.param_groups}
        self._client.push(gradients, lr=rates)

    def _push_scaled(self, overflowed: bool, scale: torch.Tensor | None) -> None:
        if overflowed:
            if self._client.mode == "sync":
                self._client.skip_step("its gradient overflowed at the GradScaler's scale")
            return
        if scale is not None:
            self._multiply(1 / float(scale))
        try:
            self._push()
        except StepSkipped as error:
            if _has_peers(self._client):
                logger.warning(
                    "%s; after an overflow on only some ranks their scales differ, which DDP does not allow for. "
                    "Use a ShardedGradScaler, and call its unscale_ before its step",
                    error,
                )

    def _multiply(self, factor: float) -> None:
        for gradient in self._gradients():
            torch.from_numpy(as_real(gradient.merged().values)).mul_(factor)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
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
        listed = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        dense = [
            p.grad for p in dict.fromkeys(listed) if p.grad is not None and not isinstance(p, TableParameter)
        ]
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

    def _squares(self, group: "dist.ProcessGroup | None") -> float:
        client = self._client
        merged = [gradient.merged() for gradient in self._gradients()]
        if group is None and not _has_peers(client):
            return sum(squares(torch.from_numpy(rows.values)) for rows in merged)
        if client.mode == "sync" and (ranks := dist.get_world_size(group)) != client.world_size:
            raise ValueError(
                f"the process group has {ranks} ranks, but the job has {client.world_size}; "
                "pass the job's ranks as process_group"
            )
        means = [router_of(gradient.table).spec.reduce == "mean" for gradient in self._gradients()]
        return joint_squares(merged, [1 / client.world_size if mean else 1 for mean in means], group)


def _has_peers(client: Client) -> bool:
    """Whether there are other ranks that `torch.distributed` can reach."""
    return client.world_size > 1 and dist.is_available() and dist.is_initialized()
