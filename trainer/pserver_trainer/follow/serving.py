"""The follower's hold on the serving cluster, where it is the only rank of a synchronous job."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pserver_kernels.arrays import HostArray, Indices, as_real
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import JobConflict, PServerError
from pserver_proto.jobs import describe_job, first_attempt_after, is_running
from pserver_proto.limits import MAX_COUNT
from pserver_proto.tables.spec import TableSpec
from pserver_proto.wire.payload import Records

from ..batches.bare_ids import contains
from ..batches.pulls import pull
from ..batches.routing import Router
from ..checkpoint.load.loading import load
from ..protocol.session import Seat, Session
from ..protocol.shards import Message, Op, random_id
from ..protocol.tables import check_shards_know, open_table, scan
from ..tally import Tally
from .clusters import CannotFollow, Cluster
from .difference import Difference

logger = logging.getLogger("pserver")

JOB = "pserver follow"


class Serving:
    """The serving cluster. After any error, call `join` before anything else."""

    def __init__(self, cluster: Cluster, *, takeover: bool) -> None:
        self._cluster, self.shards = cluster, cluster.shards
        self._takeover = takeover
        self._client = random_id()
        self._session = Session(self.shards, "sync", Seat(JOB, 0, 1, self._client))
        self._has_joined = False
        self._not_rivals = {0, self._client}
        """This process, and the followers that it has replaced."""
        self._written: tuple[list[int], int, int] | None = None
        """The lineages, the run and the count of rounds at `note_written`, unless the shards have gone back since."""

    @property
    def has_all_written(self) -> bool:
        """Whether the shards still have all that they had at `note_written`."""
        return self._written is not None

    def join(self, source: Sequence[int]) -> None:
        """Become the job's rank, or make sure of still being it. `source` lists the source's lineages."""
        self._cluster.open()
        if self._cluster.shards is not self.shards:
            self.shards = self._cluster.shards
            self._session = Session(self.shards, "sync", self._session.seat)
        shards, session = self.shards, self._session
        with shards.despite_mismatch():
            infos = self._cluster.do(shards.describe())
        self._check_shards(infos, source)
        self._check_owner(infos)
        if self._written:
            lineages, run, rounds = self._written
            is_behind = any(info.job.run != run or info.job.round < rounds for info in infos)
            if is_behind or shards.mismatch or lineages != shards.lineages:
                self._written = None
        is_settled = self._has_joined and session.member and not (session.member.pending or shards.mismatch)
        if is_settled and all(map(self._is_as_left, infos)):
            return  # Each join is logged, and an outage of the source would bring one for every poll.
        if shards.mismatch:
            self._cluster.do(self._repair(infos))
        session.takeover = any(is_running(info.job) and not _is_ours(info.job) for info in infos)
        self._cluster.do(session.open())
        session.check_writable()
        assert session.member
        self._has_joined = True
        if session.member.job.loading:
            veto = "the follower that began this load has ended"
            self._cluster.do(session.member.run_bare_round(kind=pb.Part.LOADED, veto=veto))

    def _is_as_left(self, info: pb.ShardInfo) -> bool:
        job, member = info.job, self._session.member
        is_mine = _is_ours(job) and job.members[0].client == self._client and not (job.retired or job.loading)
        return is_mine and member is not None and (job.run, job.round) == (member.job.run, member.round)

    def _check_shards(self, infos: Sequence[pb.ShardInfo], source: Sequence[int]) -> None:
        for info in infos:
            name = self.shards.name(info.index)
            if info.lineage in source:
                raise CannotFollow(
                    f"{name} is in both --from and --addresses; a cluster cannot follow itself"
                )
            if not info.takes_deletes:
                raise CannotFollow(f"--addresses: {name} is too old for pserver follow; upgrade it")
        if len({tuple(info.cluster) for info in infos if info.tables and info.cluster}) > 1:
            raise CannotFollow(
                "--addresses: the shards hold the tables of different clusters; check the list"
            )

    def _check_owner(self, infos: Sequence[pb.ShardInfo]) -> None:
        for info in infos:
            job, name = info.job, self.shards.name(info.index)
            if _is_ours(job):
                if self._has_joined and job.members[0].client not in self._not_rivals:
                    raise CannotFollow(f"another follower has taken over {name}, so this one ends")
                self._not_rivals.add(job.members[0].client)
            elif is_running(job) or info.tables:
                found = (
                    f"is serving {describe_job(job)}"
                    if is_running(job)
                    else f"holds table {info.tables[0].spec.name!r}, which is not a follower's"
                )
                if self._has_joined:
                    raise CannotFollow(f"--addresses: {name} now {found}, so this follower ends")
                if not self._takeover:
                    raise CannotFollow(
                        f"--addresses: {name} {found}; check the list, or pass --takeover to write over it"
                    )

    def _repair(self, infos: Sequence[pb.ShardInfo]) -> Op[None]:
        """Make one cluster again of shards that have lost their tables, or some of their rounds."""
        shards = self.shards
        shards.mismatch = ""
        # The reset does nothing to shards that are bound to each other already.
        binds = [pb.Bind(cluster=shards.lineages, reset=True, replaces=info.cluster) for info in infos]
        yield from shards.ask({shard: Message(pb.Request(bind=bind)) for shard, bind in enumerate(binds)})
        infos = yield from shards.describe()
        yield from self._drop_torn_tables(infos)
        # The job's last round may be past finishing, which an ordinary join would insist on.
        runs = [info.job.run for info in infos]
        yield from shards.ask(
            {shard: Message(pb.Request(retire=pb.Retire(run=run))) for shard, run in enumerate(runs)}
        )
        job = pb.Job(run=max(runs) + 1, name=JOB, members=[pb.Member()])
        yield from shards.ask(
            shards.each(join=pb.Join(job=job, client=self._client, fence=first_attempt_after(0)))
        )

    def _drop_torn_tables(self, infos: Sequence[pb.ShardInfo]) -> Op[None]:
        """Drop the tables that rounds have written, since a new job would let readers mix their shards' steps."""
        shards = self.shards
        for info in infos:
            job = info.job
            if _is_ours(job) and not job.retired and job.members[0].HasField("holding"):
                # A shard refuses to drop a table that its open round names.
                withdraw = pb.Withdraw(
                    run=job.run, round=job.round, client=job.members[0].client, fence=MAX_COUNT, force=True
                )
                yield from shards.ask(shards.each([info.index], withdraw=withdraw))
        followed = {noted.table for info in infos if _is_ours(info.job) for noted in info.job.recent}
        for name in sorted(followed - {""}):
            drops = [pb.DropTable(name=name, generation=info.generation) for info in infos]
            yield from shards.ask({s: Message(pb.Request(drop_table=drop)) for s, drop in enumerate(drops)})
            logger.warning("dropped table %r, since the serving shards had it at different steps", name)

    def look(self) -> list[pb.ShardInfo]:
        """Describe the shards, and raise unless they are where this process has left them."""
        infos = self._cluster.do(self.shards.describe())
        for info in infos:
            if not self._is_as_left(info):
                self._check_owner(infos)
                raise JobConflict(f"{self.shards.name(info.index)} is not where this follower has left it")
        return infos

    def rows(self, router: Router, ids: Indices) -> HostArray:
        """As a matrix of real components."""
        (pulled,) = self._cluster.run(lambda lend: pull(self.shards, [(router, ids)], lend, Tally()))
        components: HostArray = as_real(pulled)
        return components

    def contains(self, router: Router, ids: Indices) -> HostArray:
        return self._cluster.run(lambda lend: contains(self.shards, router, ids, lend))

    def stored_rows(self, name: str) -> Iterator[Records]:
        """Those that take space. Each piece may be overwritten by the next."""
        return scan(self.shards, self._cluster.do, name, written_only=True)

    def check_can_hold(self, infos: Sequence[pb.ShardInfo], specs: Iterable[TableSpec]) -> None:
        try:
            for spec in specs:
                check_shards_know(self.shards, infos, spec)
        except PServerError as error:
            raise CannotFollow(f"--addresses: {error}") from None

    def apply(self, difference: Difference, origin: int, step: int) -> None:
        """One round, which also records `origin` for each table that the difference names."""
        self._cluster.run(lambda lend: self._session.assign_step(difference.cut(origin, lend), step))

    def note_written(self) -> None:
        """The shards now have all that the follower's cursors stand for."""
        member = self._session.member
        assert member
        self._written = self.shards.lineages, member.job.run, member.round

    def drop(self, name: str) -> None:
        self.look()  # A drop does not name its sender, so the shards would take one from a replaced follower.
        self._cluster.do(self._session.drop_table(name))

    def give_tag(self, spec: TableSpec) -> None:
        self._cluster.do(open_table(self.shards, spec.name, spec, may_create=True))

    def load(self, folder: Path) -> None:
        self.look()  # A load would empty any other shards that had taken these addresses.
        self._cluster.run(lambda lend: load(self._session, folder, None, optimizer_state=True, lend=lend))


def _is_ours(job: pb.Job) -> bool:
    return job.name == JOB and len(job.members) == 1
