"""A shard's work on one file of a checkpoint. None of it touches the core, so any thread may do it."""

import secrets
from typing import NamedTuple

import numpy as np

from pserver_kernels.arrays import Indices, check_range
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import CheckpointError
from pserver_proto.formats.row_files import (
    check_records,
    encode_row_file,
    parse_row_file,
    read_checked,
    read_row_file,
)
from pserver_proto.formats.saved_rows import (
    adapted,
    check_as_listed,
    check_convertible,
    check_loadable,
    flaw_in,
    in_storage_of,
    only,
)
from pserver_proto.limits import MAX_MESSAGE_LENGTH
from pserver_proto.tables.placement import Placement
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import EMPTY, Payload, encode_chosen, locate_records

from ..core.frozen_view import Piece
from .checkpoint_root import CheckpointRoot


class Checked(NamedTuple):
    """A file's ids, unless its report has a problem."""

    report: pb.FileReport
    ids: Indices | None = None


class Prepared(NamedTuple):
    """The Restore of a shard's rows in one file, unless its report has a problem."""

    report: pb.FileReport
    restore: pb.Restore | None = None
    payload: Payload = EMPTY


def _problem(error: ValueError) -> pb.FileReport:
    return pb.FileReport(problem=str(error)[:MAX_MESSAGE_LENGTH])


def new_name(shard: int, piece: int) -> str:
    """Its random digits keep a late copy of a request from touching a file that a manifest names."""
    return f"{shard:04d}-{piece:06d}-{secrets.token_hex(6)}.safetensors"


def write(root: CheckpointRoot, folder: str, name: str, piece: Piece, spec: TableSpec | None) -> pb.SavedFile:
    records, file = piece.joined(), root.file(f"{folder}/{name}")
    pieces, checksum = encode_row_file(records)
    try:
        file.create(pieces)
    except OSError as error:
        raise CheckpointError(f"{str(file)!r} cannot be written: {error.strerror}") from None
    listed = pb.ListedFile(
        path=name, checksum=checksum, rows=len(records["ids"]), content=piece.content, removed=piece.removed
    )
    flaw = flaw_in(spec, records) if spec and not piece.removed else ""
    return pb.SavedFile(table=piece.table, file=listed, flaw=flaw)


def find(root: CheckpointRoot, listed: pb.ListedFile) -> pb.FileReport:
    try:
        read_checked(root.file(listed.path), listed.checksum)
    except ValueError as error:
        return _problem(error)
    return pb.FileReport()


def check(root: CheckpointRoot, wanted: pb.CheckFiles, spec: TableSpec, listed: pb.ListedFile) -> Checked:
    try:
        records = read_row_file(root.file(listed.path), listed.checksum)
        check_as_listed(spec, wanted.table.steps, listed, records)
    except ValueError as error:
        return Checked(_problem(error))
    report = pb.FileReport()
    try:
        if not listed.removed:
            check_loadable(spec, records, wanted.optimizer_state, wanted.allow_non_finite)
            if wanted.HasField("target"):
                check_convertible(spec, TableSpec.from_message(wanted.target), records)
    except ValueError:
        report.flawed = True
    return Checked(report, records["ids"].copy())  # A view would keep the whole file in memory.


def prepare(
    root: CheckpointRoot,
    wanted: pb.RestoreFiles,
    spec: TableSpec,
    shard: int,
    shards: int,
    listed: pb.ListedFile,
) -> Prepared:
    """The core checks the Restore as it does a client's. Only what the choice of rows relies on is checked here."""
    placement, file = Placement(spec, shards), root.file(listed.path)
    try:
        payload = read_checked(file, listed.checksum)
        saved = parse_row_file(file, payload)
        records = adapted(saved, spec, wanted.optimizer_state)
        check_records(spec, records, any_storage=True)
        if spec.height is not None:
            check_range(records["ids"], spec.height)
    except ValueError as error:
        return Prepared(_problem(error))
    _, order, counts = placement.route(records["ids"])
    chosen = order[counts[:shard].sum() :][: counts[shard]]
    if listed.kept:
        kept = np.unpackbits(np.frombuffer(listed.kept, np.uint8), count=len(records["ids"]))
        chosen = chosen[kept.view(np.bool_)[chosen]]
    # A file that is wanted whole serves as the payload, as when the count of shards has not changed.
    is_whole = len(chosen) == len(records["ids"]) and len(records) == len(saved)
    if "values" in records and records["values"].dtype != spec.row_format.stored_dtype:
        # Rows are chosen first, since one that a later increment hides may be too large to convert.
        try:
            records = in_storage_of(spec, only(chosen, records))
        except ValueError as error:
            return Prepared(_problem(error))
        chosen, is_whole = np.arange(len(chosen)), False
    if not (message := locate_records(records, payload) if is_whole else None):
        message, payload = encode_chosen(records, chosen)
    restore = pb.Restore(
        load=wanted.load,
        table=spec.name,
        records=message,
        allow_non_finite=wanted.allow_non_finite,
        from_file=True,
    )
    return Prepared(pb.FileReport(), restore, payload)
