"""The manifest, which says what a checkpoint holds. Until it is in place, the row files are no checkpoint."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from pserver_kernels.arrays import as_integer
from pserver_proto.errors import CheckpointError
from pserver_proto.formats import atomic_files
from pserver_proto.limits import MAX_COUNT, MAX_FINGERPRINT_BYTES, MAX_IDS, MAX_TABLES
from pserver_proto.tables.initializers import INITIALIZERS
from pserver_proto.tables.optimizers import OPTIMIZERS
from pserver_proto.tables.spec import TableSpec

FORMAT = 1
NAME = "manifest.json"
ROWS_FOLDER = re.compile(r"parts-[0-9a-f]{16}")
_FINGERPRINT = re.compile(r"[0-9a-f]{16}")
_KIND = "pserver checkpoint"
_FILE = re.compile(ROWS_FOLDER.pattern + r"/\w[\w.-]*")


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

    def write(self, folder: Path) -> None:
        body: dict[str, Any] = {"kind": _KIND, "format": FORMAT} | dataclasses.asdict(self)
        for entry, table in zip(body["tables"], self.tables, strict=True):
            entry["parts"] = entry.pop("row_files")
            if tag := entry["spec"].pop("tag"):
                entry["tag"] = tag  # Beside the spec, a reader that knows no tags passes over it.
            entry["spec"]["dtype"] = table.spec.dtype.name
            for key in ("optimizer", "init"):
                entry["spec"][key]["kind"] = type(getattr(table.spec, key)).__name__
        text = json.dumps(body | {"checksum": _checksum(body)}, indent=1)
        atomic_files.write_atomically(folder / NAME, [text.encode() + b"\n"])


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def check_replaceable(folder: Path) -> None:
    """Refuse to save over another program's manifest."""
    path = folder / NAME
    if (
        path.exists()
        and _KIND.encode() not in path.read_bytes()
        and not any(map(is_rows_folder, folder.iterdir()))
    ):
        raise CheckpointError(f"{str(path)!r} is not a pserver manifest; save to another folder")


def is_rows_folder(path: Path) -> bool:
    return bool(ROWS_FOLDER.fullmatch(path.name))


def read_manifest(folder: Path) -> Manifest:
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
    except OSError as error:
        raise CheckpointError(
            f"there is no checkpoint in {str(folder)!r}: {NAME}: {error.strerror}"
        ) from None
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CheckpointError(f"{str(path)!r} is damaged: {problem}") from None


def _manifest(body: dict[str, Any]) -> Manifest:
    extra = None if body["extra"] is None else File(**body["extra"])
    tables = [_table(entry) for entry in body["tables"]]
    manifest = Manifest(
        body["id"], as_integer(body["step"], "step", high=MAX_COUNT), tables, extra, body["setup"]
    )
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
    )
    if table.spec.is_dense and table.rows != table.spec.height:
        raise ValueError(f"{table.spec} has {table.rows} rows, expected {table.spec.height}")
    return table
