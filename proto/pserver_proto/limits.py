"""The limits that clients and shards both enforce. docs/operations.md lists them."""

MAX_NAME_LENGTH = 200
MAX_REASON_LENGTH = 1000
"""The characters of a veto. A longer one is cut."""
MAX_MESSAGE_LENGTH = 2 * MAX_REASON_LENGTH
"""The characters of a failure's message, and of a round's refusal."""
MAX_COUNT = 2**62
"""A step, a run, a fence or a load's number, as a request or a manifest may set it."""
MAX_FINGERPRINT_BYTES = 32 << 20
"""What a job may remember of the assigns that its restarted ranks must skip."""
MAX_PULLED_TABLES = 1 << 16
MAX_TABLES = 4096
MAX_DIM = 1 << 24
MAX_SHARDS = 4096
MAX_WORLD_SIZE = 1 << 16
MAX_IDS = 2**31 - 1
"""Ids of one table in one operation."""
MAX_WRITERS = 1 << 20
MAX_STREAMS = 16384
"""Open calls on one shard. A client has one for each of its threads that is in an operation."""
MAX_MESSAGE_BYTES = 64 << 20
"""One gRPC message. An operation may span many."""
MAX_PATH_LENGTH = 1024
"""The characters of a path below a shard's checkpoint root."""
MAX_ROOT_FILE_BYTES = 64 << 20
"""A file that a shard reads there. A larger one passes through the client."""
MAX_ROOT_FILES = 8
"""The files of one request."""
MAX_CHECKED_IDS = 1 << 24
"""The ids in the files of one request."""
MAX_QUERIES = 1024
"""The queries of one request for a ranking. A client sends more in several."""
MAX_QUERY_NUMBERS = 1 << 19
"""The components of those queries, and also the rows that they ask for, unless there is only one query."""


def queries_at_once(width: int, k: int) -> int:
    return max(1, min(MAX_QUERIES, MAX_QUERY_NUMBERS // max(width, k)))


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.4g} {unit}"
