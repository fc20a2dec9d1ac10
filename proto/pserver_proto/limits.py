"""Stated limits, and the check that every user-chosen name passes."""

MAX_NAME_LENGTH = 200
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


def check_name(name: object, subject: str) -> str:
    """Names are never used as paths, and messages show them with `repr`, so any printable text will do."""
    if not isinstance(name, str):
        raise TypeError(f"{subject} is {name!r}, expected a string")
    if not 0 < len(name) <= MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(
            f"{subject} is {name[: MAX_NAME_LENGTH + 1]!r}, expected 1 to {MAX_NAME_LENGTH} printable characters"
        )
    return name


def size_text(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if abs(size) < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.4g} {unit}"
