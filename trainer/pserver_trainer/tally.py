"""What a client counts of its own calls."""

from dataclasses import dataclass


@dataclass(slots=True)
class Tally:
    """The totals of one kind of call. `rows` are those that travelled, and `bytes` are ids and values, both ways."""

    calls: int = 0
    rows: int = 0
    bytes: int = 0
    seconds: float = 0.0
