"""Decides the role of each column of a click log: the label, a number, text, a bag of values, or nothing."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash

from pserver.models.ctr.features import ClickData, Roles
from pserver.models.findings import listed
from pserver.models.readers.cells import column_name, find_column
from pserver.models.readers.click_files import ClickFile
from pserver.models.readers.click_headers import LABEL_NAMES, find_features, find_labelled
from pserver.models.readers.delimited import Reading
from pserver.models.recipe import Recipe, settings_of

NUMERIC_NAME = re.compile(r"(i|int|integer|dense|num)[ _]?(feature[ _]?)?\d+")
INDEX_NAME = re.compile(r"|__index_level_\d+__")  # what pandas calls an index in CSV and in Parquet
_SPLIT_ON = "|"


@dataclass(frozen=True)
class ColumnFlags:
    """The flags that give columns their roles, by name or by position."""

    label: str | None = None
    numeric: Sequence[str] | None = None
    ignore: Sequence[str] = ()
    split: Sequence[str] = ()
    split_on: str | None = None
    trained_on: Sequence[str] = ()
    """The features of the run that is being resumed. Release 1 counted pandas' index among them."""


def open_clicks(train: Path, test: Path, flags: ColumnFlags, reading: Reading) -> tuple[ClickData, ClickData]:
    """Open both files, and check that they have the same features."""
    label = None if flags.label is None else column_name(flags.label)
    file = _open_labelled(train, reading, label)
    # A name that the training file lacks may be that of a column in the test file.
    elsewhere = [
        word for word in flags.ignore if not word.isdecimal() and column_name(word) not in file.names
    ]
    ignored = _named(file, "--ignore", [word for word in flags.ignore if word not in elsewhere])
    roles = _roles(file, flags, _label_of(file, label, ignored), ignored)
    try:
        other = _open_labelled(test, reading, label)
        ignored |= _named(other, "--ignore", elsewhere)
        other_label = roles.label if roles.label in other.names else _label_of(other, label, ignored)
        if odd := sorted(set(roles.features) ^ set(_features(other, flags, other_label, ignored))):
            has, lacks = (train, test) if odd[0] in roles.features else (test, train)
            raise ValueError(
                f"{lacks}: found no column {odd[0]!r}, which {has} has; leave it out with --ignore"
            )
    except ValueError:
        _refuse_unlabelled(test, reading, roles)
        raise
    return ClickData(file, roles), ClickData(other, replace(roles, label=other_label))


def recipe_of(data: ClickData, settings: Mapping[str, Any], reading: Reading) -> Recipe:
    """Add how the file was read to a run's settings. A flag that was not given adds nothing."""
    file, roles = data.file, data.roles
    ignored = sorted(set(file.names) - {roles.label, *roles.features})
    is_usual = file.has_header or (file.names[0] == roles.label and not ignored and not reading.columns)
    chosen = {
        **settings_of(reading),
        "quoting": reading.quoting if reading.quoting == "none" else None,  # "csv" reads as the default does.
        "columns": None if is_usual else file.names,
        "split": roles.split,
        "split_on": roles.split and roles.split_on,
    }
    settings = {**settings, "label": roles.label, "numeric": roles.numeric} | {
        k: v for k, v in chosen.items() if v
    }
    checksum = xxhash.xxh3_64()
    for part in file.parts or [file.path]:
        with open(part, "rb") as stream:
            while piece := stream.read(1 << 20):
                checksum.update(piece)
    return Recipe("ctr", settings, {"train": checksum.hexdigest()}, roles.features)


def open_examples(path: Path, recipe: Recipe, reading: Reading) -> ClickData:
    """Open a file to be read as a model's training file was. It may lack the label, and have other columns."""
    settings, features = recipe.settings, recipe.features
    reading = replace(reading, quoting=reading.quoting or settings.get("quoting"))
    file = ClickFile(
        path, lambda _: find_features(path, reading, features, settings["label"], settings.get("columns"))
    )
    if missing := sorted(set(features) - set(file.names)):
        cause = f"found no column {missing[0]!r}, which the model was trained on"
        raise file.bad_columns(f"{cause}; --skip-lines and --columns rename a file's columns")
    others = set(file.names) - set(features)
    label = next((name for name in (settings["label"], *LABEL_NAMES) if name in others), None)
    split = settings.get("split", [])
    return ClickData(
        file, Roles(label, features, settings["numeric"], split, settings.get("split_on", _SPLIT_ON))
    )


def _open_labelled(path: Path, reading: Reading, label: str | None) -> ClickFile:
    return ClickFile(path, lambda _: find_labelled(path, reading, label))


def _named(file: ClickFile, flag: str, words: Sequence[str]) -> set[str]:
    return {file.names[find_column(file.path, flag, word, file.names)] for word in words}


def _label_of(file: ClickFile, label: str | None, ignored: set[str]) -> str:
    if label is not None:
        return _named(file, "--label", [label]).pop()
    found = [name for name in file.names if name in LABEL_NAMES and name not in ignored]
    if len(found) != 1:
        raise file.bad_columns(
            f"found the columns {listed(found or file.names)}; name the label with --label"
        )
    return found[0]


def _features(file: ClickFile, flags: ColumnFlags, label: str, ignored: set[str]) -> list[str]:
    indexes = {name for name in file.names if INDEX_NAME.fullmatch(name)} - set(flags.trained_on)
    return sorted(set(file.names) - ignored - indexes - {label})


def _roles(file: ClickFile, flags: ColumnFlags, label: str, ignored: set[str]) -> Roles:
    features, split = _features(file, flags, label, ignored), _named(file, "--split", flags.split)
    if not label or label in ignored or not features:
        raise file.bad_columns("expected a named label and features beside it; check --label and --ignore")
    if flags.numeric is None:
        numeric = {name for name in features if name in file.floats or NUMERIC_NAME.fullmatch(name)} - split
    else:
        numeric = _named(file, "--numeric", flags.numeric)
    if odd := sorted((numeric | split) - set(features) | numeric & split):
        raise ValueError(
            f"{file.path}: column {odd[0]!r} has two roles; give it one of --label, --numeric, --split and --ignore"
        )
    return Roles(label, features, sorted(numeric), sorted(split), flags.split_on or _SPLIT_ON)


def _refuse_unlabelled(test: Path, reading: Reading, roles: Roles) -> None:
    """Name the cause, if a test file that cannot be used has the features and lacks only the label."""
    data = None
    with contextlib.suppress(ValueError):
        data = open_examples(
            test, Recipe("ctr", {"label": roles.label, "numeric": []}, {}, roles.features), reading
        )
    if data and data.roles.label is None:
        raise ValueError(
            f"{test} has the features but no label {roles.label!r}, so it cannot measure the model; give --test "
            "a file with labels, and this one to `pserver predict --input` after training with --out"
        ) from None
