"""Checks that a graph makes sense as it was read, and shows how that was."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from pserver.models.findings import Findings, listed, shown_columns
from pserver.models.first_rows import first_row_notes
from pserver.models.kge.graph import Graph
from pserver.models.readers.cells import trimmed
from pserver.models.readers.text import problem
from pserver.models.readers.triples import TripleFile

_ROLES = ("head", "relation", "tail")
_PLAIN_OVERLAP = 0.25  # Two columns hold the same kind of thing if they share this much of their names.


def check_graph(files: Sequence[TripleFile], graph: Graph) -> Findings:
    """Refuse what is plainly wrong, and note what may be."""
    _refuse_unclear_order(files)
    notes = [
        *_unknown_header_notes(files),
        *_order_notes(files),
        *first_row_notes([file.dialect for file in files]),
        *_held_out_notes(graph),
    ]
    return Findings([_summary(files, graph), *_first_example(files[0])], notes)


def _summary(files: Sequence[TripleFile], graph: Graph) -> str:
    return (
        f"{len(graph.entities):,} entities, {len(graph.relations):,} relations; "
        f"{len(graph.train):,} train, {len(graph.valid):,} valid and {len(graph.test):,} test triples"
    ) + (", split by --seed" if len(files) == 1 else "")


def _first_example(file: TripleFile) -> list[str]:
    dialect, roles = file.dialect, dict(zip(file.order, _ROLES, strict=True))
    line, cells = next(dialect.rows())
    names = dialect.names or [""] * len(trimmed(cells))
    columns = [
        (name, roles.get(i, "ignored"), repr(cell))
        for i, (name, cell) in enumerate(zip(names, cells, strict=False))
    ]
    return shown_columns(f"{dialect.path}, line {line}, between {dialect.separated_by}", columns)


def _refuse_unclear_order(files: Sequence[TripleFile]) -> None:
    bare = [file.dialect for file in files if not file.dialect.names]
    reordered = [file.dialect for file in files if file.order != sorted(file.order)]
    if bare and reordered:
        raise ValueError(
            f"{bare[0].path} has no header, and {reordered[0].path.name} has the columns "
            f"{listed(reordered[0].names)}, so their order is unclear; give it with --columns"
        )


def _unknown_header_notes(files: Sequence[TripleFile]) -> Iterator[str]:
    """A first row whose names occur in no later row may be a header in words that we do not know."""
    later = {name for file in files for triple in file.triples[1:] for name in triple}
    for dialect, _, triples in files:
        if not dialect.has_header and len(triples) > 1 and later.isdisjoint(triples[0]):
            cause = (
                f"{listed(triples[0])} may be a header, as no later row has these names; "
                f"if so give --skip-lines {dialect.line}"
            )
            if not dialect.names and dialect.reading.skip_lines is None:
                raise problem(
                    dialect.path, dialect.line, f"{cause}, and if not give --columns head,relation,tail"
                )
            yield str(problem(dialect.path, dialect.line, cause))


def _order_notes(files: Sequence[TripleFile]) -> Iterator[str]:
    """Heads and tails are alike, and relations are few. Each file of its own is checked, as one may differ."""
    for file in files:
        heads, relations, tails = ({triple[i] for triple in file.triples} for i in range(3))
        for role, others, rest in [("tail", heads, tails), ("head", tails, heads)]:
            likeness = _overlap(relations, others)
            if len(rest) < len(relations) and likeness >= max(_PLAIN_OVERLAP, 2 * _overlap(heads, tails)):
                cause = (
                    f"{file.dialect.path}: most of its {len(relations):,} relations are entities too, and it has "
                    f"only {len(rest):,} {role}s, so the columns seem to be in another order; "
                    f"give {_order_flag(file, role)}"
                )
                if not file.dialect.names:
                    raise ValueError(f"{cause}, or {_order_flag(file, 'relation')} if they are not")
                yield cause
                return
    heads, relations, tails = ({triple[i] for file in files for triple in file.triples} for i in range(3))
    fewest, role = min((len(tails), "tail"), (len(heads), "head"))
    if len(relations) > fewest:
        yield (
            f"there are {len(relations):,} relations for only {fewest:,} {role}s; "
            f"if the columns are in another order, give {_order_flag(files[0], role)}"
        )
    if heads.isdisjoint(tails):
        yield "no head is ever a tail; unless the graph links two kinds of thing, give its order with --columns"


def _overlap(some: set[str], others: set[str]) -> float:
    shared = len(some & others)
    return shared / (len(some) + len(others) - shared)


def _order_flag(file: TripleFile, swapped: str) -> str:
    """The flags that read the column of the role `swapped` as the relation, and the reverse."""
    roles = dict(zip(file.order, _ROLES, strict=True))
    other = {"relation": swapped, swapped: "relation"}
    width = len(file.dialect.names or trimmed(file.dialect.cells))
    names = [other.get(roles[i], roles[i]) if i in roles else "other" for i in range(width)]
    return f"--skip-lines {file.dialect.line} " * file.dialect.has_header + f"--columns {','.join(names)}"


def _held_out_notes(graph: Graph) -> Iterator[str]:
    for split, triples in [("valid", graph.valid), ("test", graph.test)]:
        for kind, names, columns in [
            ("an entity", graph.entities, [0, 2]),
            ("a relation", graph.relations, [1]),
        ]:
            ids = triples[:, columns]
            unseen = ~np.isin(ids, graph.train[:, columns])
            if count := np.count_nonzero(unseen.any(axis=1)):
                yield (
                    f"{count:,} of {len(triples):,} {split} triples have {kind} that is not in training, "
                    f"such as {names[ids[unseen][0]][:80]!r}; the model cannot learn those"
                )
