"""Counts of what a shard does, cheap enough to be kept always."""

import bisect
from collections import Counter, defaultdict

from pserver_proto import shard_pb2 as pb

LATENCY_BOUNDS = tuple(base * 10.0**power for power in range(-4, 1) for base in (1, 2.5, 5))


class Timings:
    """The latencies of one kind of operation."""

    def __init__(self) -> None:
        self.counts = [0] * (len(LATENCY_BOUNDS) + 1)
        self.seconds = 0.0


class Stats:
    """A shard's counters, which `metrics.py` serves."""

    def __init__(self) -> None:
        self.operations: defaultdict[str, Timings] = defaultdict(Timings)
        self.refusals: Counter[str] = Counter()
        self.waited: defaultdict[int, float] = defaultdict(float)
        """For each rank, how long after a round's first part its own came, summed over rounds."""
        self.streams = self.sockets = 0
        self.pending_bytes = 0
        self._round = (0, -1)
        self._opened = 0.0
        self._arrived: set[int] = set()

    def answered(self, name: str | None, reply: pb.Reply, seconds: float) -> None:
        timings = self.operations[name or "round"]
        timings.counts[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += 1
        timings.seconds += seconds
        if reply.HasField("failure"):
            self.refused(reply.failure)

    def refused(self, failure: pb.Failure) -> None:
        self.refusals[pb.Failure.Code.Name(failure.code).lower()] += 1

    def arrived(self, part: pb.Part, state: pb.Round, now: float) -> None:
        key = part.run, part.round
        if key > self._round:
            self._round = key
            self._opened = now
            self._arrived = set()
        if key == self._round and part.rank not in self._arrived:
            self._arrived.add(part.rank)
            self.waited[part.rank] += now - self._opened
            if state.ready.refusal:
                self.refusals["out_of_space" if state.ready.out_of_space else "veto"] += 1
