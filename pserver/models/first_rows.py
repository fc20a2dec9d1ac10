"""Notes on the starts of files that are read together: a header taken for data, or data taken for a title."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pserver.models.findings import listed
from pserver.models.readers.cells import trimmed
from pserver.models.readers.delimited import Dialect, lines_from


def first_row_notes(dialects: Sequence[Dialect]) -> Iterator[str]:
    first, *others = {dialect.path.resolve(): dialect for dialect in dialects}.values()
    if not others:
        return
    if not first.has_header and all(other.cells == first.cells for other in others):
        advice = f"if that is a header, give --skip-lines {first.line}"
        yield f"every file starts with the row {listed(first.cells)}; {advice}"
    count = first.reading.skip_lines
    if not count or any(dialect.has_header for dialect in dialects):
        return
    skipped = [
        next(lines_from(each.path, each.reading, count)).strip().split(each.separator) for each in dialects
    ]
    fit = [len(trimmed(cells)) >= len(trimmed(first.cells)) for cells in skipped]
    if any(fit) and any(cells != skipped[0] for cells in skipped):
        found = (
            f"{listed(cells)} in {each.path.name}" for cells, each in zip(skipped, dialects, strict=True)
        )
        yield f"--skip-lines applies to every file, and line {count} may be data: it is {', '.join(found)}"
