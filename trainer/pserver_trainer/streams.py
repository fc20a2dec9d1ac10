"""One gRPC stream to one shard."""

import queue
from collections.abc import Callable, Iterator

import grpc

from pserver_proto.channels import SERVICE


class StreamBroken(Exception):
    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


class Stream:
    """`cancel` may be called from any thread, and makes `receive` raise."""

    def __init__(self, channel: grpc.Channel, metadata: tuple[tuple[str, str], ...]) -> None:
        self._outbox: queue.SimpleQueue[Iterator[bytes] | None] = queue.SimpleQueue()
        method: Callable[..., Iterator[bytes]] = channel.stream_stream(f"/{SERVICE}/Exchange")
        self._call = method(_drain(self._outbox), metadata=metadata)

    def send(self, frames: Iterator[bytes]) -> None:
        self._outbox.put(frames)

    def receive(self) -> bytes:
        try:
            return next(self._call)
        except StopIteration:
            raise StreamBroken(grpc.StatusCode.UNAVAILABLE, "the stream has ended") from None
        except grpc.RpcError as error:
            raise StreamBroken(error.code(), error.details() or "") from None

    def cancel(self) -> None:
        self._call.cancel()  # type: ignore[attr-defined]
        self._outbox.put(None)  # gRPC's sending thread lives until its iterator ends.


def _drain(outbox: "queue.SimpleQueue[Iterator[bytes] | None]") -> Iterator[bytes]:
    for frames in iter(outbox.get, None):
        yield from frames
