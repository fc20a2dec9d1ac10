"""Keeps a copy's pairing on its disk, even without --fsync."""

import contextlib

from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import DiskError

from ..core.pair import JOINING, Pair
from .host import Host, Signal


class Flusher:
    """A standby that forgot its pairing in a power cut could never take over, and a primary would serve alone."""

    def __init__(self, pair: Pair, host: Host) -> None:
        self._pair, self._host = pair, host
        self._flushed: pb.Pairing | None = None
        self._failed: pb.Pairing | None = None
        self._cause = ""

    @property
    def is_done(self) -> bool:
        return self._flushed is self._pair.pairing

    @property
    def problem(self) -> str:
        if self.is_done or self._failed is not self._pair.pairing:
            return ""
        return f"its log cannot be written out ({self._cause}); mend its disk, and restart this copy"

    async def flush(self) -> None:
        if self.problem:  # The system may have dropped the pages, and would now report success.
            raise DiskError(self.problem)
        pairing = self._pair.pairing
        try:
            await self._host.flush()
        except OSError as error:
            self._failed, self._cause = self._pair.pairing, error.strerror or str(error)
            raise DiskError(self.problem) from error
        if pairing is self._pair.pairing:
            self._flushed = pairing

    async def run(self, changed: Signal) -> None:
        """A task of its own, so that neither replies nor a takeover wait for the disk."""
        while True:
            pairing = self._pair.pairing
            if self._pair.role == JOINING or not pairing.standby or self.is_done or self.problem:
                await changed.wait()
                continue
            with contextlib.suppress(DiskError):
                await self.flush()
