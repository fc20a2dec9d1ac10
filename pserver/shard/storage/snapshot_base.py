"""What the next snapshot can keep of the last one. For a table on the disk tier, it writes only what has changed.

It links the earlier files into its own folder and lists them first, so each snapshot is still whole by itself.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from pserver_proto import shard_pb2 as pb

from ..tables.catalog import Catalog
from .progress import size_of

_MOST_GROWTH = 2
"""A table is written whole again once its files are this many times as large as its rows."""
_COST_OF_A_FILE = 4096
_ID_AND_AGE_BYTES = 16


def track_disk_tables(catalog: Catalog) -> dict[str, pb.Moment]:
    return {table.spec.name: table.track_changes() for table in catalog if table.disk}


class SnapshotBase:
    """A finished snapshot, and the moments at which it shows the tables of the disk tier."""

    def __init__(self, path: Path, files: Sequence[pb.Snapshot.File], moments: dict[str, pb.Moment]) -> None:
        self.path, self._moments = path, moments
        self.files = [file for file in files if file.table in moments]
        self._sizes = self._measure()

    def _measure(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for file in self.files:
            sizes[file.table] += size_of(self.path / file.name) + _COST_OF_A_FILE
        return sizes

    def worth_building_on(self, catalog: Catalog) -> dict[str, pb.Moment]:
        """Not a table whose files have been removed or cut since, or no later snapshot of it could be read."""
        worth, present = {}, self._measure()
        for name, moment in self._moments.items():
            if (table := catalog.find(name)) and present[name] == self._sizes[name]:
                ids = table.rows.stored + (table.waiting.stored if table.waiting else 0)
                whole = table.rows.stored * table.form.row_bytes + ids * _ID_AND_AGE_BYTES
                if self._sizes[name] <= _MOST_GROWTH * (whole + 2 * _COST_OF_A_FILE):
                    worth[name] = moment
        return worth
