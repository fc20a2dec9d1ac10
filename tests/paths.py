"""The three paths from a client to a shard. A shard that is started with `SERVE` offers them all."""

import contextlib
import queue
import socket
import urllib.request
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

import pserver
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.framing import frames
from pserver_proto.wire.payload import EMPTY
from pserver_proto.wire.socket_frames import Receiver, pieces
from pserver_trainer.connection import connection_of
from pserver_trainer.transport.carriers import SocketCarrier
from tests.support import free_address, stub, wait_until

SERVE = ["--direct-port=0"]


@dataclass
class Path:
    """Its `repr` makes it again, for a test's child process."""

    name: str

    @property
    def options(self):
        return {"shared_memory": self.name == "shared-memory", "direct": self.name == "direct"}

    def connect(self, addresses, **options):
        return self.reach(pserver.connect(addresses, **self.options, **options))

    def reach(self, client):
        """Returns the client once it uses this path to every shard. It dials only while it has requests to make."""
        wait_until(lambda: self.is_used_by(client) or not connection_of(client).describe())
        return client

    def is_used_by(self, client):
        # Shared memory has the same name when its requests go over gRPC.
        links = connection_of(client).transport._last_used
        on_socket = {isinstance(link._carrier, SocketCarrier) for link in links}
        return set(client.stats()["transports"]) == {self.name} and on_socket == {self.name != "grpc"}


PATHS = SHARED_MEMORY, DIRECT, GRPC = Path("shared-memory"), Path("direct"), Path("grpc")


class WatchedShard(pserver.LocalCluster):
    """One shard that offers every path, and whose metrics can be read."""

    def __init__(self, *flags):
        self._metrics = free_address()
        super().__init__(1, serve_args=[*SERVE, f"--metrics={self._metrics}", *flags])
        (self.address,) = self.addresses

    def metric(self, name, **labels):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self._metrics}/metrics") as page:
            families = list(text_string_to_metric_families(page.read().decode()))
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if (s.name, s.labels) == (f"pserver_{name}", labels))


class RawClient:
    """A client that is worked by hand, and so can break the rules. It starts as a stream that holds a ticket."""

    def __init__(self, address, token=None):
        self._host, self._outbox, self.socket = address.rpartition(":")[0], queue.SimpleQueue(), None
        metadata = [("authorization", f"Bearer {token}")] if token else []
        self.stream = stub(address).Exchange(iter(self._outbox.get, None), metadata=metadata)
        self.ask_for_ticket()

    def ask_for_ticket(self):
        self._outbox.put(pb.Request(want_lane=True, want_ticket=True))
        self.ticket = next(self.stream).ticket

    def dial(self, path=DIRECT):
        """A connection that has yet to knock."""
        if path == DIRECT:
            return socket.create_connection((self._host, self.ticket.port), 60)
        local = socket.socket(socket.AF_UNIX)
        local.settimeout(60)
        local.connect(f"\0{self.ticket.local_name}")
        return local

    def take(self, path):
        if path != GRPC:
            self.socket = self.dial(path)
            self.socket.sendall(self.ticket.knock)
            assert self.socket.recv(len(self.ticket.answer)) == self.ticket.answer
        return self

    def send(self, request, payload=EMPTY, only=None):
        """With `only`, it stops after that many bytes of the payload."""
        if self.socket:
            head, *_ = pieces(request, payload)
            self.socket.sendall(head + payload[:only].tobytes())
        else:
            first = next(frames(request, payload, only or len(payload))[1])
            self._outbox.put(pb.Request.FromString(first))

    def receive(self):
        if not self.socket:
            return next(self.stream)
        receiver, whole = Receiver(pb.Reply), None
        while not whole:
            count = self.socket.recv_into(receiver.space())
            assert count, "the shard has hung up"
            whole = receiver.feed(count)
        return whole[0]

    def end_stream(self):
        self.stream.cancel()
        self._outbox.put(None)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end_stream()
        if self.socket:
            self.socket.close()


def is_hung_up_on(connected):
    """Waits for the other end to say something or to close, and tells which."""
    with contextlib.suppress(ConnectionResetError):
        return not connected.recv(1)
    return True
