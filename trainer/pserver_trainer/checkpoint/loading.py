"""Loading: verify every file, then replace the tables. In a job, two rounds keep other ranks from reading."""

import contextlib
import copy
import dataclasses
import functools
import os
import secrets
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from pserver_kernels.errors import BadType
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import (
    CheckpointError,
    ClusterMismatch,
    JobConflict,
    OutOfSpace,
    PServerError,
    ShardUnavailable,
    StepTimeout,
)
from pserver_proto.jobs import describe_job, remaining_ranks
from pserver_proto.limits import size_text
from pserver_proto.tables.placement import Placement
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import PayloadPlan, Records, decode_records, number_of

from ..protocol.member import Member, newest_job, successor
from ..protocol.session import Session, veto_text
from ..protocol.shards import Answers, Lend, Message, Messages, Op, Shards, unshared
from .folders import as_path, locked, progress
from .source import Source, without_state

_BEGIN_TRIES = 8
_RECORD_BYTES = 2048
"""More than a record of the log takes beside its rows."""
_LOAD_BITS = 24
"""A load's number counts loads in its high bits and is random in these, so that of two at once, one wins."""


def load(
    session: Session,
    path: str | os.PathLike[str],
    names: Sequence[str] | None,
    *,
    optimizer_state: bool,
    allow_non_finite: bool = False,
    lend: Lend = unshared,
) -> Op[bytes | None]:
    shards = session.shards
    if session.mode == "read":
        session.check_writable()
    intact = yield from session.reopen()
    with contextlib.ExitStack() as stack:
        try:
            folder = as_path(path)
            stack.enter_context(locked(folder, shards.step_timeout, shared=True))
            source = Source(folder, names, optimizer_state, allow_non_finite)
        except (CheckpointError, BadType) as error:
            if intact and session.member:
                # The other ranks are waiting, so they must hear why there will be no load.
                yield from session.member.run_bare_round(kind=pb.Part.LOAD, veto=veto_text(error))
            raise
        if not intact:
            with shards.despite_mismatch():
                yield from _prepare(shards, source, after_reset=True)
            yield from session.mend()
        if not session.member:
            yield from _load_alone(session, source, lend, force=session.takeover or not intact)
        elif not session.member.is_repeat(source.fingerprint):
            yield from _load_together(shards, session.member, source, lend)
        return source.extra


def _load_alone(session: Session, source: Source, lend: Lend, *, force: bool) -> Op[None]:
    shards = session.shards
    for _ in range(_BEGIN_TRIES):
        begins = yield from _prepare(shards, source)
        job = yield from _end_job(shards, source, force=force)
        for begin in begins:
            begin.job.CopyFrom(job)
        session.writer.give_up({table.spec.name for table in source.tables})
        # Of a load and a job that start at once, shard 0 picks one. The last message of a killed loader may also
        # come first, so a conflict calls for another look.
        with contextlib.suppress(JobConflict):
            yield from shards.ask(_to_each(begins[:1]))
            break
    else:
        raise JobConflict("other loads or jobs keep starting on these shards")
    yield from _restore(shards, source, begins, lend)
    if source.step is not None:
        session.writer.rewind(source.step)


def _end_job(shards: Shards, source: Source, *, force: bool) -> Op[pb.Job]:
    """Stop the job that a load from outside replaces, and describe the one that follows."""
    job, running = yield from newest_job(shards)
    if running and not force:
        raise JobConflict(
            f"the shards are serving {describe_job(job)}; load from its ranks, or with takeover=True (--takeover)"
        )
    try:
        following = yield from successor(shards, job)
    except ClusterMismatch:
        # The shards' steps are out of line, so the job's last round cannot be finished, and need not be.
        shards.forget_commit()
        following = pb.Job(run=job.run + 1)
    if source.step is not None:
        following.step = source.step
        del following.setup[:]
        for group in source.manifest.setup:
            following.setup.add(marks=[int(text, 16) for text in group])
    return following


def _load_together(shards: Shards, member: Member, source: Source, lend: Lend) -> Op[None]:
    job, _ = yield from newest_job(shards)
    refusal = ""
    if job.loading != source.fingerprint:
        refusal = (yield from member.run_bare_round(kind=pb.Part.LOAD, mark=source.fingerprint)).refusal
        job, _ = yield from newest_job(shards)
    if not refusal:
        veto, loader = "", remaining_ranks(job)[0]
        if member.rank == loader:
            try:
                begins = yield from _prepare(shards, source)
                for begin in begins:
                    begin.member.CopyFrom(member.identity())
                yield from _restore(shards, source, begins, lend)
            except ShardUnavailable:
                raise
            except PServerError as error:
                veto = veto_text(error)
        commit = yield from member.run_bare_round(
            kind=pb.Part.LOADED, mark=source.fingerprint, step=source.step, veto=veto
        )
        refusal = commit.refusal
        if not refusal and member.rank != loader:
            # An outage must not raise here: the caller would load again, and the other ranks would not.
            with contextlib.suppress(ShardUnavailable, StepTimeout):
                job, _ = yield from newest_job(shards)
            if job.run == commit.run and job.members[loader].left:
                raise CheckpointError(
                    f"the load did not finish: rank {loader} has left instead of sending the rows"
                )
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


def _prepare(shards: Shards, source: Source, *, after_reset: bool = False) -> Op[list[pb.BeginLoad]]:
    """Prove that the checkpoint is whole and fits on every shard, before anything changes. Gives each its BeginLoad."""
    infos = yield from shards.describe()
    present = {
        table.spec.name: table.spec for info in reversed(infos) for table in info.tables if not after_reset
    }
    specs = []
    for table in source.tables:
        found = TableSpec.from_message(present[table.spec.name]) if table.spec.name in present else None
        specs.append(_target_spec(table.spec, found, shards.count, source.optimizer_state))
    all_shares = source.verify(specs, shards.count)
    number = (max(info.load for info in infos) >> _LOAD_BITS) + 1
    load = number << _LOAD_BITS | secrets.randbits(_LOAD_BITS)
    begins = [pb.BeginLoad(load=load, check_only=True, after_reset=after_reset) for _ in infos]
    by_disk: Counter[int] = Counter()
    for table, spec, shares in zip(source.tables, specs, all_shares, strict=True):
        # Adam's bias correction belongs with its moments, so both start anew; ages then start anew too.
        steps = table.steps if source.optimizer_state else 0
        for begin, info, rows, waiting in zip(begins, infos, *map(np.ndarray.tolist, shares), strict=True):
            begin.tables.add(spec=spec.to_message(), steps=steps, rows=rows, waiting=waiting)
            records = len(table.row_files) + len(table.waiting) + 1
            by_disk[info.disk] += (
                rows * (spec.row_format.row_bytes + 16) + waiting * 24 + records * _RECORD_BYTES
            )
    for begin, info in zip(begins, infos, strict=True):
        begin.log_bytes = by_disk[info.disk]
    _check_shared_memory(shards, (yield from shards.ask(_to_each(begins))))
    for begin in begins:
        begin.check_only = False
    return begins


def _check_shared_memory(shards: Shards, answers: Answers) -> None:
    """Each shard has found room for its own share, but those of one machine or container count the same room."""
    growth: Counter[int] = Counter()
    for shard, (reply, _) in sorted(answers.items()):
        for pool, room in reply.fit.pools.items() if reply.fit.growth else ():
            growth[pool] += reply.fit.growth
            if growth[pool] > room:
                raise OutOfSpace(
                    f"{shards.name(shard)} shares its memory with other shards; together they need at least "
                    f"{size_text(growth[pool])} more for the load, and have {size_text(room)} left"
                )


def _to_each(begins: Sequence[pb.BeginLoad]) -> Messages:
    return {shard: Message(pb.Request(begin_load=begin)) for shard, begin in enumerate(begins)}


def _restore(shards: Shards, source: Source, begins: Sequence[pb.BeginLoad], lend: Lend) -> Op[None]:
    yield from shards.ask(_to_each(begins))
    load = begins[0].load
    with progress("loading", sum(table.rows for table in source.tables)) as bar:
        for table, info in zip(source.tables, begins[0].tables, strict=True):
            placement = Placement(TableSpec.from_message(info.spec), shards.count)
            for records in source.files(table, [*table.row_files, *table.waiting]):
                wanted = records if source.optimizer_state else without_state(records)
                head = pb.Restore(load=load, table=table.spec.name, allow_non_finite=source.allow_non_finite)
                yield from shards.ask(_restore_messages(head, placement, wanted, lend))
                bar.update(len(records.get("values", ())))
    yield from shards.ask(shards.each(end_load=pb.EndLoad(load=load)))


def _restore_messages(head: pb.Restore, placement: Placement, records: Records, lend: Lend) -> Messages:
    _, order, counts = placement.route(records["ids"])
    messages = {}
    for shard, chosen in enumerate(np.split(order, np.cumsum(counts[:-1]))):
        # A shard with no rows here hears from the loader too, or it would take the load for abandoned.
        restore, plan = copy.copy(head), PayloadPlan()
        for name, array in records.items():
            at = plan.place(len(chosen) * array[:1].nbytes)
            shape = (len(chosen), *array.shape[1:])
            restore.records.columns.add(name=name, number=number_of(array.dtype), shape=shape, at=at)
        payload = plan.allocate(functools.partial(lend, shard))
        for name, target in decode_records(restore.records, payload).items():
            records[name].take(chosen, 0, target, "clip")  # Any other mode would go through a buffer.
        messages[shard] = Message(pb.Request(restore=restore), payload)
    return messages
