"""Serves a shard's counts to Prometheus. docs/operations.md lists the metrics."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from pserver_proto import shard_pb2 as pb
from pserver_proto.checks import split_address
from pserver_proto.errors import PServerError

from .stats import LATENCY_BOUNDS, Stats

if TYPE_CHECKING:
    from ..core.shard import ShardCore
    from ..storage.data_dir import DataDir


def _family(kind: Any, name: str, meaning: str, label: str, values: Mapping[Any, float]) -> Metric:
    family = kind(f"pserver_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family  # type: ignore[no-any-return]


class _ShardCollector(Collector):
    """The source of a shard's metrics. It runs in the HTTP server's thread, so it reads copies and never waits."""

    def __init__(
        self, core: "ShardCore", storage: "DataDir | None", stats: Stats, standing: Callable[[], pb.Standing]
    ) -> None:
        self._core = core
        self._standing = standing
        self._storage = storage
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        core, stats, standing = self._core, self._stats, self._standing()
        roles = {name.lower(): role == standing.role for name, role in pb.Standing.Role.items()}
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        operations = dict(stats.operations)
        tables = {table.spec.name: table for table in core.catalog}
        latency = HistogramMetricFamily("pserver_operation_seconds", "Time to answer.", labels=["operation"])
        for name, timings in operations.items():
            bounds = [*(f"{bound:g}" for bound in LATENCY_BOUNDS), "+Inf"]
            latency.add_metric(
                [name], list(zip(bounds, itertools.accumulate(timings.counts), strict=True)), timings.seconds
            )
        yield latency
        for name, meaning, field in (
            ("received_bytes", "Bytes of ids and rows taken.", "bytes_received"),
            ("sent_bytes", "Bytes of rows sent.", "bytes_sent"),
            ("received_rows", "Rows taken, or ids asked for.", "rows_received"),
            ("sent_rows", "Rows sent.", "rows_sent"),
        ):
            family = counter(f"pserver_{name}", meaning, labels=["operation", "table"])
            for table_name, table in tables.items():
                for operation, traffic in dict(table.traffic).items():
                    family.add_metric([operation, table_name], getattr(traffic, field))
            yield family
        disk = {name: use for name, table in tables.items() if (use := table.disk_use())}
        for kind, name, meaning, field in (
            (counter, "cache_hits", "Pulled rows of the disk tier that were in the cache.", "hits"),
            (counter, "cache_misses", "Pulled rows that were read from the disk.", "misses"),
            (gauge, "table_cache_bytes", "Its part of the disk tier's cache.", "cached_bytes"),
            (gauge, "table_disk_bytes", "Its file under --disk-dir.", "file_bytes"),
        ):
            yield _family(kind, name, meaning, "table", {k: getattr(use, field) for k, use in disk.items()})
        for kind, name, meaning, label, values in (
            (counter, "refusals", "Operations refused.", "reason", dict(stats.refusals)),
            (counter, "rank_wait_seconds", "Time that rounds waited for a rank.", "rank", dict(stats.waited)),
            (gauge, "role", "1 for the role that this copy has.", "role", roles),
            (gauge, "table_rows", "Rows stored.", "table", {k: t.count() for k, t in tables.items()}),
            (gauge, "table_bytes", "Host memory of rows.", "table", {k: t.nbytes for k, t in tables.items()}),
            (gauge, "table_steps", "Steps that named it.", "table", {k: t.steps for k, t in tables.items()}),
        ):
            yield _family(kind, name, meaning, label, values)
        for name, meaning, value in (
            ("step", "The synchronous job's step.", core.rounds.job.step),
            ("memory_limit_bytes", "What the tables may take.", core.catalog.budget.limit),
            ("log_bytes", "What a recovery would replay.", self._storage.log_bytes if self._storage else 0),
            ("epoch", "Rises whenever a copy goes on alone.", standing.pairing.epoch),
            ("in_step", "1 if the shard would survive the loss of either copy.", standing.in_step),
            ("lag_records", "Records that the standby lacks.", standing.lag),
            ("lag_seconds", "How long a reply has been waiting for the standby.", standing.lag_seconds),
            ("streams", "Open streams.", stats.streams),
            ("sockets", "Streams that have moved to a Unix socket or the direct port.", stats.sockets),
            ("pending_bytes", "Payloads on their way in or out.", stats.pending_bytes),
        ):
            yield gauge(f"pserver_{name}", meaning, value)


def serve_metrics(
    address: str,
    core: "ShardCore",
    storage: "DataDir | None",
    stats: Stats,
    standing: Callable[[], pb.Standing],
) -> None:
    host, port = split_address(address, "--metrics")
    registry = CollectorRegistry()
    registry.register(_ShardCollector(core, storage, stats, standing))
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, host.strip("[]"), registry)
    except OSError as error:
        raise PServerError(f"cannot serve metrics on {address}: {error.strerror}") from None
