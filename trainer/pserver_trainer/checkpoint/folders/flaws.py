"""Looks for damage in one checkpoint's files, without parsing them."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from pserver_proto.formats.root_paths import ROWS_FOLDER
from pserver_proto.formats.row_files import checksum_of

from ..manifest import NAME, Manifest
from ..places import Remote, names_in
from .folder import Folder


def missing_file(manifest: Manifest, sizes: Mapping[str, int]) -> str | None:
    """Names a file that is not there, or that is plainly cut short."""
    for file in manifest.files():
        if file.file not in sizes:
            return f"{file.file} is missing"
    for table in manifest.tables:
        form = table.spec.row_format
        for file in table.row_files:
            if sizes[file.file] < file.rows * (8 + form.width * form.stored_dtype.itemsize):
                return f"{file.file} is too short for its rows"
    return None


def altered_file(folder: Folder, manifest: Manifest) -> str | None:
    """Names a file that is not as it was saved. This reads them all."""
    for file in manifest.files():
        try:
            if checksum_of([(folder.place / file.file).read_bytes()]) != file.checksum:
                return f"the checksum of {file.file} does not match"
        except FileNotFoundError:
            return f"{file.file} is missing"
    return None


def file_sizes(place: Path | Remote) -> dict[str, int]:
    """The bytes of a checkpoint's manifest and of the files in its folders of rows, by their paths from `place`."""
    sizes = {name: size for name, size in _sizes_in(place).items() if name == NAME}
    for folder in filter(ROWS_FOLDER.fullmatch, names_in(place)):
        sizes |= {f"{folder}/{name}": size for name, size in _sizes_in(place / folder).items()}
    return sizes


def _sizes_in(place: Path | Remote) -> dict[str, int]:
    if isinstance(place, Remote):
        return place.sizes()
    sizes = {}
    for name in names_in(place):
        with contextlib.suppress(FileNotFoundError):
            sizes[name] = (place / name).stat().st_size
    return sizes
