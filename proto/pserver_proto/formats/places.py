"""What a user's path names: a place on this machine, or one in a store that fsspec reaches."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pserver_kernels.errors import BadType

from ..errors import CheckpointError

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://?(.*)", re.DOTALL)
"""One slash is enough, since that is what `pathlib` leaves of the two."""
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}


@dataclass(frozen=True)
class Remote:
    """A file or a folder in a store. Whatever its driver raises comes out as an OSError."""

    url: str
    store: Any
    path: str

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, name: str) -> "Remote":
        return Remote(f"{self.url}/{name}", self.store, f"{self.path}/{name}")

    def with_name(self, name: str) -> "Remote":
        return Remote(self.url.rpartition("/")[0], self.store, self.path.rpartition("/")[0]) / name

    def read_bytes(self) -> bytes:
        with _os_errors():
            return self.store.cat_file(self.path)  # type: ignore[no-any-return]

    def read_start(self, size: int) -> bytes:
        with _os_errors():
            return self.store.cat_file(self.path, start=0, end=size)  # type: ignore[no-any-return]

    def write_bytes(self, data: bytes) -> None:
        with _os_errors():
            self.store.pipe_file(self.path, data)

    def upload(self, file: Path) -> None:
        with _os_errors():
            self.store.put_file(str(file), self.path)

    def download(self, file: Path) -> None:
        with _os_errors():
            self.store.get_file(self.path, str(file))

    def names(self) -> set[str]:
        """What is directly in this folder now, which is nothing if there is no such folder."""
        with contextlib.suppress(FileNotFoundError), _os_errors():
            self.store.invalidate_cache()
            return {path.rstrip("/").rpartition("/")[2] for path in self.store.ls(self.path, detail=False)}
        return set()

    def sizes(self) -> dict[str, int]:
        """The bytes of each file that is directly in this folder now."""
        with contextlib.suppress(FileNotFoundError), _os_errors():
            self.store.invalidate_cache()
            files = [each for each in self.store.ls(self.path, detail=True) if each["type"] != "directory"]
            return {each["name"].rpartition("/")[2]: each["size"] for each in files}
        return {}

    def make_folder(self) -> None:
        # The asynchronous drivers are those of object stores, which need no folders, and would make a bucket.
        if not self.store.async_impl:
            with _os_errors():
                self.store.makedirs(self.path, exist_ok=True)

    def remove_file(self) -> None:
        with contextlib.suppress(FileNotFoundError), _os_errors():
            self.store.rm_file(self.path)

    def remove_folder(self) -> None:
        # File by file, since the driver's `rm` would take brackets and stars in the path for a pattern.
        for name in self.names():
            (self / name).remove_file()
        # Most object stores have no folder left by now. Those that do delete it as an object.
        with contextlib.suppress(OSError), _os_errors():
            (self.store.rm_file if self.store.async_impl else self.store.rmdir)(self.path)


@contextlib.contextmanager
def _os_errors() -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, _with_kind(error)) from error
    except Exception as error:
        raise OSError(errno.EIO, _with_kind(error)) from error


def _with_kind(error: Exception) -> str:
    return f"{type(error).__name__}: {getattr(error, 'strerror', None) or error}"


def place_of(path: object) -> Path | Remote:
    if not isinstance(path, str | os.PathLike):
        raise BadType(f"the path is {path!r}, expected a string or a Path")
    if not (text := os.fsdecode(path)):
        raise CheckpointError("the path is empty; for the working folder, give '.'")
    if not (url := _URL.fullmatch(text)):
        return Path(os.path.expanduser(text))
    scheme, rest = url[1].lower(), url[2]
    if scheme == "file":
        return Path(re.sub(r"^//(localhost(?=/))?", "", text.partition(":")[2]))
    return _remote(scheme, f"{scheme}://{rest.rstrip('/')}")


def _remote(scheme: str, url: str) -> Remote:
    try:
        import fsspec

        return Remote(url, *fsspec.url_to_fs(url))
    except ImportError as error:
        advice = (
            f"pserver with its extra {_EXTRAS[scheme]!r}" if scheme in _EXTRAS else "fsspec and that driver"
        )
        raise CheckpointError(f"{url!r} needs a driver that is missing ({error}); install {advice}") from None
    except Exception as error:
        raise CheckpointError(f"cannot open {url!r}: {_with_kind(error)}") from error
