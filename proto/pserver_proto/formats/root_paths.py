"""The paths that a request may name below a shard's checkpoint root."""

import re

from ..limits import MAX_PATH_LENGTH

ROWS_FOLDER = re.compile(r"parts-[0-9a-f]{16}")
_SPECIAL = re.compile(r"[\\%?#]")
"""Some stores give these a meaning, by which a path could lead elsewhere than it seems to."""


def is_rows_folder(path: str) -> bool:
    """Whether it leads only downwards, and ends in a checkpoint's folder of rows."""
    return _leads_down(path) and bool(ROWS_FOLDER.fullmatch(path.rpartition("/")[2]))


def is_in_rows_folder(path: str) -> bool:
    return _leads_down(path) and is_rows_folder(path.rpartition("/")[0])


def _leads_down(path: str) -> bool:
    return (
        len(path) <= MAX_PATH_LENGTH
        and path.isprintable()
        and not _SPECIAL.search(path)
        and all(name not in ("", ".", "..") for name in path.split("/"))
    )
