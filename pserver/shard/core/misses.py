"""Which requests have to wait for the disk tier, and the reads that come before a write is accepted."""

from collections.abc import Iterable

from pserver_kernels.arrays import Indices
from pserver_kernels.errors import BadInput
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.payload import Payload, ids_of

from ..tables.catalog import Catalog
from ..tables.table import Table
from .updates import Update


def fetch_rows_of(updates: Iterable[Update]) -> None:
    """Read the rows that these updates build on, so that a damaged one refuses them before they are logged."""
    for update in updates:
        table = update.table
        if table.disk and not update.deletes and (update.gradient or table.form.state_width):
            table.disk.warm(table.rows.find(update.ids, table.steps))


def may_miss(catalog: Catalog, request: pb.Request, payload: Payload, held: Iterable[Update]) -> bool:
    """Whether a pull or a write may read or write the disk. `held` are the updates that its commit would apply."""
    try:
        for listed, writes in (
            (request.pull.rows, False),
            (request.write.rows, True),
            (request.part.rows, True),
        ):
            for rows in listed:
                table = catalog.find(rows.table)
                if table and table.disk and _misses(table, ids_of(rows, payload), writes=writes):
                    return True
    except BadInput:
        return False  # It will be refused.
    return any(_misses(update.table, update.ids, writes=True) for update in held)


def _misses(table: Table, ids: Indices, *, writes: bool) -> bool:
    """An id without a row reads as its first values, but a write to it takes another row's place in the cache."""
    if not table.disk:
        return False
    slots = table.rows.find(ids, table.steps)
    return not table.disk.is_cached(slots if writes else slots[slots >= 0])


def pulls_from_disk(catalog: Catalog, request: pb.Request) -> bool:
    return any(table and table.disk for table in (catalog.find(rows.table) for rows in request.pull.rows))
