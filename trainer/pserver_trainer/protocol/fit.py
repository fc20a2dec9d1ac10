"""Asks the shards whether the tables of a load or a move would fit, alone and together, before anything changes."""

from collections import Counter

from pserver_proto.errors import OutOfSpace
from pserver_proto.limits import size_text
from pserver_proto.tables.spec import TableSpec

from .shards import Answers, Messages, Op, Shards

_RECORD_BYTES = 2048
"""More than a record of the log takes beside its rows."""


def logged_bytes(spec: TableSpec, rows: int, waiting: int, records: int) -> int:
    """The most that a shard's log grows by when it is sent so many rows and waiting counts, in so many records."""
    return rows * (spec.row_format.row_bytes + 16) + waiting * 24 + records * _RECORD_BYTES


def check_fit(shards: Shards, trials: Messages, log_bytes: Counter[int], subject: str) -> Op[None]:
    """`trials` has a BeginLoad with `check_only` for each shard, and `log_bytes` is by `ShardInfo.disk`."""
    answers = yield from shards.ask(trials)
    _check_shared_memory(shards, answers, subject)
    _check_shared_disks(shards, answers, log_bytes, subject)


def _check_shared_memory(shards: Shards, answers: Answers, subject: str) -> None:
    """Each shard has found room for its own share, but those of one machine or container count the same room."""
    growth: Counter[int] = Counter()
    for shard, (reply, _) in sorted(answers.items()):
        for pool, room in reply.fit.pools.items() if reply.fit.growth else ():
            growth[pool] += reply.fit.growth
            if growth[pool] > room:
                raise OutOfSpace(
                    f"{shards.name(shard)} shares its memory with other shards; together they need at least "
                    f"{size_text(growth[pool])} more for {subject}, and have {size_text(room)} left"
                )


def _check_shared_disks(shards: Shards, answers: Answers, log_bytes: Counter[int], subject: str) -> None:
    """The files of a shard's disk tier may share their disk with those of other shards, and with logs."""
    need = log_bytes.copy()
    for shard, (reply, _) in sorted(answers.items()):
        fit = reply.fit
        need[fit.disk] += fit.file_growth
        if fit.file_growth and need[fit.disk] > fit.disk_room:
            raise OutOfSpace(
                f"{shards.name(shard)}: {subject} would write at least {size_text(need[fit.disk])} to the disk of "
                f"its --disk-dir, with the logs and the other shards there, and {size_text(fit.disk_room)} is free"
            )
