"""The follower's counts, and their Prometheus form. docs/serving.md lists the metrics."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pserver_proto.checks import split_address
from pserver_proto.errors import PServerError


@dataclass
class Progress(Collector):
    """How far a follower has got. The HTTP server's thread reads it."""

    frozen_at: float = field(default_factory=time.monotonic)
    """When the step that is being served was frozen. Until there is one, when the follower started."""
    step: int = 0
    rows: int = 0
    comparisons: int = 0
    loads: int = 0
    failures: int = 0
    kept_tables: int = 0

    __hash__ = object.__hash__  # A registry keeps its collectors in a dict.

    @property
    def lag(self) -> float:
        return time.monotonic() - self.frozen_at

    def collect(self) -> Iterator[Metric]:
        counter, gauge = CounterMetricFamily, GaugeMetricFamily
        for kind, name, meaning, value in (
            (gauge, "lag_seconds", "Time since the step that is being served was frozen.", self.lag),
            (gauge, "step", "The source's step that is being served.", self.step),
            (gauge, "kept_tables", "Serving tables that the source has nothing for.", self.kept_tables),
            (counter, "rows", "Rows set or deleted by rounds.", self.rows),
            (counter, "comparisons", "Tables compared row by row, for lack of a cursor.", self.comparisons),
            (counter, "loads", "Tables loaded whole.", self.loads),
            (counter, "failures", "Polls that failed.", self.failures),
        ):
            yield kind(f"pserver_follow_{name}", meaning, value)


def serve_metrics(address: str, progress: Progress) -> None:
    host, port = split_address(address, "--metrics")
    registry = CollectorRegistry()
    registry.register(progress)
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, host.strip("[]"), registry)
    except OSError as error:
        raise PServerError(f"cannot serve metrics on {address}: {error.strerror}") from None
