"""A table's rows with the largest inner products: checks the queries, and starts again if a shard ends the view."""

import logging
from typing import Any

import numpy as np

from pserver_kernels.arrays import HostArray, Indices, as_integer, as_real, as_values, is_cupy
from pserver_kernels.errors import BadType, BadValue
from pserver_proto.errors import PServerError, ViewLost
from pserver_proto.tables.spec import TableSpec

from .batches.routing import Router
from .connection import Connection
from .copies import FROZEN_TRIES, close_reader
from .protocol.ranking import rank
from .protocol.shards import Lend, Op, Shards
from .protocol.views import Reader

logger = logging.getLogger("pserver")


def top_k(connection: Connection, router: Router, queries: Any, k: int) -> tuple[Indices, HostArray]:
    spec = router.spec
    k = as_integer(k, f"{spec}: k")
    checked = _checked(spec, queries)
    ids, scores = _rank(connection, router, as_real(checked.reshape(-1, spec.dim)), k)
    shape = (*checked.shape[:-1], ids.shape[1])
    return ids.reshape(shape), scores.reshape(shape)


def _checked(spec: TableSpec, queries: Any) -> HostArray:
    """A copy on the host, in double precision."""
    given = as_values(queries, f"{spec}: queries")
    if given.shape[-1:] != (spec.dim,):
        raise BadValue(
            f"{spec}: queries have shape {given.shape}, expected ({spec.dim},) or (..., {spec.dim})"
        )
    if given.dtype.kind == "c" and spec.dtype.kind != "c":
        raise BadType(f"{spec}: queries have dtype {given.dtype}, expected real numbers, as the table has")
    given = given.get() if is_cupy(given) else given
    with np.errstate(over="ignore"):
        checked: HostArray = given.astype(np.promote_types(spec.dtype, np.float64), order="C")
    if not (finite := np.isfinite(checked)).all():
        place = np.unravel_index(finite.argmin(), finite.shape)
        raise BadValue(
            f"{spec}: queries[{', '.join(map(str, place))}] is {checked[place]}, expected a finite number"
        )
    return checked


def _rank(connection: Connection, router: Router, queries: HostArray, k: int) -> tuple[Indices, HostArray]:
    """Unlike a save, it never falls back on making writers wait."""

    def start(shards: Shards, lend: Lend) -> Op[tuple[Indices, HostArray]]:
        return rank(shards, reader, router.on(shards).spec, queries, k, lend)

    spec, tries_left = router.spec, FROZEN_TRIES
    while True:
        reader = Reader(connection.shards)
        try:
            return connection.read_with_buffers(start)
        except ViewLost as error:
            tries_left -= 1
            if not tries_left:
                raise PServerError(f"{spec}: top_k() lost its view {FROZEN_TRIES} times: {error}") from None
            logger.warning("%s; starting top_k() again", error)
        finally:
            close_reader(connection.transport, reader)
