"""What decides a run's result, so that a run is continued only with the same settings and data."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import xxhash

_IMPLIED = {"storage_dtype": "float32"}
"""What a setting is where a recipe leaves it out."""


@dataclass(frozen=True)
class Recipe:
    """A run's task, settings and data.

    Runs' folders store this, so its keys and digests never change.
    """

    task: str
    settings: dict[str, Any]  # by flag, with _ for -
    data: dict[str, str]  # a digest of each part
    features: list[str] = field(default_factory=list)  # a click log's columns

    def difference(self, wanted: Recipe) -> str:
        """Say what this run has that `wanted` does not, or nothing if they are the same."""
        if self.task != wanted.task:
            return f"`train {self.task}`, not `train {wanted.task}`"
        ours, theirs = _IMPLIED | self.settings, _IMPLIED | wanted.settings
        found = [
            f"--{name.replace('_', '-')} {_as_typed(ours.get(name))}, not {_as_typed(theirs.get(name))}"
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        ]
        if odd := sorted(set(self.features) ^ set(wanted.features)):
            found.append(f"the column {odd[0]!r} {'in use' if odd[0] in self.features else 'left out'}")
        if parts := [name for name, value in self.data.items() if value != wanted.data.get(name)]:
            found.append(f"other data ({', '.join(parts)})")
        return ", and ".join(found)


def settings_of(flags: Any) -> dict[str, Any]:
    """A dataclass's fields but those that are None, so that a run which leaves a flag unset keeps its digest."""
    return {name: value for name, value in asdict(flags).items() if value is not None}


def digest(value: object) -> str:
    """A checksum of anything that JSON can hold."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True, separators=(",", ":")).encode())


def _as_typed(value: object) -> str:
    if isinstance(value, list):
        return repr(",".join(value))
    return "unset" if value is None else str(value) if str(value).strip() else repr(value)
