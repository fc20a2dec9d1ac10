"""gRPC settings for both ends of a connection."""

from ..limits import MAX_MESSAGE_BYTES

SERVICE = "pserver.v1.Shard"
PING_SECONDS, PING_TIMEOUT_SECONDS = 5, 4
"""A frozen peer is noticed after the sum of these, however quiet the stream is."""

_COMMON = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 1000 * PING_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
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
_SOONER = {
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 1500,
    "grpc.http2.ping_timeout_ms": 1500,
    "grpc.min_reconnect_backoff_ms": 2000,  # Despite its name, this is how long connecting may take.
}
PAIR_OPTIONS = tuple((dict(CLIENT_OPTIONS) | _SOONER).items())
"""A client gives up sooner on a copy that is frozen or cut off, as it has another to try."""
SERVER_OPTIONS = (
    *_COMMON,
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    # Otherwise two shards share a port without a word.
    ("grpc.so_reuseport", 0),
)
