"""The flags that `pserver launch` and `pserver train` share, and checks of flags."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Iterable
from pathlib import Path


def at_least(minimum: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    """Return an argparse type for a finite number that is `minimum` or more."""

    def parse(text: str) -> float:
        try:
            if minimum <= (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"found {text!r}, expected {noun}, {minimum} or more")

    return parse


def given_flags(args: argparse.Namespace, names: Iterable[str]) -> dict[str, object]:
    """The value of each of these flags that has one."""
    values = {"--" + name.replace("_", "-"): getattr(args, name, None) for name in names}
    return {flag: value for flag, value in values.items() if value is not None}


def refuse_flags(args: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    if given := given_flags(args, names):
        raise ValueError(f"{reason}; leave out {' and '.join(given)}")


def add_job_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("processes").add_argument
    add("--shards", type=at_least(1), metavar="N", help="shards to start (default: 1)")
    add("--trainers", type=at_least(1), metavar="M", help="trainers to start (default: 1)")
    add(
        "--max-restarts",
        type=at_least(0),
        metavar="K",
        help="restart dead shards and trainers, K times in all (default: 0)",
    )
    add("--data-dir", type=Path, metavar="DIR", help="keep the shards' state here; a rerun resumes from it")
    add("--device", metavar="D", help="where the shards keep their rows: cpu (default) or cuda:K")
