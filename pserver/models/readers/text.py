"""Turns a file, plain or compressed, into lines of text."""

from __future__ import annotations

import io
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

import webencodings
from xopen import xopen

MOST_CHARACTERS = 4_000_000  # in a row
_BLOCK_BYTES = 1 << 20
# Bytes that are not of the encoding arrive as surrogates. NULs come from binary files, and UTF-16 with no mark.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def problem(path: Path, line: int, cause: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {cause}")


def damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path}: the file is damaged or cut short ({' '.join(str(error).split())})")


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yield each line, ending with a line feed whatever it ends with in the file."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, expected one that can be read more than once")
    line, rest = 1, ""
    for piece in _decoded(path, encoding):
        text = rest + piece
        if ("\0" in text or not text.isascii()) and (bad := _NOT_TEXT.search(text)):
            advice = "unpack it if it is an archive, export it as CSV if it is a workbook, or give --encoding utf-16"
            advice = advice if "\0" in text else "name its encoding, as in --encoding windows-1252"
            cause = f"found bytes that are not {encoding.upper()} text; {advice}"
            raise problem(path, line + text.count("\n", 0, bad.start()), cause)
        if len(text) > MOST_CHARACTERS and text.find("\n", 0, MOST_CHARACTERS + 1) < 0:
            raise problem(path, line, f"the line is longer than the limit of {MOST_CHARACTERS:,} characters")
        end = text.rfind("\n") + 1
        # Files that were joined with `cat` each bring their byte-order mark.
        yield from io.StringIO(text[:end].removeprefix("\ufeff").replace("\n\ufeff", "\n"))
        line, rest = line + text.count("\n"), text[end:]


def _decoded(path: Path, encoding: str) -> Iterator[str]:
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    # A file that is opened by its descriptor has no name, so xopen goes by its content alone.
    with open(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as file:
        try:
            blocks = iter(lambda: file.read(_BLOCK_BYTES), b"")
            pieces, _ = webencodings.iter_decode(blocks, encoding, "surrogateescape")
            yield from map(newlines.decode, itertools.chain(pieces, ["\n"]))
        except Exception as error:  # Each decompressor has errors of its own, with no common base.
            raise damaged(path, error) from None
