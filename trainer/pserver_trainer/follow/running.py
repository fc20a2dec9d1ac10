"""The follower's process: polling for ever, riding out failures, and ending on a signal."""

import logging
import signal
import time
from collections.abc import Callable, Sequence
from types import FrameType
from typing import NamedTuple

from pserver_proto.errors import PServerError, ShardUnavailable

from ..transport.credentials import Credentials
from .clusters import CannotFollow, Cluster, dial
from .follower import Follower
from .metrics import serve_metrics
from .spool import remove_abandoned_folders

logger = logging.getLogger("pserver")

_LONGEST_PAUSE = 30.0
_FILL_SECONDS = 1800.0
"""How long a serving shard may be busy, as it is while it makes room for a large table."""


class Settings(NamedTuple):
    """The options of `pserver follow`."""

    source: Sequence[str]
    source_credentials: Credentials
    target: Sequence[str]
    target_credentials: Credentials
    interval: float
    buffer: int
    timeout: float
    takeover: bool
    metrics: str | None


def keep_following(follower: Follower, interval: float, pause: Callable[[float], bool]) -> None:
    """Poll until `pause`, which waits for some seconds, returns False. An outage logs each kind of error once."""
    logged: set[type[Exception]] = set()
    is_following = False
    while True:
        started = time.monotonic()
        try:
            follower.poll()
        except CannotFollow:
            raise
        except (PServerError, OSError) as error:
            follower.progress.failures += 1
            if type(error) not in logged:
                logger.warning("cannot follow for now, and will keep trying: %s", error)
            logged.add(type(error))
            is_following = False
            # A poll that reads whole tables only to fail must not keep the source busy all the time.
            wasted = 0.0 if isinstance(error, ShardUnavailable) else time.monotonic() - started
            seconds = max(interval, min(wasted, _LONGEST_PAUSE))
        else:
            if not is_following and follower.progress.frozen_at >= started:
                logger.info("following, at step %d", follower.progress.step)
                is_following = True
            logged.clear()
            seconds = max(started + interval - time.monotonic(), 0.0)
        if not pause(seconds):
            return


class _Stop:
    """The handler of SIGTERM and Ctrl-C. The first lets a load finish, since its tables serve no rows until then."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._is_asked = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        may_wait, self._is_asked = not self._is_asked, True
        if not (may_wait and self._follower.is_loading):
            raise SystemExit(0)

    def pause(self, seconds: float) -> bool:
        if not self._is_asked:
            time.sleep(seconds)
        return not self._is_asked


def follow(settings: Settings) -> None:
    """Run in the main thread until a signal comes. The job is not left, so the shards go on refusing other writers."""
    source = Cluster(
        *dial(settings.source, settings.source_credentials, settings.timeout, settings.timeout),
        "--from",
        "for these shards, use --from-token-file or PSERVER_FROM_TOKEN",
    )
    target = Cluster(
        *dial(settings.target, settings.target_credentials, settings.timeout, _FILL_SECONDS),
        "--addresses",
        "these shards need their read-write token, in PSERVER_TOKEN_FILE or PSERVER_TOKEN",
    )
    follower = Follower(source, target, buffer=settings.buffer, takeover=settings.takeover)
    stop = _Stop(follower)
    try:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        if settings.metrics:
            serve_metrics(settings.metrics, follower.progress)
        remove_abandoned_folders()
        keep_following(follower, settings.interval, stop.pause)
    finally:
        source.transport.close()
        target.transport.close()
