"""Estimates how long a replay of the log would take, so that snapshots can bound it.

The estimate comes from the records and not from a clock, so a recovery finds what the last process knew.
"""

from pserver_proto import shard_pb2 as pb
from pserver_proto.tables.spec import TableSpec

from ..tables.catalog import Catalog

# These are for a table without a height, on one slow core. A dense table takes about half as long, and one that
# admits and expires ids about twice.
_SECONDS_PER_RECORD = 80e-6
_SECONDS_PER_TABLE = 300e-6
_SECONDS_PER_BYTE = 1e-9
_SECONDS_PER_ROW_ON_DISK = 10e-6
"""For a row that is not in the cache, which after a restart is any row."""
_BYTES_PER_DELETED_ID = 256
"""A delete overwrites rows that its record does not hold. This stands for one of them, and its place in the index."""

_LEAST_LIMIT_SECONDS = 10.0
_LIMIT_SECONDS_PER_TABLE_BYTE = 5e-9


def replay_limit(table_bytes: int) -> float:
    """The seconds of replay that are worth a snapshot. Large tables allow more, as their snapshots cost more."""
    return max(_LEAST_LIMIT_SECONDS, _LIMIT_SECONDS_PER_TABLE_BYTE * table_bytes)


def _deleted_bytes(assign: pb.Write | pb.Part) -> int:
    return _BYTES_PER_DELETED_ID * sum(rows.count for rows in assign.rows if rows.delete)


class ReplayTime:
    """The estimated time to replay the records that follow the newest snapshot."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # A snapshot is finished beside appends, so each of these has one writer.
        self._counted = 0.0
        self._at_snapshot_start = 0.0
        self._in_snapshot = 0.0
        self._carried: set[str] = set()
        """The tables that a move has listed last. Listing them again does not fill them again."""

    @property
    def seconds(self) -> float:
        return self._counted - self._in_snapshot

    def count(self, record: pb.Request, payload_size: int) -> None:
        """Add a record that the shard has accepted."""
        tables = 0
        size = payload_size
        match record.WhichOneof("operation"):
            case "write":
                tables = len(record.write.rows)
                if record.write.assign:
                    size += _deleted_bytes(record.write)
            case "part":
                tables = len(record.part.rows)
                if record.part.kind == pb.Part.ASSIGN:
                    size += _deleted_bytes(record.part)
            case "restore" | "carry":
                tables = 1
            case "create_table":
                tables = 1
                size += self._filled_bytes(record.create_table.spec)
            case "begin_load":
                tables = len(record.begin_load.tables)
                size += sum(self._filled_bytes(info.spec) for info in record.begin_load.tables)
            case "carry_tables":
                specs = {info.spec.name: info.spec for info in record.carry_tables.tables.tables}
                tables = len(specs)
                size += sum(self._filled_bytes(specs[name]) for name in specs.keys() - self._carried)
                self._carried = set(specs)
            case "move":
                self._carried = set()
        self._counted += _SECONDS_PER_RECORD + _SECONDS_PER_TABLE * tables + _SECONDS_PER_BYTE * size
        for rows in (*record.write.rows, *record.part.rows) if self._catalog.on_disk else ():
            if (table := self._catalog.find(rows.table)) and table.disk:
                self._counted += _SECONDS_PER_ROW_ON_DISK * rows.count

    def _filled_bytes(self, message: pb.TableSpec) -> int:
        """A record of a few bytes can make a table whose every row is then written."""
        spec = TableSpec.from_message(message)
        if spec.grows:
            return 0
        return spec.section_heights(self._catalog.shards)[self._catalog.shard] * spec.row_format.row_bytes

    def snapshot_begun(self) -> None:
        self._at_snapshot_start = self._counted

    def snapshot_finished(self) -> None:
        self._in_snapshot = self._at_snapshot_start
