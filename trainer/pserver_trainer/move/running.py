"""The mover's process: its connections, and what it prints."""

import contextlib
import logging
import time
from collections.abc import Sequence
from typing import Any

from tqdm import tqdm

from pserver_proto.checks import copies_of
from pserver_proto.errors import ClusterMismatch, PServerError
from pserver_proto.limits import size_text

from ..checkpoint.progress import progress as progress_bar
from ..protocol.shards import Shards
from ..protocol.views import View
from ..standings import first_copies, standings_of
from ..transport.credentials import Credentials
from ..transport.driver import Transport
from ..transport.offers import Wishes
from .mover import Mover
from .progress import Progress

logger = logging.getLogger("pserver")

_BUSY_SECONDS = 1800.0
"""How long a shard may be busy, as it is while it makes room for a large table, or during a load."""
_FAREWELL_SECONDS = 1.0


class Printed(Progress):
    """A line for each pass, and on a terminal a bar during a long one."""

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self._passes = self._rows = 0
        self._paused_at: float | None = None

    def begin_pass(self, view: View) -> None:
        self.close()
        # How many rows have changed is not known until they have been read.
        is_whole = not any(table.changes_only for table in view.tables.values())
        rows = sum(table.rows for table in view.tables.values()) if is_whole else 0
        self._bar, self._rows = progress_bar(f"pass {self._passes + 1}", rows), 0

    def count_rows(self, rows: int) -> None:
        self._rows += rows
        if self._bar is not None:
            self._bar.update(rows)

    def end_pass(self, size: int, seconds: float) -> None:
        self._passes += 1
        self._say(f"pass {self._passes}: copied {self._rows:,} rows ({size_text(size)}) in {seconds:.2f} s")

    def pausing(self) -> None:
        self._say("pausing the clients for the last changes")
        self._paused_at = time.monotonic()

    def starting_again(self, reason: str) -> None:
        self._passes, self._paused_at = 0, None
        self._say(f"starting again: {reason}")

    def handed_over(self) -> None:
        if self._paused_at is None:
            self._say("the move was decided earlier; telling the shards")
        else:
            self._say(f"handed over after a pause of {time.monotonic() - self._paused_at:.2f} s")

    def _say(self, line: str) -> None:
        self.close()
        print(line, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None


def _check_standbys_are_listed(target: Sequence[str], credentials: Credentials) -> None:
    """Clients that follow would not know where to turn after a failover."""
    listed = [copy for address in target for copy in copies_of(address)]
    found = standings_of(listed, credentials)
    for address in listed:
        standing, is_listed_alone = found.get(address), address in target
        if not (standing or is_listed_alone):
            logger.warning(
                "--to: %s does not answer; check it, since clients will be given that address", address
            )
        if standing and standing.pairing.standby and is_listed_alone:
            pairing = standing.pairing
            raise ClusterMismatch(
                f"--to: {address} is one of a shard's two copies; list both, "
                f"as in '{pairing.primary_address}|{pairing.other_address}'"
            )


def move(
    source: Sequence[str], target: Sequence[str], credentials: Credentials, timeout: float, progress: Progress
) -> list[str]:
    """Returns the addresses that clients are told."""
    _check_standbys_are_listed(target, credentials)
    wishes = Wishes(chosen=first_copies(source, credentials) | first_copies(target, credentials))
    old, new = (Shards(addresses, time.monotonic, timeout, _BUSY_SECONDS) for addresses in (source, target))
    mover = Mover(old, new, progress)
    transport = Transport(old.addresses, timeout, credentials, wishes)
    try:
        return transport.run(lambda _: mover.run())
    except BaseException:
        with contextlib.suppress(PServerError):
            transport.run(lambda _: mover.give_up(), _FAREWELL_SECONDS)
        raise
    finally:
        transport.close()
