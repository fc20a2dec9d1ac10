"""A checkpoint's folder on a file system, where locks keep saves apart and a rename switches the manifest."""

import contextlib
import fcntl
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pserver_proto.errors import CheckpointError
from pserver_proto.formats import atomic_files
from pserver_proto.formats.atomic_files import Buffer
from pserver_proto.formats.root_paths import ROWS_FOLDER

from ..manifest import NAME, Manifest, check_replaceable, read_manifest

LOCK_FILE = "manifest.lock"


class LocalFolder:
    """See `Folder`."""

    def __init__(self, place: Path) -> None:
        self.place = place

    def has_checkpoint(self) -> bool:
        return os.path.exists(self.place / NAME)

    def manifest(self) -> Manifest:
        return read_manifest(self.place)

    def sibling(self, name: str) -> "LocalFolder":
        return LocalFolder(self.place.resolve().parent / name)

    def remove(self) -> None:
        with self._locked(0, shared=False):
            atomic_files.remove(self.place / NAME)
            self._remove_unused()
            for name in (NAME + atomic_files.TEMPORARY, LOCK_FILE):
                atomic_files.remove(self.place / name)
        with contextlib.suppress(OSError):  # The user has put files of their own there.
            self.place.rmdir()

    def reading(self, seconds: float) -> contextlib.AbstractContextManager[None]:
        return self._locked(seconds, shared=True)

    @contextlib.contextmanager
    def saving(self, seconds: float) -> Iterator[None]:
        self.place.mkdir(parents=True, exist_ok=True)
        with self._locked(seconds, shared=False):
            check_replaceable(self.place, os.listdir(self.place))
            try:
                yield
            finally:
                self._remove_unused()

    def begin(self, step: int) -> Manifest:
        self._remove_unused()  # A save that was killed, or cut short by a restart, must not take this one's space.
        manifest = Manifest(secrets.token_hex(8), step)
        (self.place / manifest.rows_folder).mkdir()
        return manifest

    @property
    def begun(self) -> Path:
        return self.place

    def write(self, file: str, pieces: Sequence[Buffer]) -> None:
        atomic_files.write_synced(self.place / file, pieces)

    def commit(self, manifest: Manifest) -> None:
        atomic_files.sync_folder(self.place / manifest.rows_folder)
        atomic_files.sync_folder(self.place)
        atomic_files.sync_parents(self.place)
        atomic_files.write_atomically(self.place / NAME, [manifest.to_bytes()])

    def _remove_unused(self) -> None:
        """Remove the row files that the manifest does not name, if that is certain. Otherwise the next save does."""
        with contextlib.suppress(OSError, CheckpointError):
            used = self.manifest().rows_folder if (self.place / NAME).exists() else None
            if unused := set(filter(ROWS_FOLDER.fullmatch, os.listdir(self.place))) - {used}:
                atomic_files.sync_folder(
                    self.place
                )  # A power cut must not bring back a manifest that names them.
                for name in unused:
                    atomic_files.remove(self.place / name)

    @contextlib.contextmanager
    def _locked(self, seconds: float, *, shared: bool) -> Iterator[None]:
        """Keeps a save from removing the row files that a load, or another save, is using.

        Earlier releases lock only the folder, which on NFS other hosts do not see. So a file in it is locked too.
        """
        folder, deadline = self.place, time.monotonic() + seconds

        def hold(descriptor: int) -> None:
            # Some network file systems have no locks. Checksums still catch a load that meets a save.
            with contextlib.suppress(OSError):
                if not atomic_files.try_lock(descriptor, deadline - time.monotonic(), shared=shared):
                    raise CheckpointError(
                        f"{str(folder)!r} has been in use by another save, load or open_checkpoint for {seconds:g} s"
                    )
                stack.callback(_unlock, descriptor, os.getpid())

        with contextlib.ExitStack() as stack:
            try:
                descriptor = stack.enter_context(atomic_files.opened(folder, os.O_RDONLY))
            except OSError as error:
                raise CheckpointError(
                    f"there is no checkpoint in {str(folder)!r}: {error.strerror}"
                ) from None
            hold(descriptor)
            if not shared and not (folder / LOCK_FILE).exists():
                # Another program's folder must not be left with our file in it.
                check_replaceable(folder, os.listdir(folder))
            # Only a save makes the file, so a reader writes nothing, and can read a folder that is not writable.
            with contextlib.suppress(OSError):
                flags = os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT
                hold(stack.enter_context(atomic_files.opened(folder / LOCK_FILE, flags)))
            yield


def _unlock(descriptor: int, owner: int) -> None:
    """A child that was forked meanwhile, such as a data loader's worker, shares the lock, so closing is not enough."""
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
