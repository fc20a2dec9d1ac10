"""Reads a knowledge graph: a folder of train, valid and test triples."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from pserver.models.readers.delimited import Dialect, find_dialect, problem, trimmed
from pserver.models.recipe import digest

Triples = NDArray[np.int64]  # (n, 3): head, relation, tail
Names = tuple[str, ...]

_SPLITS = ("train", "valid|dev", "test")
_COLUMNS = [
    re.compile(rf"({words})([ _-]?(id|name|entity|type))?")
    for words in (
        "head|subject|source|src|from|lhs",
        "relation|relationship|rel|predicate|edge",
        "tail|object|target|dst|destination|to|rhs",
    )
]
_EXPECTED = "a head, a relation and a tail, or a header that names them"


@dataclass(frozen=True)
class Graph:
    """A knowledge graph's names, and its train, valid and test triples.

    Ids are positions in the sorted names of all three splits.
    """

    entities: list[str]
    relations: list[str]
    train: Triples
    valid: Triples
    test: Triples

    def names(self) -> dict[str, list[str]]:
        return {"entities": self.entities, "relations": self.relations}

    def digests(self) -> dict[str, str]:
        """They depend on the triples and their order, and not on how the files were saved."""
        splits = {"train": self.train, "valid": self.valid, "test": self.test}
        return {
            **{kind: digest(names) for kind, names in self.names().items()},
            **{name: xxhash.xxh3_64_hexdigest(ids.astype("<i8").tobytes()) for name, ids in splits.items()},
        }


def read_graph(folder: Path) -> Graph:
    dialects = [find_dialect(_find(folder, split), _is_header, _is_triple, _EXPECTED) for split in _SPLITS]
    _refuse_unclear_order(dialects)
    splits = [_read(dialect) for dialect in dialects]
    _refuse_unknown_headers(dialects, splits)
    entities = sorted({name for split in splits for head, _, tail in split for name in (head, tail)})
    relations = sorted({relation for split in splits for _, relation, _ in split})
    entity = {name: i for i, name in enumerate(entities)}
    relation = {name: i for i, name in enumerate(relations)}
    numbered = [np.array([(entity[h], relation[r], entity[t]) for h, r, t in s], np.int64) for s in splits]
    return Graph(entities, relations, *numbered)


def _refuse_unclear_order(dialects: list[Dialect]) -> None:
    bare = [dialect for dialect in dialects if dialect.header is None]
    reordered = [
        each for each in dialects if each.header is not None and _positions(each.header) != [0, 1, 2]
    ]
    if bare and reordered:
        raise ValueError(
            f"{bare[0].path} has no header, and {reordered[0].path.name} has the columns {reordered[0].header}, "
            "so their order is unclear; give each file the header"
        )


def _find(folder: Path, split: str) -> Path:
    if not folder.is_dir():
        raise ValueError(f"{folder} is not a folder, expected one with train.txt, valid.txt and test.txt")
    pattern = re.compile(rf"({split})\.(txt|tsv|csv)(\.gz)?", re.IGNORECASE)
    paths = sorted(path for path in folder.iterdir() if pattern.fullmatch(path.name))
    if len(paths) > 1:
        raise ValueError(f"{folder}: found both {paths[0].name} and {paths[1].name}; keep one of them")
    if not paths:
        names = " or ".join(f"{name}.txt" for name in split.split("|"))
        raise ValueError(f"{folder}: found no {names} (.tsv, .csv and .gz will do too)")
    return paths[0]


def _positions(names: list[str]) -> list[int]:
    """Where the head, the relation and the tail stand in a header, for those that it names."""
    return [i for column in _COLUMNS for i, name in enumerate(names) if column.fullmatch(name)]


def _is_header(names: list[str]) -> bool:
    return all(sum(bool(column.fullmatch(name)) for name in names) == 1 for column in _COLUMNS)


def _is_triple(cells: list[str]) -> bool:
    return len(trimmed(cells)) == 3


def _read(dialect: Dialect) -> list[Names]:
    if dialect.header is not None and len(dialect.header) > 3:
        cause = f"found the columns {dialect.header}, expected only a head, a relation and a tail"
        raise problem(dialect.path, dialect.first.line, cause)
    order = [0, 1, 2] if dialect.header is None else _positions(dialect.header)
    triples = []
    for line, cells in dialect.rows():
        names = cells if len(cells) == 3 else trimmed(cells)
        if len(names) != 3 or not all(names):
            cause = (
                f"found {cells}, expected a head, a relation and a tail separated by {dialect.separated_by}"
            )
            raise problem(dialect.path, line, cause)
        if any("\n" in name for name in names):
            raise problem(dialect.path, line, "found a line break in a name; is a closing quote missing?")
        if _COLUMNS[0].fullmatch(names[order[0]].casefold()) and _is_header([x.casefold() for x in names]):
            raise problem(dialect.path, line, "found a header below rows of data; remove it, or those rows")
        triples.append(tuple(names[i] for i in order))
    if not triples:
        raise problem(dialect.path, dialect.first.line, "found a header and no triples")
    return triples


def _refuse_unknown_headers(dialects: list[Dialect], splits: list[list[Names]]) -> None:
    """A first row whose names occur in no later row may be a header in words that we do not know."""
    later = Counter(name for split in splits for triple in split[1:] for name in triple)
    for dialect, split in zip(dialects, splits, strict=True):
        if dialect.header is None and len(split) > 1 and not any(later[name] for name in split[0]):
            cause = (
                f"{list(split[0])} may be a header, as no later row has these names; "
                "if so call the columns head, relation and tail, and if not add that header above it"
            )
            raise problem(dialect.path, dialect.first.line, cause)
