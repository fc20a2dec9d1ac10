"""What the new shards must be for a move to begin, and the tables that they are to hold."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import ClusterMismatch
from pserver_proto.formats.row_files import ROW_FILE_BYTES
from pserver_proto.jobs import describe_job, is_running
from pserver_proto.tables.spec import TableSpec

from ..protocol.fit import check_fit, logged_bytes
from ..protocol.shards import Message, Op, Shards
from ..protocol.tables import sections_of, table_names

_ADVICE = "check that --from and --to are not swapped, and if its data is of no use, start it again with none"


def check_empty(new: Shards, infos: Sequence[pb.ShardInfo], sources: Sequence[int]) -> None:
    """What an earlier attempt at this move has left on the shards does not count."""
    for info in infos:
        name, move = new.name(info.index), info.move
        if info.lineage in sources:
            raise ClusterMismatch(f"{name} is in both --from and --to; a move needs other shards")
        if move.stage == pb.Move.ARRIVING and list(move.sources) == list(sources):
            continue
        if move.stage == pb.Move.ARRIVING:
            found = "is being filled from another cluster"
        elif move.stage in (pb.Move.PAUSED, pb.Move.LEFT):
            found = f"belongs to a cluster that is moving, or has moved, to {','.join(move.addresses)}"
        elif info.tables:
            found = f"holds table {info.tables[0].spec.name!r}"
        elif is_running(info.job):
            found = f"is serving {describe_job(info.job)}"
        else:
            continue
        raise ClusterMismatch(f"--to: {name} {found}, and a move needs empty shards; {_ADVICE}")


def check_room(new: Shards, infos: Sequence[pb.ShardInfo], old_infos: Sequence[pb.ShardInfo]) -> Op[None]:
    """Raise unless the new shards have the memory, the disk and the tiers for the tables as they are now."""
    trials = [pb.BeginLoad(check_only=True, after_reset=True) for _ in infos]
    by_disk: Counter[int] = Counter()
    for name in table_names(old_infos):
        shares = shares_of(list(sections_of(old_infos, name).values()), new.count)
        spec = TableSpec.from_message(shares[0].spec)
        for trial, info, share in zip(trials, infos, shares, strict=True):
            trial.tables.append(share)
            pieces = len(old_infos) + share.rows * spec.row_format.row_bytes * new.count // ROW_FILE_BYTES
            by_disk[info.disk] += logged_bytes(spec, share.rows, share.waiting, 2 * pieces)
    messages = {}
    for trial, info in zip(trials, infos, strict=True):
        trial.log_bytes = by_disk[info.disk]
        messages[info.index] = Message(pb.Request(begin_load=trial, despite_move=info.move.number))
    yield from check_fit(new, messages, by_disk, "the move")


def shares_of(sections: Sequence[pb.TableInfo], shards: int) -> list[pb.TableInfo]:
    """A table as each new shard will have it. Its rows are taken to be spread evenly over each old section."""
    old = TableSpec.from_message(sections[0].spec)
    spec = old if len(sections) == shards else dataclasses.replace(old, sections=None)
    message, written = spec.to_message(), any(section.written for section in sections)
    old_spans, shares = _spans(old, len(sections)), []
    for start, stop in _spans(spec, shards):
        share = pb.TableInfo(spec=message, written=written)
        for section, (old_start, old_stop) in zip(sections, old_spans, strict=True):
            if (overlap := min(stop, old_stop) - max(start, old_start)) > 0:
                rows = section.disk.rows if spec.on_disk else section.rows
                share.rows += -(-rows * overlap // (old_stop - old_start))
                share.waiting += -(-section.waiting * overlap // (old_stop - old_start))
        shares.append(share)
    return shares


def _spans(spec: TableSpec, shards: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise([0, *itertools.accumulate(spec.section_heights(shards))]))
