"""Loading: verify every file, then replace the tables. In a job, two rounds keep other ranks from reading."""

import contextlib
import os
import secrets
from collections import Counter
from collections.abc import Mapping, Sequence

from pserver_kernels.errors import BadType
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import (
    CheckpointError,
    ClusterMismatch,
    JobConflict,
    Moved,
    PServerError,
    ShardUnavailable,
)
from pserver_proto.jobs import describe_job, remaining_ranks
from pserver_proto.tables.optimizers import RowwiseAdam
from pserver_proto.tables.spec import TableSpec

from ...protocol.fit import check_fit, logged_bytes
from ...protocol.member import Member, newest_job, successor
from ...protocol.session import Session, veto_text
from ...protocol.shards import Lend, Message, Messages, Op, Shards, unshared
from ...protocol.tables import check_shards_know
from ..folders.chain import open_chain
from ..folders.folder import folder_to_read
from ..roots import Roots
from ..source import Source
from .adapting import target_spec
from .restoring import restore_rows
from .verifying import Verifier

_BEGIN_TRIES = 8
_LOAD_BITS = 24
"""A load's number counts loads in its high bits and is random in these, so that of two at once, one wins."""


def load(
    session: Session,
    path: str | os.PathLike[str],
    names: Sequence[str] | Mapping[str, str] | None,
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
            chain = stack.enter_context(open_chain(folder_to_read(path), shards.step_timeout))
            source = Source(chain, names, optimizer_state, allow_non_finite)
        except (CheckpointError, BadType) as error:
            if intact and session.member:
                # The other ranks are waiting, so they must hear why there will be no load.
                yield from session.member.run_bare_round(kind=pb.Part.LOAD, veto=veto_text(error))
            raise
        verifier = Verifier(source)
        if not intact:
            with shards.despite_mismatch():
                yield from _prepare(shards, verifier, after_reset=True)
            yield from session.mend()
        if not session.member:
            yield from _load_alone(session, verifier, lend, force=session.takeover or not intact)
        else:
            names_loaded = {table.spec.name for table in source.tables}
            if not session.member.is_repeated_load(source.fingerprint, names_loaded, source.setup):
                yield from _load_together(session.member, verifier, lend)
                session.member.forget_undone(names_loaded, source.setup)
        return source.extra


def _load_alone(session: Session, verifier: Verifier, lend: Lend, *, force: bool) -> Op[None]:
    shards, source = session.shards, verifier.source
    for _ in range(_BEGIN_TRIES):
        begins = yield from _prepare(shards, verifier)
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
    yield from _restore(shards, verifier, begins, lend)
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
        for marks in source.setup:
            following.setup.add(marks=marks)
    return following


def _load_together(member: Member, verifier: Verifier, lend: Lend) -> Op[None]:
    source = verifier.source
    job, _ = yield from newest_job(member.shards)
    refusal = ""
    if job.loading != source.fingerprint:
        refusal = (yield from member.run_bare_round(kind=pb.Part.LOAD, mark=source.fingerprint)).refusal
        if not refusal:
            job, _ = yield from newest_job(member.shards)
    if not refusal:
        shards, veto = member.shards, ""  # The cluster cannot move between the two rounds.
        if member.rank == remaining_ranks(job)[0]:
            try:
                begins = yield from _prepare(shards, verifier)
                for begin in begins:
                    begin.member.CopyFrom(member.identity())
                yield from _restore(shards, verifier, begins, lend)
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


def _prepare(shards: Shards, verifier: Verifier, *, after_reset: bool = False) -> Op[list[pb.BeginLoad]]:
    """Prove that the checkpoint is whole and fits on every shard, before anything changes. Gives each its BeginLoad."""
    source = verifier.source
    infos = yield from shards.describe()
    present = {
        table.spec.name: table.spec for info in reversed(infos) for table in info.tables if not after_reset
    }
    specs = []
    for table in source.tables:
        found = TableSpec.from_message(present[table.spec.name]) if table.spec.name in present else None
        specs.append(target_spec(table.spec, found, shards.count, source.optimizer_state))
        _check_shards_can_hold(shards, infos, specs[-1], after_reset=after_reset)
    plans = yield from verifier.verify(specs, Roots(shards, infos))
    number = (max(info.load for info in infos) >> _LOAD_BITS) + 1
    load = number << _LOAD_BITS | secrets.randbits(_LOAD_BITS)
    begins = [pb.BeginLoad(load=load, check_only=True, after_reset=after_reset) for _ in infos]
    by_disk: Counter[int] = Counter()
    for plan in plans:
        table, spec = plan.table, plan.target
        records = len(source.stored(table, with_waiting=True)) + 1
        # Adam's bias correction belongs with its moments, so both start anew; ages then start anew too.
        steps = table.steps if source.optimizer_state else 0
        for begin, info, rows, waiting in zip(
            begins, infos, plan.rows.tolist(), plan.waiting.tolist(), strict=True
        ):
            begin.tables.add(spec=spec.to_message(), steps=steps, rows=rows, waiting=waiting)
            by_disk[info.disk] += logged_bytes(spec, rows, waiting, records)
    for begin, info in zip(begins, infos, strict=True):
        begin.log_bytes = by_disk[info.disk]
    yield from check_fit(shards, _to_each(begins), by_disk, "the load")
    for begin in begins:
        begin.check_only = False
    return begins


def _check_shards_can_hold(
    shards: Shards, infos: Sequence[pb.ShardInfo], spec: TableSpec, *, after_reset: bool
) -> None:
    # Shards that do not belong together create no table, and a reset drops those that they have.
    first = "restart every shard empty, then" if after_reset else "first"
    try:
        check_shards_know(shards, infos, spec)
    except PServerError as error:
        how = " with optimizer_state=False" if isinstance(spec.optimizer, RowwiseAdam) else ""
        raise CheckpointError(
            f"{error}, or {first} create the table without that, and load into it{how}"
        ) from None
    for info in infos if spec.on_disk else ():
        if not info.has_disk_tier:
            raise CheckpointError(
                f"{spec} was saved with tier='disk', but {shards.name(info.index)} has no disk tier; start it on "
                f"the CPU with --disk-dir, or {first} create the table with tier='memory', and load into it"
            )


def _to_each(begins: Sequence[pb.BeginLoad]) -> Messages:
    return {shard: Message(pb.Request(begin_load=begin)) for shard, begin in enumerate(begins)}


def _restore(shards: Shards, verifier: Verifier, begins: Sequence[pb.BeginLoad], lend: Lend) -> Op[None]:
    yield from shards.ask(_to_each(begins))
    yield from restore_rows(verifier, begins[0].load, lend)
    with contextlib.suppress(Moved):  # The cluster can have moved only if every shard has ended the load.
        yield from shards.ask(shards.each(end_load=pb.EndLoad(load=begins[0].load)))
