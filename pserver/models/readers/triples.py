"""Reads one file of a knowledge graph's triples."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pserver.models.findings import listed
from pserver.models.readers.cells import column_name, find_column, trimmed
from pserver.models.readers.delimited import Dialect, Reading, find_dialect
from pserver.models.readers.text import problem

_COLUMNS = [
    re.compile(rf"({words})([ _-]?(id|name|entity|type))?")
    for words in (
        "head|subject|source|src|from|lhs",
        "relation|relationship|rel|predicate|edge",
        "tail|object|target|dst|destination|to|rhs",
    )
]


class TripleFile(NamedTuple):
    """The triples of one file, and how it is written."""

    dialect: Dialect
    order: list[int]  # the positions of the head, the relation and the tail among the columns
    triples: list[tuple[str, str, str]]


def read_triples(path: Path, reading: Reading, ignore: Sequence[str]) -> TripleFile:
    if reading.columns is not None and not _is_header([column_name(name) for name in reading.columns]):
        raise ValueError(f"--columns names {listed(reading.columns)}, not all of head, relation and tail")
    width = 3 + len(ignore)
    dialect = find_dialect(path, reading, _is_header, lambda cells: len(trimmed(cells)) == width, _expected)
    names = dialect.names or [""] * width
    ignored = {find_column(path, "--ignore", word, names) for word in ignore}
    kept = [i for i in range(len(names)) if i not in ignored]
    order = _positions(names) if dialect.names else kept
    if len(order) != 3 or ignored & set(order):
        raise ValueError(f"{path}: --ignore names {listed(ignore)}, expected only columns beside the triple")
    # A first column with no name is the index that pandas writes.
    if not reading.columns and (extra := [str(i + 1) for i in kept if i not in order and (i or names[0])]):
        cause = f"found the columns {listed(names)}, expected only a head, a relation and a tail"
        raise problem(path, dialect.line, f"{cause}; leave out the rest with --ignore {','.join(extra[:99])}")

    pick, triples = operator.itemgetter(*order), []
    for line, cells in dialect.rows():
        if len(cells) < len(names) or any(cells[len(names) :]) or not all(triple := pick(cells)):
            fields = f"{len(names)} fields between {dialect.separated_by}"
            cause = f"found {listed(cells)}, expected a whole triple in {fields}"
            raise problem(path, line, f"{cause}; mend the row, or check --separator, --quoting and --columns")
        if "\n" in "".join(cells):
            raise problem(path, line, "found a line break in a name; close its quote, or give --quoting none")
        is_suspect = line == dialect.line or _COLUMNS[0].fullmatch(triple[0].casefold())
        if is_suspect and _is_header([cell.casefold() for cell in cells]):
            advice = f"remove it, or give --skip-lines {line} if no data is above it"
            raise problem(path, line, f"found a header among the data; {advice}")
        triples.append(triple)
    if not triples:
        raise problem(path, dialect.line, "found a header and no triples")
    return TripleFile(dialect, order, triples)


def _expected(line: str) -> str:
    if line.startswith("<") and line.endswith("."):
        return "a triple; for N-Triples give --separator space --columns head,relation,tail,end"
    if len(line.split(" ")) == 3 and not re.search("[\t,;]", line):
        return "a triple; for spaces give --separator space"
    return "a triple or a header; name the columns, as in --columns head,relation,tail,weight"


def _positions(names: list[str]) -> list[int]:
    """Where the head, the relation and the tail stand in a header, for those that it names."""
    return [i for column in _COLUMNS for i, name in enumerate(names) if column.fullmatch(name)]


def _is_header(names: list[str]) -> bool:
    return all(sum(bool(column.fullmatch(name)) for name in names) == 1 for column in _COLUMNS)
