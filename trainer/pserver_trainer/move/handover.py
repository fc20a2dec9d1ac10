"""Makes one state for the new shards out of the paused shards', which differ by the messages that were cut off."""

from collections.abc import Mapping, Sequence

from pserver_proto import shard_pb2 as pb

from ..protocol.tables import sections_of
from ..protocol.views import View


def merged_job(jobs: Sequence[pb.Job]) -> pb.Job:
    """The job as it would be if every Join and Retire had reached all shards. Any decided round must be finished."""
    run = max(job.run for job in jobs)
    newest = sorted((job for job in jobs if job.run == run), key=lambda job: -len(job.members))
    merged = pb.Job()
    merged.CopyFrom(newest[0])
    for job in newest[1:]:
        merged.MergeFrom(_flags_of(job))
    for rank, member in enumerate(merged.members):
        seats = [job.members[rank] for job in newest if job.members]
        member.CopyFrom(max(seats, key=lambda seat: seat.fence))
        member.ClearField("holding")
        # A rank sends any other part again. One that has seen every shard take its leaving part has gone.
        if len(seats) == len(jobs) and all(seat.holding == pb.Part.LEAVE for seat in seats):
            member.holding = pb.Part.LEAVE
    return merged


def _flags_of(job: pb.Job) -> pb.Job:
    """Its single values, such as `retired`, which hold for the cluster if they are set on any shard."""
    flags = pb.Job()
    flags.CopyFrom(job)
    del flags.members[:], flags.setup[:], flags.recent[:]
    flags.ClearField("last")
    return flags


def last_writes(by_shard: Sequence[Mapping[int, int]]) -> dict[int, list[int]]:
    """For each writer that all the shards know, the number of its last write on each."""
    known = set(by_shard[0]).intersection(*by_shard[1:])
    return {writer: [numbers[writer] for numbers in by_shard] for writer in sorted(known)}


def counters(view: View) -> dict[str, int]:
    """For each table, the old shard whose count of steps the new ones take, unless that is shard 0.

    The shards' counts differ by the asynchronous pushes that only some have. The highest is taken, since no row's last
    step may lie ahead of it. A writer knows from the choice of shard whether the rest of its push is to be counted.
    """
    chosen = {}
    for name, table in view.tables.items():
        sections = sections_of(view.infos, name)
        if shard := min(shard for shard, section in sections.items() if section.steps == table.steps):
            chosen[name] = shard
    return chosen
