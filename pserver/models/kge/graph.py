"""A knowledge graph, put together from three files of triples or split from one."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from pserver.models.readers.delimited import Reading
from pserver.models.readers.triples import TripleFile, read_triples
from pserver.models.recipe import digest

Triples = NDArray[np.int64]  # (n, 3): head, relation, tail

_SPLITS = ("train", "valid|dev", "test")
_HELD_OUT = 10  # One in this many triples of a lone file is for valid, and one for test.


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
        """The names in the order of their ids, and those that are in no training triple, if there are any."""
        unseen = {
            f"unseen_{kind}": [names[i] for i in np.setdiff1d(np.arange(len(names)), self.train[:, columns])]
            for kind, names, columns in [
                ("entities", self.entities, [0, 2]),
                ("relations", self.relations, [1]),
            ]
        }
        return {"entities": self.entities, "relations": self.relations} | {
            k: v for k, v in unseen.items() if v
        }

    def digests(self) -> dict[str, str]:
        """They depend on the triples and their order, and not on how the files were saved."""
        splits = {"train": self.train, "valid": self.valid, "test": self.test}
        return {
            "entities": digest(self.entities),
            "relations": digest(self.relations),
            **{name: xxhash.xxh3_64_hexdigest(ids.astype("<i8").tobytes()) for name, ids in splits.items()},
        }


def read_files(
    data: Path, reading: Reading, names: Sequence[str] | None = None, ignore: Sequence[str] = ()
) -> list[TripleFile]:
    """Read the train, valid and test files of a folder, which may be given their `names`, or a lone file."""
    if names is not None and len(names) != len(_SPLITS):
        raise ValueError(f"--files names {len(names)} file(s), expected three: train, valid and test")
    paths = _find_files(data) if names is None else [data / name for name in names]
    return [read_triples(path, reading, ignore) for path in paths]


def graph_of(files: Sequence[TripleFile], seed: int) -> Graph:
    splits = [file.triples for file in files]
    if len(splits) == 1:
        splits = _split(files[0], seed)
    entities = sorted({name for split in splits for head, _, tail in split for name in (head, tail)})
    relations = sorted({relation for split in splits for _, relation, _ in split})
    entity = {name: i for i, name in enumerate(entities)}
    relation = {name: i for i, name in enumerate(relations)}
    numbered = [np.array([(entity[h], relation[r], entity[t]) for h, r, t in s], np.int64) for s in splits]
    return Graph(entities, relations, *numbered)


def _split(file: TripleFile, seed: int) -> list[list[tuple[str, str, str]]]:
    triples = list(dict.fromkeys(file.triples))  # A repeated triple would be both learnt and tested.
    if len(triples) < len(_SPLITS):
        raise ValueError(f"{file.dialect.path}: found {len(triples)} triple(s), too few to split in three")
    held_out = max(1, len(triples) // _HELD_OUT)
    order = np.random.default_rng([seed, 2]).permutation(len(triples))
    return [[triples[i] for i in np.sort(part)] for part in np.split(order, [-2 * held_out, -held_out])]


def _find_files(data: Path) -> list[Path]:
    if not data.exists():
        raise ValueError(
            f"{data} does not exist, expected a file, or a folder with train.txt, valid.txt and test.txt"
        )
    if not data.is_dir():
        return [data]
    names = sorted(path.name for path in data.iterdir() if not path.name.startswith("."))
    if len(names) == 1 and (data / names[0]).is_file() and not re.search("|".join(_SPLITS), names[0], re.I):
        return [data / names[0]]
    paths = []
    for split in _SPLITS:
        found = [name for name in names if re.fullmatch(rf"({split})\.(txt|tsv|csv)(\.gz)?", name, re.I)]
        if len(found) > 1:
            raise ValueError(f"{data}: found both {found[0]} and {found[1]}; choose the three with --files")
        if not found:
            wanted = " or ".join(f"{name}.txt" for name in split.split("|"))
            raise ValueError(f"{data}: found no {wanted} (.tsv, .csv and .gz will do too); {_advice(names)}")
        paths.append(data / found[0])
    return paths


def _advice(names: list[str]) -> str:
    """The flags that would read a folder with these files."""
    if "train2id.txt" in names:
        return (
            "for OpenKE's files give --files train2id.txt,valid2id.txt,test2id.txt "
            "--skip-lines 1 --separator space --columns head,tail,relation"
        )
    found = [
        [name for name in names if re.search(split, name, re.I) and name.isprintable()] for split in _SPLITS
    ]
    if all(found):
        return f"name the three, as in --files {shlex.quote(','.join(min(each, key=len) for each in found))}"
    return "name the three with --files TRAIN,VALID,TEST, or give --data one file to have it split"
