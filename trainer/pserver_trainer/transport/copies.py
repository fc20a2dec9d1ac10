"""Which of a shard's two copies a link is to try."""

from pserver_proto.checks import copies_of

from .offers import Wishes


class CopyChoice:
    """One link's view of a shard's copies. All of a client's links share the choice, so only one has to search."""

    def __init__(self, address: str, wishes: Wishes) -> None:
        self._key, self._chosen = address, wishes.chosen
        self._addresses = copies_of(address)
        self.is_pair = len(self._addresses) > 1
        self.address = self._addresses[0]
        """That of the link's stream."""
        self.errors: dict[str, str] = {}

    def choose(self) -> str:
        self.address = self._chosen.get(self._key, self.address)
        return self.address

    def pass_over(self, error: str | None) -> None:
        if error:
            self.errors[self.address] = error
        if self.is_pair:
            self._chosen[self._key] = self._addresses[self.address == self._addresses[0]]

    def describe(self) -> str:
        return "; ".join(f"{address}: {self.errors.get(address, 'no answer')}" for address in self._addresses)
