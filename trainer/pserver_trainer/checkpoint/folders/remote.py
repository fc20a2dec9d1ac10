"""A checkpoint's folder in an object store, which has no lock and no rename.

Two saves may therefore run at once, and one's manifest may arrive after the other has removed its files. So each save
takes a number above all in the folder, keeps a copy of its manifest beside its rows, and removes only what it found
at its start. The highest copy is then always whole, and readers turn to it if the manifest is not.
"""

import contextlib
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence

from pserver_proto.errors import CheckpointError
from pserver_proto.formats.atomic_files import Buffer
from pserver_proto.formats.root_paths import ROWS_FOLDER

from ..manifest import NAME, Manifest, check_replaceable, read_manifest
from ..places import Remote

_NUMBERED = re.compile(r"parts-00([0-9a-f]{7})[0-9a-f]{7}")
"""A save's number, and then random digits. The folder of a local checkpoint that was uploaded is all random."""


class RemoteFolder:
    """See `Folder`."""

    def __init__(self, place: Remote) -> None:
        self.place = place
        self._earlier: list[str] = []
        """The folders of rows that were there when this save began."""
        self._unfinished: list[str] = []
        """This save's own, for as long as no manifest can name them."""

    def has_checkpoint(self) -> bool:
        return NAME in self.place.names()

    def manifest(self) -> Manifest:
        manifest = read_manifest(self.place, spare=lambda: self._highest_copy(above=""))
        with contextlib.suppress(OSError):  # A reader may lack the right to list.
            if not self._is_whole(manifest):
                return self._highest_copy(above=manifest.rows_folder) or manifest
        return manifest

    def _is_whole(self, manifest: Manifest) -> bool:
        found = {f"{manifest.rows_folder}/{name}" for name in (self.place / manifest.rows_folder).names()}
        return all(file.file in found for file in manifest.files())

    def sibling(self, name: str) -> "RemoteFolder":
        return RemoteFolder(self.place.with_name(name))

    def remove(self) -> None:
        folders = [self.place / name for name in filter(ROWS_FOLDER.fullmatch, self.place.names())]
        for folder in (*folders, self.place):
            (folder / NAME).remove_file()
        for folder in folders:
            folder.remove_folder()
        if not self.place.names():
            self.place.remove_folder()

    def _highest_copy(self, *, above: str) -> Manifest | None:
        for name in sorted(filter(_NUMBERED.fullmatch, self.place.names()), reverse=True):
            if name > above and NAME in (self.place / name).names():
                # A killed saver's copy may arrive after the next save has removed its files.
                manifest = read_manifest(self.place / name)
                if self._is_whole(manifest):
                    return manifest
        return None

    def reading(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def saving(self, seconds: float) -> Iterator[None]:
        check_replaceable(self.place, self.place.names())
        try:
            yield
        except Exception:  # After Ctrl-C, the next save does this.
            self._remove(self._unfinished)
            raise
        self._remove(self._earlier)

    def begin(self, step: int) -> Manifest:
        self._earlier = list(filter(ROWS_FOLDER.fullmatch, self.place.names()))
        numbers = [int(found[1], 16) for found in map(_NUMBERED.fullmatch, self._earlier) if found]
        manifest = Manifest(f"00{max(numbers, default=0) + 1:07x}{secrets.randbits(28):07x}", step)
        self._unfinished.append(manifest.rows_folder)
        (self.place / manifest.rows_folder).make_folder()
        return manifest

    @property
    def begun(self) -> Remote:
        return self.place

    def write(self, file: str, pieces: Sequence[Buffer]) -> None:
        (self.place / file).write_bytes(b"".join(pieces))

    def commit(self, manifest: Manifest) -> None:
        if not self._is_whole(manifest):
            raise CheckpointError(
                f"cannot save to {str(self.place)!r}: some of its files have been removed meanwhile, "
                "as a later save to the same place does; save from one rank only"
            )
        self._unfinished.remove(manifest.rows_folder)  # A write that seems to fail may have got through.
        for file in (f"{manifest.rows_folder}/{NAME}", NAME):
            self.write(file, [manifest.to_bytes()])

    def _remove(self, folders: Iterable[str]) -> None:
        for name in folders:
            with contextlib.suppress(OSError):  # The next save does it.
                (self.place / name).remove_folder()
