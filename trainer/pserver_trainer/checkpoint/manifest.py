"""The manifest, which says what a checkpoint holds. Until it is in place, the row files are no checkpoint."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from pserver_kernels.arrays import as_integer
from pserver_proto import shard_pb2 as pb
from pserver_proto.errors import CheckpointError
from pserver_proto.formats.root_paths import ROWS_FOLDER
from pserver_proto.limits import MAX_COUNT, MAX_FINGERPRINT_BYTES, MAX_IDS, MAX_TABLES
from pserver_proto.tables.initializers import INITIALIZERS
from pserver_proto.tables.optimizers import OPTIMIZERS
from pserver_proto.tables.spec import TableSpec

from ..protocol.views import check_cursor
from .places import Remote, names_in

FORMAT = 2
"""That of an increment, and of a checkpoint with storage options. Any other has format 1, which release 1 reads."""
NAME = "manifest.json"
SAVE = re.compile(r"(\d{6,18})-step-(\d{1,19})")
"""The name of a checkpoint's folder in a series."""
_FINGERPRINT = re.compile(r"[0-9a-f]{16}")
_KIND = "pserver checkpoint"
_FILE = re.compile(ROWS_FOLDER.pattern + r"/\w[\w.-]*")
_SIBLING = re.compile(r"\w[\w.-]*")
_OF_INCREMENTS = ("changes_only", "removed", "removed_waiting")


class Damaged(CheckpointError):
    """A manifest is missing or damaged, rather than out of reach or too new."""


@dataclass(frozen=True)
class Base:
    """The checkpoint that an increment builds on: the name of its folder, which lies beside this one, and its id."""

    folder: str
    id: str

    def __post_init__(self) -> None:
        if not _SIBLING.fullmatch(self.folder):
            raise ValueError(f"{self.folder!r} is not the name of a folder beside this one")


@dataclass(frozen=True)
class File:
    """One file of a checkpoint, by its path from the checkpoint's folder."""

    file: str
    checksum: str
    rows: int = 0

    def __post_init__(self) -> None:
        if not _FILE.fullmatch(self.file):
            raise ValueError(f"{self.file!r} is not a file of a checkpoint")
        if not isinstance(self.checksum, str):
            raise TypeError(f"{self.file}: the checksum is {self.checksum!r}, expected text")
        as_integer(self.rows, f"{self.file}: rows", high=MAX_IDS)


@dataclass
class SavedTable:
    """A table in a manifest: the files of its rows, and of its ids that wait for admission."""

    spec: TableSpec
    steps: int
    row_files: list[File] = field(default_factory=list)
    waiting: list[File] = field(default_factory=list)
    changes_only: bool = False
    """Whether the files hold only what differs from the base's table."""
    removed: list[File] = field(default_factory=list)
    removed_waiting: list[File] = field(default_factory=list)
    cursor: str = ""
    """In a series, what the next save asks the shards for the changes since."""
    written_only: bool = False
    """Whether the table is dense, and the files leave out rows that have their first values and first state."""

    @property
    def has_every_row(self) -> bool:
        """Whether its chain holds a row for each id below the height."""
        return self.spec.is_dense and not self.written_only

    def listing(self, content: "pb.Scan.Content", *, removed: bool = False) -> list[File]:
        if content == pb.Scan.WAITING:
            return self.removed_waiting if removed else self.waiting
        return self.removed if removed else self.row_files

    @property
    def size(self) -> int:
        """About the bytes of its files."""
        rows = self.rows * (self.spec.row_format.row_bytes + 8)
        removed = sum(8 * file.rows for file in (*self.removed, *self.removed_waiting))
        return rows + removed + sum(16 * file.rows for file in self.waiting)

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.row_files)


@dataclass
class Manifest:
    """The contents of `manifest.json`."""

    id: str
    step: int
    tables: list[SavedTable] = field(default_factory=list)
    extra: File | None = None
    setup: list[list[str]] = field(default_factory=list)
    """The fingerprints of the job's set-up assigns, in hexadecimal."""
    base: Base | None = None
    keep: int = 0
    """In a series, how many checkpoints it keeps."""

    @property
    def size(self) -> int:
        return sum(table.size for table in self.tables)

    @property
    def rows_folder(self) -> str:
        return f"parts-{self.id}"

    def table(self, name: str) -> SavedTable:
        for table in self.tables:
            if table.spec.name == name:
                return table
        raise CheckpointError(
            f"the checkpoint has no table {name!r}; it has {[t.spec.name for t in self.tables]}"
        )

    def files(self) -> Iterator[File]:
        for table in self.tables:
            yield from (*table.row_files, *table.waiting, *table.removed, *table.removed_waiting)
        if self.extra:
            yield self.extra

    @property
    def format(self) -> int:
        """The lowest whose readers understand all of it."""
        is_new = self.base or any(table.written_only or table.spec.storage_options for table in self.tables)
        return FORMAT if is_new else 1

    def to_bytes(self) -> bytes:
        body: dict[str, Any] = {"kind": _KIND, "format": self.format} | dataclasses.asdict(self)
        _drop_empty(body, "base", "keep")
        for entry, table in zip(body["tables"], self.tables, strict=True):
            entry["parts"] = entry.pop("row_files")
            _drop_empty(entry, "cursor", "written_only", *(() if self.base else _OF_INCREMENTS))
            # Release 1 takes any key of a spec that it does not know for damage.
            _drop_empty(entry["spec"], "storage_dtype")
            if not table.spec.on_disk:
                del entry["spec"]["tier"]
            if tag := entry["spec"].pop("tag"):
                entry["tag"] = tag  # Beside the spec, a reader that knows no tags passes over it.
            entry["spec"]["dtype"] = table.spec.dtype.name
            for key in ("optimizer", "init"):
                entry["spec"][key]["kind"] = type(getattr(table.spec, key)).__name__
        return json.dumps(body | {"checksum": _checksum(body)}, indent=1).encode() + b"\n"


def _drop_empty(entry: dict[str, Any], *keys: str) -> None:
    for key in keys:
        if not entry[key]:
            del entry[key]


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def check_replaceable(folder: Path | Remote, names: Collection[str]) -> None:
    """Refuse to save over another program's manifest. `names` is what the folder holds."""
    path = folder / NAME
    if (
        NAME in names
        and not any(map(ROWS_FOLDER.fullmatch, names))
        and _KIND.encode() not in path.read_bytes()
    ):
        raise CheckpointError(f"{str(path)!r} is not a pserver manifest; save to another folder")


def holds_series(place: Path | Remote) -> bool:
    """A place that cannot be listed counts as none, since a single checkpoint can be read without that right."""
    with contextlib.suppress(OSError):
        return any(map(SAVE.fullmatch, names_in(place)))
    return False


def read_manifest(folder: Path | Remote, spare: Callable[[], Manifest | None] = lambda: None) -> Manifest:
    """`spare` stands in for one that is missing or damaged. One that is too new or out of reach may be sound."""
    path = folder / NAME
    try:
        body = json.loads(path.read_bytes())
        if body["kind"] != _KIND:
            raise ValueError("it is not a pserver manifest")
        if body["format"] > FORMAT:
            raise CheckpointError(
                f"{str(path)!r} has format {body['format']}, newer than {FORMAT}; upgrade pserver"
            )
        if body.pop("checksum") != _checksum(body):
            raise ValueError("its checksum does not match")
        return _manifest(body)
    except (FileNotFoundError, NotADirectoryError):
        failure = f"there is no checkpoint in {str(folder)!r}: it has no {NAME}"
        if holds_series(folder):
            failure = f"{str(folder)!r} is a series, not one checkpoint; open it with pserver.Checkpoints"
    except OSError as error:
        raise CheckpointError(f"{str(path)!r} cannot be read: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        failure = f"{str(path)!r} is damaged: {problem}"
    with contextlib.suppress(OSError):
        if manifest := spare():
            return manifest
    raise Damaged(failure)


def _manifest(body: dict[str, Any]) -> Manifest:
    extra = None if body["extra"] is None else File(**body["extra"])
    tables = [_table(entry) for entry in body["tables"]]
    manifest = Manifest(
        body["id"], as_integer(body["step"], "step", high=MAX_COUNT), tables, extra, body["setup"]
    )
    manifest.base = Base(**body["base"]) if "base" in body else None
    manifest.keep = as_integer(body.get("keep", 0), "keep")
    if not manifest.base and any(table.changes_only for table in tables):
        raise ValueError("it holds only changes, and names no base")
    if len({table.spec.name for table in tables}) < len(tables):
        raise ValueError("it lists a table twice")
    if not all(_FINGERPRINT.fullmatch(text) for group in manifest.setup for text in group):
        raise ValueError("a fingerprint in setup is not 16 hexadecimal digits")
    if sum(8 + 8 * len(group) for group in manifest.setup) > MAX_FINGERPRINT_BYTES:
        raise ValueError("setup has more fingerprints than a job can keep")
    if len(tables) > MAX_TABLES:
        raise ValueError(f"it lists {len(tables)} tables, over the limit of {MAX_TABLES}")
    return manifest


def _table(entry: dict[str, Any]) -> SavedTable:
    fields = entry["spec"]
    for key, kinds in (("optimizer", OPTIMIZERS), ("init", INITIALIZERS)):
        fields[key] = kinds[fields[key].pop("kind")](**fields[key])
    row_files, waiting = ([File(**file) for file in entry[key]] for key in ("parts", "waiting"))
    table = SavedTable(
        TableSpec(**fields, tag=entry.get("tag")),
        as_integer(entry["steps"], "steps", high=MAX_COUNT),
        row_files,
        waiting,
        bool(entry.get("changes_only")),
        [File(**file) for file in entry.get("removed", ())],
        [File(**file) for file in entry.get("removed_waiting", ())],
        entry.get("cursor", ""),
        bool(entry.get("written_only")),
    )
    if table.cursor != "":
        check_cursor(table.cursor, str(table.spec))
    if table.written_only and not table.spec.is_dense:
        raise ValueError(f"{table.spec} is written_only, but is not a table that stores every row")
    if table.has_every_row and not table.changes_only and table.rows != table.spec.height:
        raise ValueError(f"{table.spec} has {table.rows} rows, expected {table.spec.height}")
    return table
