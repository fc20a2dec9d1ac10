"""What has travelled for one table, for the metrics."""


class Traffic:
    """The totals of one kind of operation. A row that is received may be an id alone."""

    def __init__(self) -> None:
        self.rows_received = self.bytes_received = self.rows_sent = self.bytes_sent = 0

    def received(self, rows: int, size: int) -> None:
        self.rows_received += rows
        self.bytes_received += size

    def sent(self, rows: int, size: int) -> None:
        self.rows_sent += rows
        self.bytes_sent += size
