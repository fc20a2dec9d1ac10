"""One step of some tables, for any optimizer that takes it, with or without a GradScaler."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from pserver_kernels.arrays import as_real
from pserver_proto.checks import unboxed
from pserver_proto.errors import StepSkipped

from ..client import Client
from ..connection import Connection, connection_of
from .capture import span
from .gradients import Piece, concatenate
from .sources import Source

logger = logging.getLogger("pserver")


class Gradient:
    """One table's pending gradient: what the sources of its modules have gathered."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = sources
        self.table = sources[0].table
        self._staged: tuple[torch.Tensor, torch.Tensor] | None = None
        """The merged values, and a copy of them on another device, which the caller may have changed."""
        self._is_lent = False
        """Whether the caller has been given the merged values themselves."""

    def _pieces(self) -> list[Piece]:
        if self._staged:
            self._staged[0].copy_(self._staged[1])
            self._staged = None
        return [piece for source in self.sources for piece in source.pieces()]

    def joined(self, *, private: bool) -> Piece | None:
        """With `private`, no `grad` that the caller has kept can change it."""
        pieces = self._pieces()
        if len(pieces) != 1:
            return concatenate(pieces, self.table) if pieces else None
        (piece,) = pieces
        return piece._replace(values=piece.values.copy()) if private and self._is_lent else piece

    def gathered(self) -> Source:
        """The first source, once all the pieces have been moved to it."""
        pieces = self._pieces()
        for source in self.sources[1:]:
            source.discard()
        self.sources[0].pieces()[:] = pieces
        return self.sources[0]

    def values_on(self, device: torch.device) -> torch.Tensor:
        """The merged gradient as real numbers. Changing them changes the step."""
        if not self._staged or sum(len(source.pieces()) for source in self.sources) > 1:
            values = torch.from_numpy(as_real(self.gathered().merged().values))
            if (there := _moved(values, device)) is values:
                self._is_lent = True
                return values
            self._staged = values, there
        return self._staged[1]

    def discard(self) -> None:
        self._staged = None
        self._is_lent = False
        for source in self.sources:
            source.discard()


def _moved(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    return values.to(device)


class Share(NamedTuple):
    """One table's part in a step."""

    gradient: Gradient
    lr: float


def push(
    client: Client, shares: Sequence[Share], optimizer: torch.optim.Optimizer, *, wait: bool = True
) -> None:
    """A GradScaler that leaves the unscaling to `optimizer` has given it `found_inf` and `grad_scale`."""
    try:
        with span("pserver.push"):
            if not hasattr(optimizer, "found_inf"):
                send = _prepared(client, shares, wait)
            elif optimizer.found_inf:
                send = functools.partial(_skip, client)
            else:
                scale = getattr(optimizer, "grad_scale", None)
                for gradient, _ in shares if scale is not None else ():
                    gradient.gathered().unscale(float(scale))  # type: ignore[arg-type]
                send = functools.partial(_despite_overflows, client, _prepared(client, shares, wait))
            _send(connection_of(client), send, wait)
    except BaseException:
        # GradScaler removes these only after a success, and would multiply a leftover into its next scale.
        for name in ("found_inf", "grad_scale"):
            vars(optimizer).pop(name, None)
        raise


def _send(connection: Connection, send: Callable[[], None], wait: bool) -> None:
    """A step cannot be made again, so it leaves the error of an earlier push in the background to the next lookup."""
    if not wait:
        connection.push_later(send)
    elif connection.has_background_pushes:
        connection.push_later(send).result()
    else:
        send()


def _prepared(client: Client, shares: Sequence[Share], wait: bool) -> Callable[[], Any]:
    """The push, which no longer depends on what the sources hold."""
    gradients = {
        gradient.table: piece.for_push(gradient.sources[0].bound)
        for gradient, _ in shares
        if (piece := gradient.joined(private=not wait)) is not None
    }
    # A scheduler changes a rate that is a tensor in place.
    rates = {gradient.table: unboxed(lr) for gradient, lr in shares}
    return functools.partial(client.push, gradients, lr=rates)


def _skip(client: Client) -> None:
    if client.mode == "sync":
        client.skip_step("its gradient overflowed at the GradScaler's scale")


def _despite_overflows(client: Client, send: Callable[[], None]) -> None:
    try:
        send()
    except StepSkipped as error:
        if has_peers(client):
            logger.warning(
                "%s; after an overflow on only some ranks their scales differ, which DDP does not allow for. "
                "Use a ShardedGradScaler, and call its unscale_ before its step",
                error,
            )


def has_peers(client: Client) -> bool:
    """Whether there are other ranks that `torch.distributed` can reach."""
    return client.world_size > 1 and dist.is_available() and dist.is_initialized()
