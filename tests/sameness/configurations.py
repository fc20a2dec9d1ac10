"""The ways to set up a cluster and its clients. No program may be able to tell them apart."""

from collections.abc import Callable
from dataclasses import dataclass, field

from pserver_trainer.survey import reports

LOG_LIMIT = 4096
FRAME_OVERHEAD = 24
"""The bytes that the disk tier's cache counts for each row, beside the row."""


@dataclass
class Configuration:
    """One way to set up a cluster and its clients."""

    name: str
    shards: int
    durable: bool = False
    """Whether the shards have a data directory."""
    serve_args: list[str] = field(default_factory=list)
    """Further flags of `pserver serve`."""
    connect_args: dict = field(default_factory=dict)
    """Further arguments of `pserver.connect`."""
    resize: bool = False
    """Whether a job is resized before each kill of a shard, and resized back after it."""
    standbys: bool = False
    """Whether each shard has one, which takes over when the shard is killed and its data is deleted."""
    look_ahead: bool = False
    """Whether the clients prefetch, and push with `wait=False`."""
    on_disk: bool = False
    """Whether the shards have a `--disk-dir`, and every table is on that tier."""
    moves: bool = False
    """Whether the cluster moves to another number of shards wherever the others restart one."""
    evidence: Callable = lambda runner: True
    """Whether the feature has really been at work. It must come true before each kill, and at the end."""
    quick: bool = False
    """Whether `make test` runs it too, at the cost of a start of each shard and a restart of one."""


def snapshots_are_recent(runner):
    """Every shard has a snapshot and a short log. Replaying a long one could hide what the snapshot had lost."""
    for shard in range(runner.configuration.shards):
        folder = runner.data_dir / f"shard-{shard}"
        try:
            log_bytes = sum(log.stat().st_size for log in folder.glob("log-*"))
        except FileNotFoundError:
            return False  # A snapshot is replacing that log.
        if log_bytes > LOG_LIMIT or not any(folder.glob("snapshot-*[0-9]")):
            return False
    return True


def rows_came_early(runner):
    """On every rank, pulls have fetched fewer rows than they gave, and pushes have run in the background."""
    return all(
        rank.client.stats()["pulls"]["rows"] < rank.distinct_rows and rank.background_pushes
        for rank in runner.ranks
    )


def paths_are_direct(runner):
    return all(set(rank.paths) == {"direct"} for rank in runner.ranks)


def rows_came_early_and_directly(runner):
    return rows_came_early(runner) and paths_are_direct(runner)


def cache_overflows(runner):
    """Every table is on the disk tier, and some have more rows than their cache could hold even without state."""
    tables = next(reports(runner.cluster.addresses, 60))["tables"]
    return all(table["disk"] for table in tables) and any(
        table["disk"]["rows"] * (2 * table["dim"] + FRAME_OVERHEAD) > table["disk"]["cached_bytes"]
        for table in tables
    )


def cache_overflows_and_snapshots_are_recent(runner):
    return cache_overflows(runner) and snapshots_are_recent(runner)


def cache_overflows_and_rows_came_early(runner):
    return cache_overflows(runner) and rows_came_early(runner)


def clients_have_followed(runner):
    return all(len(rank.client.stats()["transports"]) == len(runner.cluster.pids) for rank in runner.ranks)


NO_SHARED_MEMORY = {"connect_args": {"shared_memory": False}}
LOG = {"durable": True}
FSYNC = {"durable": True, "serve_args": ["--fsync"]}
SNAPSHOTS = {"durable": True, "serve_args": [f"--log-limit={LOG_LIMIT}"], "evidence": snapshots_are_recent}
DIRECT = {"serve_args": ["--direct-port=0"], **NO_SHARED_MEMORY, "evidence": paths_are_direct}
LOOK_AHEAD = {"look_ahead": True, "evidence": rows_came_early}
DIRECT_LOOK_AHEAD = DIRECT | LOOK_AHEAD | {"evidence": rows_came_early_and_directly}
DISK = {"on_disk": True, "serve_args": ["--cache-memory=512"]}
DISK_SNAPSHOTS = DISK | {
    "durable": True,
    "serve_args": DISK["serve_args"] + SNAPSHOTS["serve_args"],
    "evidence": cache_overflows_and_snapshots_are_recent,
}
DISK_LOOK_AHEAD = DISK | LOOK_AHEAD | {"evidence": cache_overflows_and_rows_came_early}

CONFIGURATIONS = [
    Configuration("1-memory", shards=1, quick=True),
    Configuration("1-fsync", shards=1, **FSYNC),
    Configuration("2-memory-grpc", shards=2, **NO_SHARED_MEMORY),
    Configuration("2-log-resize", shards=2, **LOG, resize=True),
    Configuration("3-snapshots-grpc", shards=3, **SNAPSHOTS, **NO_SHARED_MEMORY, quick=True),
    Configuration("2-log-direct", shards=2, **LOG, **DIRECT),
    Configuration("2-log-look-ahead", shards=2, **LOG, **LOOK_AHEAD, quick=True),
    Configuration("1-memory-grpc-look-ahead", shards=1, **NO_SHARED_MEMORY, **LOOK_AHEAD),
    Configuration("3-memory-direct-look-ahead", shards=3, **DIRECT_LOOK_AHEAD),
    Configuration("2-snapshots-disk", shards=2, **DISK_SNAPSHOTS),
    Configuration("1-log-disk-look-ahead", shards=1, **LOG, **DISK_LOOK_AHEAD),
    Configuration("2-memory-standbys-look-ahead", shards=2, standbys=True, **LOOK_AHEAD),
    Configuration("1-snapshots-disk-standbys-resize", shards=1, standbys=True, resize=True, **DISK_SNAPSHOTS),
    Configuration(
        "2-memory-look-ahead-moves", shards=2, look_ahead=True, moves=True, evidence=clients_have_followed
    ),
]
