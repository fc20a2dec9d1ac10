"""The invariants of docs/protocol.md, by name, so that a failing schedule says which one it has broken."""

import enum


class Invariant(enum.Enum):
    """Each has the name that the manual gives it."""

    FINAL = "A decided round is final"
    WHOLE = "Whole steps"
    ONCE = "Once"
    FRESH = "Fresh reads"
    DURABLE = "Restarts change nothing"
    ONE_PRIMARY = "One primary"
    PROGRESS = "Progress"


class Violation(AssertionError):
    """A schedule has broken an invariant."""

    def __init__(self, invariant, detail):
        super().__init__(f"{invariant.value}: {detail}")
        self.invariant = invariant


def require(condition, invariant, detail):
    if not condition:
        raise Violation(invariant, detail)
