"""What every arbiter offers."""

from typing import Protocol

from pserver_proto.errors import PServerError


class ArbiterError(PServerError):
    """An arbiter could not be reached, refused, or answered nonsense. A swap may still have taken effect, or yet do."""


class Arbiter(Protocol):
    """One text with a version. Each call blocks for at most about 2 seconds per endpoint, and any thread may call."""

    name: str
    """The same on both copies of a shard, whichever endpoints each uses."""

    def read(self) -> tuple[str, str]:
        """The opaque version and the text, linearizably. The text is empty if nothing is stored yet."""

    def swap(self, version: str, text: str) -> bool:
        """Stores the text, under a new version, if `version` is still the present one. False means nothing changed."""
