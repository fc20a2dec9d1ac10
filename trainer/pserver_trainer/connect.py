"""`connect`: its arguments, and their defaults from the environment."""

import os
import re
import sys
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from pserver_kernels.arrays import as_integer
from pserver_proto.checks import as_number, check_name, copies_of
from pserver_proto.limits import MAX_SHARDS, MAX_WORLD_SIZE

from .protocol.session import Mode, Seat, Session
from .protocol.shards import Shards, following
from .transport.credentials import TLS, Credentials

if TYPE_CHECKING:
    from .client import Client

_MODES = ("async", "sync", "read")


def connect(
    addresses: str | Iterable[str] | None = None,
    *,
    mode: Mode | None = None,
    job: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: float = 60.0,
    step_timeout: float = 1800.0,
    shared_memory: bool = True,
    token: str | None = None,
    tls: TLS | bool | None = None,
    takeover: bool = False,
    direct: bool = True,
    resize: bool = False,
) -> "Client":
    """Connect to the shards at `addresses`, given in shard order.

    `mode` is "async" (the default), "sync" or "read". Defaults come from PSERVER_ADDRESSES, PSERVER_MODE and
    PSERVER_JOB, and in sync mode from RANK and WORLD_SIZE, or else from `torch.distributed`. `timeout` bounds
    the wait for a shard, and `step_timeout` the wait for other ranks. With `shared_memory`, arrays for shards on
    this host bypass the network. With `direct`, other shards are reached at their `--direct-port`, if they have one.
    `token` and `tls` also have defaults in the environment. `takeover` replaces a job that did not finish.
    `resize` lets a named job go on at its last decided step with this world size, and fences out its old ranks if
    they had another.
    """
    listed = parse_addresses(addresses)
    chosen: Any = mode if mode is not None else os.environ.get("PSERVER_MODE") or "async"
    if chosen not in _MODES:
        raise ValueError(f"mode is {chosen!r}, expected one of {_MODES}")
    seat = _seat(job, rank, world_size) if chosen == "sync" else None
    if seat is None and (job, rank, world_size) != (None, None, None):
        raise ValueError(f"job, rank and world_size need mode='sync', but the mode is {chosen!r}")
    if resize:
        _check_resize(chosen, seat, takeover)
    for name, seconds in (("timeout", timeout), ("step_timeout", step_timeout)):
        if not as_number(seconds, name):
            raise ValueError(f"{name} is 0, expected a positive number of seconds")
    credentials = Credentials.resolve(token, tls)

    # These imports compile the kernels or load them from the cache, before any deadline runs.
    from .client import Client
    from .connection import Connection
    from .standings import first_copies
    from .transport.driver import Transport
    from .transport.offers import Wishes

    shards = Shards(listed, time.monotonic, timeout, step_timeout)
    session = Session(shards, chosen, seat, takeover=takeover, resize=resize)
    wishes = Wishes(shared_memory, direct, chosen=first_copies(listed, credentials))
    transport = Transport(shards.addresses, timeout, credentials, wishes)
    try:
        transport.run(lambda _: following(session, session.open))
    except BaseException:
        transport.close()
        raise
    return Client(Connection(session, transport))


def parse_addresses(addresses: str | Iterable[str] | None) -> list[str]:
    given = os.environ.get("PSERVER_ADDRESSES", "") if addresses is None else addresses
    listed = (
        re.sub(r"\s*\|\s*", "|", given).replace(",", " ").split() if isinstance(given, str) else list(given)
    )
    if not listed:
        raise ValueError("no shard addresses were given; list them as HOST:PORT, or set PSERVER_ADDRESSES")
    if len(listed) > MAX_SHARDS:
        raise ValueError(f"there are {len(listed)} shard addresses, over the limit of {MAX_SHARDS}")
    for position, address in enumerate(listed):
        if not isinstance(address, str):
            raise TypeError(f"address {position} is {address!r}, expected a string such as '127.0.0.1:7100'")
        copies_of(address, f"address {position}")
    return listed


def _seat(job: str | None, rank: int | None, world_size: int | None) -> Seat:
    name = job if job is not None else os.environ.get("PSERVER_JOB") or None
    size = _from_environment("WORLD_SIZE", 1) if world_size is None else world_size
    distributed = sys.modules.get("torch.distributed")
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    if distributed and has_group and rank is None and not os.environ.get("RANK"):
        if world_size is None and not os.environ.get("WORLD_SIZE"):
            size = distributed.get_world_size()
        if size == distributed.get_world_size():
            rank = distributed.get_rank()
    size = as_integer(size, "world_size", 1, MAX_WORLD_SIZE)
    if rank is None and size > 1 and not os.environ.get("RANK"):
        raise ValueError(f"the world size is {size}, but there is no rank; pass rank= or set RANK")
    rank = as_integer(_from_environment("RANK", 0) if rank is None else rank, "rank", 0, size - 1)
    return Seat(None if name is None else check_name(name, "the job's name"), rank, size)


def _check_resize(mode: Mode, seat: Seat | None, takeover: bool) -> None:
    if seat is None:
        raise ValueError(f"resize=True needs mode='sync', but the mode is {mode!r}")
    if seat.job is None:
        raise ValueError(
            "resize=True needs a job with a name, but there is none; pass job= or set PSERVER_JOB"
        )
    if takeover:
        raise ValueError(
            f"resize=True goes on with job {seat.job!r}, but takeover=True starts it again at step 0; pass only one"
        )


def _from_environment(name: str, default: int) -> int:
    text = os.environ.get(name, "").strip()
    if text and not (text.isascii() and text.isdecimal()):
        raise ValueError(f"{name} is {text!r}, expected a whole number")
    return int(text or default)
