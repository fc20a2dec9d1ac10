"""The folder of a series: which checkpoints it holds, what the next one builds on, and which may be removed.

Each save gets a folder of its own, numbered above all that are there. So nothing is ever overwritten, and the order of
the saves is known even when a load has taken the step back.
"""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from pserver_proto.errors import CheckpointError
from pserver_proto.formats import atomic_files
from pserver_proto.formats.atomic_files import Buffer

from ..manifest import SAVE, Base, Damaged, Manifest
from ..places import Remote, anchored, names_in
from .chain import MAX_LINKS, Link, check_follows
from .flaws import altered_file, file_sizes, missing_file
from .folder import Folder, folder_in


class SeriesFolder:
    """The place of a series."""

    def __init__(self, place: Path | Remote) -> None:
        self.place = place

    def look(self) -> "Series":
        try:
            return Series(self.place)
        except OSError as error:
            raise CheckpointError(f"cannot list {str(self.place)!r}: {error.strerror}") from error


class Series:
    """What a series held when it was looked at. Manifests are read when they are first needed."""

    def __init__(self, place: Path | Remote) -> None:
        self.place = place
        found = {match[0]: int(match[1]) for match in map(SAVE.fullmatch, names_in(place)) if match}
        self.next_number = max(found.values(), default=0) + 1
        self.folders = {name: folder_in(place / name) for name in sorted(found, key=lambda n: (-found[n], n))}
        """By name, the newest first. Some may be unfinished."""
        self._manifests: dict[str, Manifest | None] = {}

    def _manifest(self, name: str) -> Manifest | None:
        if name in self.folders and name not in self._manifests:
            try:
                self._manifests[name] = self.folders[name].manifest()
            except Damaged:
                self._manifests[name] = None
        return self._manifests.get(name)

    def chain(self, name: str) -> dict[str, Link]:
        """This checkpoint and those that it builds on, by name. It is empty if some manifest is missing or damaged."""
        chain: dict[str, Link] = {}
        newer = None
        while name not in chain and (manifest := self._manifest(name)):
            chain[name] = Link(self.folders[name], manifest)
            try:
                if newer:
                    check_follows(newer, manifest)
            except CheckpointError:
                break
            if not manifest.base:
                return chain
            name, newer = manifest.base.folder, manifest
        return {}

    def is_finished(self, name: str) -> bool:
        """Whether it has a manifest, sound or not."""
        try:
            return self.folders[name].has_checkpoint() or bool(self._manifest(name))
        except OSError as error:
            raise CheckpointError(f"cannot list {str(self.place / name)!r}: {error.strerror}") from error

    def kept(self) -> dict[int, str]:
        """The name of each step that is kept, the newest first. The newest says how many there are."""
        kept: dict[int, str] = {}
        keep = 0
        for name in self.folders:
            if chain := self.chain(name):
                manifest = chain[name].manifest
                keep = keep or manifest.keep or len(self.folders)
                kept.setdefault(manifest.step, name)
                if len(kept) == keep:
                    break
        return kept

    def check_empty(self) -> None:
        """Call it if none is kept. A job that took a damaged series for a new one would start over, and prune it."""
        if finished := next(filter(self.is_finished, self.folders), None):
            raise CheckpointError(
                f"{str(self.place / finished)!r} is damaged or lacks a checkpoint that it builds on, and so does "
                "every other in the series; `pserver checkpoints` shows what is wrong"
            )
        if folder_in(self.place).has_checkpoint():
            raise CheckpointError(
                f"{str(self.place)!r} is a single checkpoint, not a series; use client.load"
            )

    def of_step(self, step: int) -> Folder:
        """A damaged one is given too, so that whatever reads it can name the damage."""
        for name, folder in self.folders.items():
            if name.endswith(f"-step-{step}") and self.is_finished(name):
                return folder
        raise CheckpointError(
            f"{str(self.place)!r} has no checkpoint of step {step}; it has {sorted(self.kept()) or 'none'}"
        )

    def is_damaged(self, name: str) -> bool:
        """Whether a file of its chain is missing or has other bytes. One that is out of reach may be sound."""
        chain = self.chain(name)
        try:
            return not chain or any(altered_file(*link) for link in chain.values())
        except OSError:
            return False

    def base(self) -> dict[str, Link]:
        """The chain that the next save should extend. It is empty if that save should be a full one."""
        chain = self.chain(next(iter(self.kept().values()), ""))
        sizes = [link.manifest.size for link in chain.values()]
        if not 0 < len(chain) < MAX_LINKS or sum(sizes[:-1]) >= max(sizes[-1], 1):
            return {}
        flawed = any(missing_file(manifest, file_sizes(folder.place)) for folder, manifest in chain.values())
        return {} if flawed else chain

    def remove_unfinished(self) -> None:
        for name, folder in self.folders.items():
            # One that cannot be removed is being written, or is left to a later save.
            with contextlib.suppress(OSError, CheckpointError):
                if not self.is_finished(name):
                    folder.remove()

    def prune(self, below: int) -> None:
        """Remove the saves before number `below` that no kept one needs, each before those that it builds on.

        A damaged one may yet be mended, so it stays for as long as a whole one of its age would.
        """
        kept = list(self.kept().values())
        needed = {link for name in kept for link in self.chain(name)}
        keep = self.chain(kept[0])[kept[0]].manifest.keep if kept else 0
        oldest = _number(kept[-1]) if kept and len(kept) == keep else 0
        for name, folder in self.folders.items():
            if name in needed or _number(name) >= below:
                continue
            try:
                if _number(name) < oldest or self.chain(name) or not self.is_finished(name):
                    folder.remove()
            except (OSError, CheckpointError):  # It is in use. A later save removes it.
                needed.update(self.chain(name))


def _number(name: str) -> int:
    return int(name.partition("-")[0])


class NextInSeries:
    """The `Destination` of one save to a series."""

    def __init__(self, series: SeriesFolder, keep: int) -> None:
        self.place = anchored(series.place)
        self._series, self._keep = SeriesFolder(self.place), keep
        self._this_try = contextlib.ExitStack()
        self._base: Base | None = None
        self._number, self._seconds = 0, 0.0
        self._has_tables = False
        self._folder: Folder

    @contextlib.contextmanager
    def saving(self, seconds: float) -> Iterator[dict[str, str]]:
        series, cursors = self._series.look(), {}
        self._number, self._seconds = series.next_number - 1, seconds
        self._has_tables = any(series.chain(name)[name].manifest.tables for name in series.kept().values())
        with contextlib.ExitStack() as stack:
            if chain := series.base():
                for link in chain.values():
                    stack.enter_context(link.folder.reading(seconds))
                name, (_, last) = next(iter(chain.items()))
                self._base = Base(name, last.id)
                cursors = {table.spec.name: table.cursor for table in last.tables if table.cursor}
            # Leftovers of saves that failed must not take this one's space.
            series.remove_unfinished()
            with self._this_try:
                yield cursors
        with contextlib.suppress(OSError, CheckpointError):  # The next save does it.
            self._series.look().prune(self._number)

    def begin(self, step: int) -> Manifest:
        self._this_try.close()  # On a file system, this removes the rows of an earlier try.
        self._number += 1
        self._folder = folder_in(self.place / f"{self._number:06d}-step-{step}")
        self._this_try.enter_context(self._folder.saving(self._seconds))
        if self._folder.has_checkpoint():  # Later increments may build on it already.
            raise CheckpointError(
                f"cannot save to {str(self.place)!r}: another save has added to the series since this one began; "
                "save from one rank only"
            )
        manifest = self._folder.begin(step)
        manifest.keep = self._keep
        return manifest

    @property
    def begun(self) -> Path | Remote:
        return self._folder.place

    def write(self, file: str, pieces: Sequence[Buffer]) -> None:
        self._folder.write(file, pieces)

    def commit(self, manifest: Manifest) -> None:
        if self._has_tables and not manifest.tables:
            raise CheckpointError(
                f"cannot save to {str(self.place)!r}: the shards have no tables, and empty checkpoints would "
                "push the real ones out of the series; load it first"
            )
        if any(table.changes_only for table in manifest.tables):
            manifest.base = self._base
            if self._base and isinstance(self.place, Path):
                # The base's saver may have died between renaming its manifest and syncing that.
                atomic_files.sync_folder(self.place / self._base.folder)
        self._folder.commit(manifest)
