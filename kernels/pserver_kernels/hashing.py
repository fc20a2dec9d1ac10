"""Ids for string features."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

from .arrays import check_unmasked


def hash_ids(strings: Any, salt: str | int = 0) -> NDArray[np.int64]:
    """Return an id for each string, in the shape of `strings`, for a table with `height=None`.

    The id is XXH64 of the UTF-8 bytes, with its 64 bits read as an int64. The seed is `salt` if that
    is an int in [0, 2**64), and XXH64 of `salt` with seed 0 if it is a str. This never changes, on any
    platform or release. Salt each feature with its name, so that equal values of two features differ.

    `strings` holds str or bytes: one, a list, or a NumPy, pandas or Arrow array.
    """
    seed = _seed(salt)
    check_unmasked(strings, "hash_ids: strings")
    array = np.asarray(strings, dtype=object)
    items = array.reshape(-1).tolist()
    try:
        hashes = _hash_all(map(str.encode, items), seed, len(items))
    except (TypeError, UnicodeEncodeError):
        hashes = _hash_all(itertools.starmap(_to_bytes, enumerate(items)), seed, len(items))
    return hashes.view(np.int64).reshape(array.shape)


def _hash_all(encoded: Any, seed: int, count: int) -> NDArray[np.uint64]:
    return np.fromiter(map(xxh64_intdigest, encoded, itertools.repeat(seed)), np.uint64, count)


def _to_bytes(position: int, item: object) -> bytes:
    if isinstance(item, bytes):
        return item
    if not isinstance(item, str):
        raise TypeError(
            f"hash_ids: strings[{position}] is {item!r}, expected str or bytes; "
            "fill in missing values, and convert numbers with str()"
        )
    try:
        return item.encode()
    except UnicodeEncodeError:
        raise ValueError(f"hash_ids: strings[{position}] is {item!r}, which has no UTF-8 form") from None


def _seed(salt: str | int) -> int:
    if isinstance(salt, str):
        return xxh64_intdigest(salt.encode())
    if not hasattr(salt, "__index__"):
        raise TypeError(f"hash_ids: salt is {salt!r}, expected a str or an int")
    if not 0 <= salt < 2**64:
        raise ValueError(f"hash_ids: salt is {salt}, outside [0, 2**64)")
    return operator.index(salt)
