"""What a table costs a shard in memory. This one model decides creates, writes and loads.

The cost depends only on the spec and on how many ids there are, so a shard can load whatever it has held. Each
further id costs no more than the one before, so memory that is reserved early is enough later.
"""

from pserver_kernels.pages import fixed_footprint, growing_footprint

from .spec import TableSpec

_TABLE_BYTES = 8 << 10
"""The objects of a table with no rows."""
_EMPTY_INDEX_BYTES = 64 << 10
_INDEX_BYTES = 23
"""Per id: an entry of 8 bytes, in a segment that is at least 35% full."""
_SNAPSHOT_BYTES = 1
"""Per id: whether a frozen view has copied it yet."""
_STAMP_BYTES = 4
"""Per id: when it was last written, once a client has asked what changes in the table."""
_PLACE_BYTES = 4
"""Per id on the disk tier, twice: where its row is in the file, and where in the cache. The cache is counted apart."""
SEGMENT_BYTES = 2 << 20
"""A table on the disk tier gathers this much in memory for each write to its file."""
REMEMBERED_IDS = 1 << 16
"""It also keeps the slots and the places in the cache of its last batch, in 32 bytes per id, if there are no more."""
_SCRATCH_BYTES = 128
"""Per id of a write: the arrays of slots and positions that applying it makes."""


def footprint(spec: TableSpec, rows: int, waiting: int = 0, *, rows_on_host: bool = True) -> int:
    """The bytes of a section with slots for so many rows, and for so many ids that wait for admission."""
    row_bytes = rows * spec.row_format.row_bytes if rows_on_host else 0
    if not spec.grows:
        return (
            _TABLE_BYTES
            + fixed_footprint(row_bytes)
            + fixed_footprint(rows * _STAMP_BYTES)
            + rows * _SNAPSHOT_BYTES
        )
    indexes = 2 if spec.admit_after > 1 else 1
    buffers = max(SEGMENT_BYTES, spec.row_format.row_bytes) + 32 * REMEMBERED_IDS if spec.on_disk else 0
    return _TABLE_BYTES + buffers + indexes * _EMPTY_INDEX_BYTES + _contents(spec, rows, row_bytes, waiting)


def _contents(spec: TableSpec, rows: int, row_bytes: int, waiting: int) -> int:
    """What a growing table takes beyond an empty one."""
    expires = spec.expire_after is not None
    total = 2 * growing_footprint(rows * _PLACE_BYTES) if spec.on_disk else growing_footprint(row_bytes)
    total += growing_footprint(rows * _STAMP_BYTES)
    total += _slot_map(rows, 1 + expires)
    if spec.admit_after > 1:
        total += _slot_map(waiting, 3) + growing_footprint(waiting * _STAMP_BYTES)
    return total


def _slot_map(ids: int, fields: int) -> int:
    """An index, and a record of int64 fields for each id."""
    return growing_footprint(8 * fields * ids) + (_INDEX_BYTES + _SNAPSHOT_BYTES) * ids


def most_growth(spec: TableSpec, count: int) -> int:
    """The most that a write of `count` distinct ids can add to a section's footprint."""
    return _contents(spec, count, count * spec.row_format.row_bytes, count) if spec.grows else 0


def working_space(spec: TableSpec, count: int) -> int:
    """What applying such a write takes for a moment: the summed gradient, and a snapshot's copy of the rows."""
    return count * (2 * spec.row_format.row_bytes + _SCRATCH_BYTES)
