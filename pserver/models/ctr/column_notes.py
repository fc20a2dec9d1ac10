"""Notes on columns whose values do not suit their roles. Each note gives the remedy."""

from __future__ import annotations

import contextlib
import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from pserver.models.ctr.columns import INDEX_NAME, NUMERIC_NAME, ColumnFlags
from pserver.models.ctr.features import ClickData, buckets
from pserver.models.findings import listed
from pserver.models.readers.cells import column_name, parse_label, parse_number
from pserver.models.readers.click_files import Block

_FEWEST_ROWS = 4  # In fewer, chance alone gives every row a value of its own, or the label's.
_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+[1-9]\d")


def column_notes(data: ClickData, first: Block, rows: int, flags: ColumnFlags) -> Iterator[str]:
    """Judge by the `first` block of the file's `rows`."""
    file, roles, labels = data.file, data.roles, data.labels(first)
    positions = {name: i for i, name in enumerate(file.names, 1)}
    found: defaultdict[str, list[str]] = defaultdict(list)
    for name in roles.features:
        found[_symptom(data, first, name, labels, flags)].append(name)

    def flag(option: str, names: Iterable[str]) -> str:
        plain = (
            name if name.isprintable() and "," not in name else str(positions.get(name, name))
            for name in names
        )
        return f"{option} {shlex.quote(','.join(plain))}"

    ignored = [*map(column_name, flags.ignore)]
    numeric = sorted({*roles.numeric, *found["decimals"]} - {*found["whole"]})
    unwanted = flag("--ignore", [*ignored, *found["empty"], *found["distinct"], *found["outcome"]])
    scope = "" if len(labels) == rows else f"in the first {len(labels):,} rows, "
    for symptom, finding, remedy in [
        (
            "decimals",
            "hold decimals but are read as text",
            f"to read numbers, give {flag('--numeric', numeric)}",
        ),
        (
            "whole",
            "hold whole numbers that share buckets",
            f"if they are ids, give {flag('--numeric', numeric)}",
        ),
        (
            "bags",
            "hold values with a |",
            f"if they are lists, give {flag('--split', roles.split + found['bags'])}",
        ),
        (
            "rounded",
            "hold values like 1.23457E+18",
            "if a spreadsheet has rounded ids, export them again as text",
        ),
        ("empty", "are empty", f"if a separator ends each line, give {unwanted}"),
        ("distinct", "have a new value in every row", f"if they name the rows, give {unwanted}"),
        ("outcome", "give the label away", f"if they are known only afterwards, give {unwanted}"),
    ]:
        if found[symptom]:
            yield f"{scope}the columns {listed(found[symptom])} {finding}; {remedy}"
    for name, position in positions.items():
        if INDEX_NAME.fullmatch(name) and {name, str(position)}.isdisjoint([*ignored, *roles.features]):
            yield f"ignoring column {position}, which has no name and seems to be pandas' index"
    if file.dialect and file.has_header and parse_label(roles.label or "") is not None:
        yield (
            f"line {file.dialect.line} is taken for a header that calls the label {roles.label!r}; "
            "if it is data, name the columns with --columns, and the label by its name"
        )
    if file.dialect and not file.dialect.names and flags.label is None:
        yield from _label_notes(data, first)


def _symptom(data: ClickData, block: Block, name: str, labels: np.ndarray, flags: ColumnFlags) -> str:
    if data.kind(name) == "number":
        if flags.numeric is not None or NUMERIC_NAME.fullmatch(name):
            return ""
        numbers = data.numbers(block, name)[0]
        numbers = np.unique(numbers[~np.isnan(numbers)])
        return "whole" if not (numbers % 1).any() and len(set(buckets(numbers))) < len(numbers) else ""
    if data.kind(name) == "bag":
        return ""
    texts, index = block.distinct(name)
    if any(map(_ROUNDED_ID.fullmatch, texts)):
        return "rounded"
    if _are_decimals(texts):
        return "decimals"
    if any("|" in text for text in texts):
        return "bags"
    if len(index) < _FEWEST_ROWS:
        return ""
    if texts == [""]:
        return "empty"
    if len(texts) == len(index):
        return "distinct"
    return "outcome" if len(texts) == 2 and ((index == index[0]) == (labels == labels[0])).all() else ""


def _are_decimals(texts: list[str]) -> bool:
    """Most of the texts are enough, because a column of numbers may have a few cells such as ? or #DIV/0!."""
    numbers = []
    for text in texts:
        with contextlib.suppress(ValueError):
            # With a point for a comma, 1,234 is a number whichever of its meanings it has.
            numbers.append(parse_number(text.replace(",", ".")))
    return 2 * len(numbers) > len(texts) and any(number % 1 > 0 for number in numbers)


def _label_notes(data: ClickData, block: Block) -> Iterator[str]:
    """With no header, only habit says that the label comes first, and the other habit is to put it last."""
    names = data.file.names
    values = {parse_label(text) for text in block.distinct(names[-1])[0]}
    if names[-1] in data.roles.features and values in ({0, 1}, {-1, 1}):
        yield f"the first column is taken for the label, but the last would do too; if it is, give --label {len(names)}"
