"""Loading: verify every file, then replace the tables. In a job, two rounds keep other ranks from reading."""

import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import CheckpointError, ClusterMismatch, JobConflict, PServerError, ShardUnavailable
from pserver_proto.jobs import describe_job, remaining_ranks
from pserver_proto.tables.placement import Placement
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import PayloadPlan, Records, decode_records, number_of

from ..protocol.member import Member, newest_job, successor
from ..protocol.session import Session, veto_text
from ..protocol.shards import Lend, Message, Messages, Op, Shards, unshared
from ..protocol.tables import sections_of
from .folders import locked, progress
from .source import Source

_BEGIN_TRIES = 8
_LOAD_BITS = 24
"""A load's number counts loads in its high bits and is random in these, so that of two at once, one wins."""


def load(
    session: Session,
    folder: Path,
    names: Sequence[str] | None,
    *,
    optimizer_state: bool,
    lend: Lend = unshared,
) -> Op[bytes | None]:
    shards = session.shards
    if session.mode == "read":
        session.check_writable()
    intact = yield from session.reopen()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(folder, shards.step_timeout, shared=True))
            source = Source(folder, names, optimizer_state)
        except CheckpointError as error:
            if intact and session.member:
                # The other ranks are waiting, so they must hear why there will be no load.
                yield from session.member.run_bare_round(kind=pb.Part.LOAD, veto=veto_text(error))
            raise
        if not intact:
            source.verify()
            yield from session.mend()
        if not session.member:
            yield from _load_alone(session, source, lend, force=session.takeover or not intact)
        elif not session.member.is_repeat(source.fingerprint):
            yield from _load_together(shards, session.member, source, lend)
        return source.extra


def _load_alone(session: Session, source: Source, lend: Lend, *, force: bool) -> Op[None]:
    shards = session.shards
    for _ in range(_BEGIN_TRIES):
        begin = yield from _end_job(shards, source, force=force)
        # Of a load and a job that start at once, shard 0 picks one. The last message of a killed loader may also
        # come first, so a conflict calls for another look.
        with contextlib.suppress(JobConflict):
            yield from shards.ask(shards.each([0], begin_load=begin))
            break
    else:
        raise JobConflict("other loads or jobs keep starting on these shards")
    yield from _restore(shards, source, begin, lend)
    if source.step is not None:
        session.writer.step = source.step


def _end_job(shards: Shards, source: Source, *, force: bool) -> Op[pb.BeginLoad]:
    """Check a load from outside a job, then stop the job that it replaces."""
    begin = yield from _prepare(shards, source)
    job, running = yield from newest_job(shards)
    if running and not force:
        raise JobConflict(
            f"the shards are serving {describe_job(job)}; load from its ranks, or with takeover=True (--takeover)"
        )
    try:
        begin.job.CopyFrom((yield from successor(shards, job)))
    except ClusterMismatch:
        # The shards' steps are out of line, so the job's last round cannot be finished, and need not be.
        shards.forget_commit()
        begin.job.run = job.run + 1
    if source.step is not None:
        begin.job.step = source.step
        del begin.job.setup[:]
        begin.job.setup.extend(pb.Marks(marks=[int(m, 16) for m in marks]) for marks in source.manifest.setup)
    return begin


def _load_together(shards: Shards, member: Member, source: Source, lend: Lend) -> Op[None]:
    job, _ = yield from newest_job(shards)
    refusal = ""
    if job.loading != source.fingerprint:
        refusal = (yield from member.run_bare_round(kind=pb.Part.LOAD, mark=source.fingerprint)).refusal
        job, _ = yield from newest_job(shards)
    if not refusal:
        veto = ""
        if member.rank == remaining_ranks(job)[0]:
            try:
                begin = yield from _prepare(shards, source)
                begin.member.CopyFrom(member.identity())
                yield from _restore(shards, source, begin, lend)
            except ShardUnavailable:
                raise
            except PServerError as error:
                veto = veto_text(error)
        commit = yield from member.run_bare_round(
            kind=pb.Part.LOADED, mark=source.fingerprint, step=source.step, veto=veto
        )
        refusal = commit.refusal
    if refusal:
        raise CheckpointError(f"the load was refused: {refusal}")


def _target_spec(
    saved: TableSpec, present: TableSpec | None, shards: int, optimizer_state: bool
) -> TableSpec:
    """The spec to load into. A table that exists keeps its own, which must suit the saved rows.

    The tag comes with the optimizer state, since the weights alone may be the start of another run.
    """
    if not optimizer_state:
        saved = dataclasses.replace(saved, tag=present.tag if present else None)
    if present is None:
        return (
            saved
            if saved.sections is None or len(saved.sections) == shards
            else dataclasses.replace(saved, sections=None)
        )
    if saved.height != present.height:
        raise CheckpointError(
            f"{saved} exists with another spec: height is {present.height}, not {saved.height}"
        )
    free: dict[str, Any] = {
        "sections": present.sections,
        "placement": present.placement,
        "reduce": present.reduce,
        "tag": present.tag,
    }
    if not optimizer_state:
        free["optimizer"] = present.optimizer
    if saved.is_dense:
        free["init"] = present.init
    if difference := present.differences(dataclasses.replace(saved, **free), shards):
        raise CheckpointError(f"{saved} exists with another spec: {difference}; drop it first")
    return dataclasses.replace(present, tag=saved.tag)


def _prepare(shards: Shards, source: Source) -> Op[pb.BeginLoad]:
    """Every check that can be made before anything changes."""
    source.verify()
    infos = yield from shards.describe()
    number = (max(info.load for info in infos) >> _LOAD_BITS) + 1
    begin = pb.BeginLoad(load=number << _LOAD_BITS | secrets.randbits(_LOAD_BITS), check_only=True)
    for table in source.tables:
        found = sections_of(infos, table.spec.name)
        present = TableSpec.from_message(found[min(found)].spec) if found else None
        spec = _target_spec(table.spec, present, shards.count, source.optimizer_state)
        # Adam's bias correction belongs with its moments, so both start anew; ages then start anew too.
        steps = table.steps if source.optimizer_state else 0
        begin.tables.add(spec=spec.to_message(), steps=steps, rows=-(-table.rows // shards.count))
    yield from shards.ask(shards.each(begin_load=begin))
    begin.check_only = False
    return begin


def _restore(shards: Shards, source: Source, begin: pb.BeginLoad, lend: Lend) -> Op[None]:
    yield from shards.ask(shards.each(begin_load=begin))
    with progress("loading", sum(table.rows for table in source.tables)) as bar:
        for table, info in zip(source.tables, begin.tables, strict=True):
            placement = Placement(TableSpec.from_message(info.spec), shards.count)
            for records in source.records(table, [*table.row_files, *table.waiting]):
                if not source.optimizer_state:
                    records = {
                        name: array for name, array in records.items() if name not in ("state", "touched")
                    }
                yield from shards.ask(
                    _restore_messages(begin.load, table.spec.name, placement, records, lend)
                )
                bar.update(len(records.get("values", ())))
    yield from shards.ask(shards.each(end_load=pb.EndLoad(load=begin.load)))


def _restore_messages(load: int, table: str, placement: Placement, records: Records, lend: Lend) -> Messages:
    _, order, counts = placement.route(records["ids"])
    messages = {}
    for shard, chosen in enumerate(np.split(order, np.cumsum(counts[:-1]))):
        # A shard with no rows here hears from the loader too, or it would take the load for abandoned.
        restore, plan = pb.Restore(load=load, table=table), PayloadPlan()
        for name, array in records.items():
            at = plan.place(len(chosen) * array[:1].nbytes)
            shape = (len(chosen), *array.shape[1:])
            restore.records.columns.add(name=name, number=number_of(array.dtype), shape=shape, at=at)
        payload = plan.allocate(functools.partial(lend, shard))
        for name, target in decode_records(restore.records, payload).items():
            records[name].take(chosen, 0, target, "clip")  # Any other mode would go through a buffer.
        messages[shard] = Message(pb.Request(restore=restore), payload)
    return messages
