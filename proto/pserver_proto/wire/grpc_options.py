"""gRPC settings for both ends of a connection."""

import ctypes
import functools
import os
import sys

from ..limits import MAX_MESSAGE_BYTES

SERVICE = "pserver.v1.Shard"

_COMMON = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # A frozen peer is noticed in about 9 s, however quiet the stream is.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
)
CLIENT_OPTIONS = (
    *_COMMON,
    # A forked child must not pick up its parent's connections.
    ("grpc.use_local_subchannel_pool", 1),
    # Proxy variables would capture even loopback.
    ("grpc.enable_http_proxy", 0),
    # The client repeats operations itself; gRPC's own retries would keep a copy of what is sent.
    ("grpc.enable_retries", 0),
)
SERVER_OPTIONS = (
    *_COMMON,
    ("grpc.http2.min_ping_interval_without_data_ms", 2000),
    # Otherwise two shards share a port without a word.
    ("grpc.so_reuseport", 0),
)

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse message buffers rather than map and fault them in anew. PSERVER_MALLOPT=0 opts out."""
    if sys.platform == "linux" and os.environ.get("PSERVER_MALLOPT") != "0":
        mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
        if mallopt is not None:
            mallopt(_M_MMAP_THRESHOLD, 32 << 20)
            mallopt(_M_TRIM_THRESHOLD, 128 << 20)


def split_address(address: str, subject: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if (
        not host
        or not (port.isascii() and port.isdecimal())
        or int(port) > 65535
        or host != "".join(host.split())
    ):
        raise ValueError(f"{subject} is {address!r}, expected HOST:PORT")
    return host, int(port)
