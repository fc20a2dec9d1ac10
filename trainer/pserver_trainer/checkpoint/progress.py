"""The progress bar of a long transfer."""

from typing import Any

from tqdm import tqdm


def progress(verb: str, rows: int) -> "tqdm[Any]":
    """Shown on a terminal, once the work has taken a second."""
    return tqdm(desc=verb, total=rows, unit=" rows", unit_scale=True, disable=None, delay=1, leave=False)
