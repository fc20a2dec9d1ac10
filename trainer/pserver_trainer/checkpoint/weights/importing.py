"""Importing: check a whole file of weights, and then assign its rows piece by piece."""

import contextlib
import os
from collections.abc import Iterator

import numpy as np

from pserver_kernels.arrays import HostArray, Indices, as_ids, as_real
from pserver_kernels.errors import BadValue
from pserver_proto.errors import CheckpointError, PServerError
from pserver_proto.formats.row_files import ROW_FILE_BYTES, check_contents
from pserver_proto.jobs import remaining_ranks
from pserver_proto.tables.spec import TableSpec
from pserver_proto.tables.stored_values import check_storable

from ...batches.routing import Router
from ...connection import Connection
from ...protocol.member import newest_job
from ..places import place_of
from ..progress import progress
from ..repeats import RepeatFinder
from .weight_files import WeightFile, open_weights


def import_rows(connection: Connection, router: Router, path: str | os.PathLike[str], key: str | None) -> int:
    connection.session.check_writable()
    with contextlib.ExitStack() as stack:
        try:
            file = open_weights(place_of(path), key, stack)
            _verify(file, router.spec)
        except Exception as error:  # Parsers raise all kinds, and the other ranks must hear of any.
            cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
            refusal = BadValue(f"cannot import {str(path)!r} into {router.spec}: {cause}")
            connection.write(lambda _: connection.session.refuse(refusal, assign=True))
        _assign(connection, router, file)
    return file.rows


def _pieces(file: WeightFile, spec: TableSpec) -> Iterator[tuple[Indices, HostArray]]:
    for ids, weights in file.pieces(max(1, ROW_FILE_BYTES // (spec.dim * spec.dtype.itemsize + 8))):
        if ids.dtype.kind not in "iu":
            raise BadValue(f"the ids have dtype {ids.dtype}, expected integers; hash_ids makes those of text")
        yield as_ids(np.asarray(ids)), _as_rows(weights, spec)


def _as_rows(weights: HostArray, spec: TableSpec) -> HostArray:
    is_complex, shape = spec.dtype.kind == "c", weights.shape[1:]
    if weights.dtype.kind not in ("fc" if is_complex else "f"):
        raise BadValue(f"the weights have dtype {weights.dtype}, and the table {spec.dtype}")
    with np.errstate(over="ignore"):
        if is_complex and weights.dtype.kind == "f" and shape == (spec.dim, 2):
            return np.ascontiguousarray(weights, spec.precision).view(spec.dtype).reshape(-1, spec.dim)
        if shape != (spec.dim,):
            raise BadValue(f"a row has shape {shape}, expected ({spec.dim},)")
        return np.ascontiguousarray(weights, spec.dtype)


def _verify(file: WeightFile, spec: TableSpec) -> None:
    if spec.height is not None and file.rows > spec.height:
        raise BadValue(f"it has {file.rows} rows, more than the table's height, {spec.height}")
    with RepeatFinder(file.rows) as finder, progress("verifying", file.rows) as bar:
        for ids, rows in _pieces(file, spec):
            if spec.height is not None and (outside := ids.view(np.uint64) >= spec.height).any():
                raise BadValue(f"id {ids[outside][0]} is outside [0, {spec.height})")
            check_contents(spec, {"ids": ids, "values": as_real(rows)})
            check_storable(spec, ids, as_real(rows))
            finder.add(ids)
            bar.update(len(ids))
        if (repeat := finder.find()) is not None:
            raise BadValue(f"it has id {repeat} twice")


def _assign(connection: Connection, router: Router, file: WeightFile) -> None:
    """In a job, the lowest rank sends the rows, and the others join each round with none."""
    spec, member = router.spec, connection.session.member
    # After this round, every rank has checked the file, and the shards know of those that have left.
    connection.assign(router, [], np.empty((0, spec.dim)))
    sender, done = _lowest_rank(connection, spec.name), 0
    with progress("importing", file.rows) as bar:
        for ids, rows in _pieces(file, spec):
            count = 0 if member and member.rank != sender else len(ids)
            try:
                connection.assign(router, ids[:count], rows[:count])
            except PServerError as error:
                # Its class would speak of this piece alone, and might promise that nothing has changed.
                raise CheckpointError(
                    f"the import into {spec} stopped after {done} of {file.rows} rows; repeat it: {error}"
                ) from error
            done += len(ids)
            bar.update(len(ids))
    if _lowest_rank(connection, spec.name) != sender:
        raise CheckpointError(
            f"rank {sender} left the job in the middle of the import into {spec}; repeat it"
        )


def _lowest_rank(connection: Connection, table: str) -> int:
    if not connection.session.member:
        return 0
    job, _ = connection.read_newest(lambda shards: newest_job(shards, only=table))
    return remaining_ranks(job)[0]
