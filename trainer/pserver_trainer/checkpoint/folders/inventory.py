"""What a folder holds, be it one checkpoint or a series. It takes no lock, so it never delays a save."""

from collections.abc import Mapping
from typing import Any

from pserver_proto.errors import CheckpointError
from pserver_proto.formats.root_paths import ROWS_FOLDER

from ..manifest import NAME, SAVE, Damaged, Manifest, SavedTable
from ..places import names_in
from .chain import MAX_LINKS, check_follows
from .flaws import altered_file, file_sizes, missing_file
from .folder import Folder, folder_to_read
from .local import LOCK_FILE
from .series import SeriesFolder

_TRIES = 3


def inventory(path: str, *, verify: bool) -> dict[str, Any]:
    """The report of `pserver checkpoints --json`. A series is in the order of its saves, the oldest first."""
    folder = folder_to_read(path)
    members = SeriesFolder(folder.place).look().folders
    folders = dict(reversed(members.items()))
    if any(name in (NAME, LOCK_FILE) or ROWS_FOLDER.fullmatch(name) for name in names_in(folder.place)):
        folders["."] = folder
    if not folders:
        raise CheckpointError(f"there is no checkpoint and no series in {str(folder.place)!r}")
    inspector = _Inspector(verify)
    return {
        "path": str(folder.place),
        "series": bool(members),
        "verified": verify,
        "checkpoints": [inspector.entry(name, each) for name, each in folders.items()],
    }


class _Inspector:
    """Describes checkpoints, and looks at the files of each only once, however many build on it."""

    def __init__(self, verify: bool) -> None:
        self._verify = verify
        self._flaws: dict[tuple[str, str], str | None] = {}

    def entry(self, name: str, folder: Folder) -> dict[str, Any]:
        entry: dict[str, Any] = {"name": name, "path": str(folder.place)}
        entry |= dict.fromkeys(("step", "kind", "base", "tables", "rows", "bytes", "state", "problem"))
        if member := SAVE.fullmatch(name):
            entry["step"] = int(member[2])
        try:
            return entry | self._facts(folder)
        except (CheckpointError, OSError) as error:
            return entry | {"state": "unreadable", "problem": str(error)}

    def _facts(self, folder: Folder) -> dict[str, Any]:
        try:
            for _ in range(_TRIES):
                manifest = folder.manifest()
                sizes = file_sizes(folder.place)
                problem = self._flaw(folder, manifest, sizes) or self._flaw_of_bases(folder, manifest)
                # Files also vanish when a save replaces the checkpoint meanwhile.
                if not problem or folder.manifest().id == manifest.id:
                    break
        except Damaged as error:
            sizes = file_sizes(folder.place)
            found = {"state": "damaged", "problem": str(error)} if NAME in sizes else {"state": "unfinished"}
            return {"bytes": sum(sizes.values()), **found}
        return {
            "step": manifest.step,
            "kind": "increment" if manifest.base else "full",
            "base": manifest.base.folder if manifest.base else None,
            "tables": [_table(table, sizes) for table in manifest.tables],
            "rows": sum(table.rows for table in manifest.tables),
            "bytes": sum(sizes.values()),
            "state": "damaged" if problem else "whole",
            "problem": problem,
        }

    def _flaw(self, folder: Folder, manifest: Manifest, sizes: Mapping[str, int] | None = None) -> str | None:
        key = str(folder.place), manifest.id
        if key not in self._flaws:
            sizes = file_sizes(folder.place) if sizes is None else sizes
            self._flaws[key] = missing_file(manifest, sizes) or (
                altered_file(folder, manifest) if self._verify else None
            )
        return self._flaws[key]

    def _flaw_of_bases(self, folder: Folder, manifest: Manifest) -> str | None:
        for _ in range(MAX_LINKS):
            if not (base := manifest.base):
                return None
            folder, newer = folder.sibling(base.folder), manifest
            try:
                manifest = folder.manifest()
            except Damaged:
                return f"it builds on {base.folder!r}, which is missing or damaged"
            try:
                check_follows(newer, manifest)
            except CheckpointError as error:
                return f"it builds on {base.folder!r}, but {error}"
            if self._flaw(folder, manifest):
                return f"it builds on {base.folder!r}, which is damaged"
        return f"its chain has more than {MAX_LINKS} checkpoints"


def _table(table: SavedTable, sizes: Mapping[str, int]) -> dict[str, Any]:
    spec, files = table.spec, (*table.row_files, *table.waiting, *table.removed, *table.removed_waiting)
    return {
        "name": spec.name,
        "height": spec.height,
        "dim": spec.dim,
        "dtype": spec.dtype.name,
        "storage_dtype": spec.storage_dtype,
        "tier": spec.tier,
        "optimizer": type(spec.optimizer).__name__,
        "steps": table.steps,
        "kind": "increment" if table.changes_only else "full",
        "rows": table.rows,
        "removed": sum(file.rows for file in table.removed),
        "bytes": sum(sizes.get(file.file, 0) for file in files),
    }
