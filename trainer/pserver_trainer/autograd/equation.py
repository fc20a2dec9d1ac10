"""Parsing and checking of einsum equations."""

from __future__ import annotations

import string
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Equation:
    """An equation with one letter an axis: unused letters stand in for the axes of `...`."""

    terms: tuple[str, ...]
    output: str
    sizes: dict[str, int]  # after stretching


@lru_cache(maxsize=1024)
def parse(equation: str, shapes: tuple[Shape, ...]) -> Equation:
    try:
        return _parse(equation.replace(" ", ""), shapes)
    except ValueError as error:
        raise ValueError(f"einsum {equation!r}: {error}") from None


def _parse(equation: str, shapes: tuple[Shape, ...]) -> Equation:
    inputs, arrow, output = equation.partition("->")
    terms = inputs.split(",")
    for term in [*terms, output]:
        _check_characters(term)
    if len(terms) != len(shapes):
        raise ValueError(f"found {len(shapes)} operands, expected {len(terms)}")

    spans = [
        _ellipsis_span(k, term, shape) for k, (term, shape) in enumerate(zip(terms, shapes, strict=True))
    ]
    unused = "".join(letter for letter in string.ascii_letters if letter not in equation)
    if max(spans) > len(unused):
        raise ValueError(f"found more than {len(string.ascii_letters)} different axes; reshape the operands")
    ellipsis = unused[: max(spans)]
    terms = [t.replace("...", ellipsis[len(ellipsis) - span :]) for t, span in zip(terms, spans, strict=True)]

    counts = Counter(inputs.replace(",", "").replace("...", ""))
    if not arrow:
        output = "..." + "".join(sorted(label for label, count in counts.items() if count == 1))
    for label, count in Counter(output.replace("...", "")).items():
        if label not in counts:
            raise ValueError(f"output label {label!r} is in no operand")
        if count > 1:
            raise ValueError(f"output label {label!r} is repeated")
    return Equation(tuple(terms), output.replace("...", ellipsis), _sizes(terms, shapes, ellipsis))


def _check_characters(term: str) -> None:
    for character in term.replace("...", "", 1):
        if character not in string.ascii_letters:
            raise ValueError(f"found {character!r} in {term!r}, expected letters and at most one '...'")


def _ellipsis_span(k: int, term: str, shape: Shape) -> int:
    labels = len(term.replace("...", ""))
    if len(shape) < labels or (len(shape) > labels and "..." not in term):
        raise ValueError(f"operand {k} has shape {shape}, but {term!r} names {labels} axes")
    return len(shape) - labels


def _sizes(terms: list[str], shapes: tuple[Shape, ...], ellipsis: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for k, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        own: dict[str, int] = {}
        for label, size in zip(term, shape, strict=True):
            name = "an axis of '...'" if label in ellipsis else f"label {label!r}"
            if own.setdefault(label, size) != size:
                raise ValueError(
                    f"{name} has sizes {own[label]} and {size} in operand {k}; a diagonal needs equal sizes"
                )
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise ValueError(
                    f"{name} has size {size} in operand {k} and {sizes[label]} before it; "
                    "sizes must match or be 1"
                )
    return sizes
