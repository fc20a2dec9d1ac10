"""What a move tells its user."""

from ..protocol.views import View


class Progress:
    """The events of a move, in their order. This one shows none of them."""

    def begin_pass(self, view: View) -> None:
        pass

    def count_rows(self, rows: int) -> None:
        pass

    def end_pass(self, size: int, seconds: float) -> None:
        pass

    def pausing(self) -> None:
        pass

    def starting_again(self, reason: str) -> None:
        pass

    def handed_over(self) -> None:
        pass
