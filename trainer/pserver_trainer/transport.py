"""Carries operations over gRPC: reconnecting, sending again, and giving up on a shard that stays silent."""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import grpc

from pserver_kernels.arrays import aligned_bytes
from pserver_proto import shard_pb2 as pb
from pserver_proto.channels import CLIENT_OPTIONS, keep_freed_memory
from pserver_proto.errors import PServerError, ShardUnavailable
from pserver_proto.framing import Assembler, frames
from pserver_proto.payload import Payload

from .protocol.shards import Answer, Answers, Message, Messages, Op
from .streams import Stream, StreamBroken

T = TypeVar("T")
Allocator = Callable[[int, int], Payload]
"""Gives a buffer of some size for the next message to a shard."""

_TICK_SECONDS = 0.05
_LONGEST_TICK = 1.0
"""Time in which this process did not run itself, as under SIGSTOP, is not held against a shard."""
_RETRY_SECONDS = 0.02
_FINAL_CODES = (
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.UNAUTHENTICATED,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
)


class _Link:
    """One thread's line to one shard. A transfer of any length may go on while chunks keep moving."""

    def __init__(self, name: str, channel: grpc.Channel) -> None:
        self._name, self._channel = name, channel
        self._stream: Stream | None = None
        self._message: Message | None = None
        self._patience = self._silence = 0.0
        self._chunks = self._most_chunks = 0
        self._waiting = False

    def start(self, message: Message, patience: float) -> None:
        self._message, self._patience, self._silence, self._most_chunks = message, patience, 0.0, 0
        self._send(message)

    def _send(self, message: Message) -> None:
        self._chunks = 0
        self._stream = self._stream or Stream(self._channel)
        self._stream.send(self._counted(frames(message.request, message.payload)))

    def _counted(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            self._progress()
            yield chunk

    def _progress(self) -> None:
        # Only getting further than before counts, or a shard that fails each time would be tried for ever.
        self._chunks += 1
        if self._chunks > self._most_chunks:
            self._most_chunks, self._silence = self._chunks, 0.0

    def finish(self) -> Answer:
        message = self._message
        assert message is not None
        self._waiting = True
        try:
            while True:
                try:
                    answer = self._receive()
                except StreamBroken as error:
                    self._recover(message, error)
                else:
                    self._message = None
                    return answer
        finally:
            self._waiting = False

    def _receive(self) -> Answer:
        assembler, stream = Assembler(pb.Reply), self._stream
        assert stream is not None
        while (whole := assembler.feed(stream.receive())) is None:
            self._progress()
        return Answer(*whole)

    def _recover(self, message: Message, error: StreamBroken) -> None:
        self.reset()
        if error.code in _FINAL_CODES:
            raise PServerError(f"{self._name} refused the connection: {error}") from None
        if self._silence >= self._patience:
            raise ShardUnavailable(
                f"{self._name} has not answered for {self._patience:g} s; is it running?"
            ) from None
        time.sleep(_RETRY_SECONDS)
        self._message = message
        try:
            self._send(message)
        except ValueError:
            raise PServerError("the client has been closed") from None

    def reset(self) -> None:
        """Drop the stream if an answer is outstanding on it."""
        message, self._message = self._message, None
        if message is not None:
            message.in_doubt = True
            stream, self._stream = self._stream, None
            if stream:
                stream.cancel()

    def tick(self, seconds: float) -> None:
        if self._message is not None:
            self._silence += seconds
            if self._waiting and self._silence >= self._patience:
                self.cancel()

    def cancel(self) -> None:
        if stream := self._stream:
            stream.cancel()


class Transport:
    """Safe to share between threads: each running operation has its own stream to each shard."""

    def __init__(self, names: Sequence[str], addresses: Sequence[str], timeout: float) -> None:
        keep_freed_memory()
        self._names, self._timeout, self._pid = names, timeout, os.getpid()
        self._channels = [grpc.insecure_channel(address, CLIENT_OPTIONS) for address in addresses]
        self._links: list[_Link] = []
        self._idle: list[list[_Link]] = []
        self._closed = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="pserver-watchdog", daemon=True)
        self._watchdog.start()
        # This also keeps the channels from being collected in a forked child, where that would hang.
        atexit.register(self.close)

    @property
    def usable(self) -> bool:
        return os.getpid() == self._pid and not self._closed.is_set()

    def check_usable(self) -> None:
        if os.getpid() != self._pid:
            raise PServerError(
                "this client belongs to the process that this one was forked from; connect again here"
            )
        if self._closed.is_set():
            raise PServerError("the client has been closed")

    def run(self, start: Callable[[Allocator], Op[T]], timeout: float | None = None) -> T:
        """Drive an operation to its end. Payloads that it is given are its own only until then."""
        self.check_usable()
        try:
            links = self._idle.pop()
        except IndexError:
            links = [_Link(*pair) for pair in zip(self._names, self._channels, strict=True)]
            self._links += links
        operation = start(lambda shard, size: aligned_bytes(size))
        try:
            messages = next(operation)
            while True:
                try:
                    answers = self._exchange(links, messages, timeout or self._timeout)
                except ShardUnavailable as error:
                    messages = operation.throw(error)
                else:
                    messages = operation.send(answers)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            operation.close()
            self._idle.append(links)

    def _exchange(self, links: list[_Link], messages: Messages, timeout: float) -> Answers:
        self.check_usable()
        try:
            for shard, message in messages.items():
                links[shard].start(message, timeout)
            return {shard: links[shard].finish() for shard in messages}
        except BaseException:
            for shard, message in messages.items():
                message.in_doubt = True
                links[shard].reset()
            raise

    def _watch(self) -> None:
        last = time.monotonic()
        while not self._closed.wait(_TICK_SECONDS):
            now = time.monotonic()
            for link in self._links:
                link.tick(min(now - last, _LONGEST_TICK))
            last = now

    def close(self) -> None:
        if not self.usable:
            return
        self._closed.set()
        atexit.unregister(self.close)
        for link in self._links:
            link.cancel()
        for channel in self._channels:
            channel.close()
        self._watchdog.join()
