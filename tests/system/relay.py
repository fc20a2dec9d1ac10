"""Relays on this host that can cut a connection just as a reply comes."""

import contextlib
import socket
import threading

from pserver_trainer.transport import offers

_FRAME_HEAD, _DATA = 9, 0


class Relay:
    """For gRPC."""

    def __init__(self, address, listen=("127.0.0.1", 0)):
        host, port = address.rsplit(":", 1)
        self._target, self._listener = (host, int(port)), socket.create_server(listen)
        self.address, self.dropped = f"{listen[0]}:{self._listener.getsockname()[1]}", 0
        self._on_drop = None
        threading.Thread(target=self._accept, daemon=True).start()

    def drop_next_reply(self, then=lambda: None):
        """`then` runs before the client learns that its connection is gone."""
        self._on_drop = then

    def close(self):
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, client):
        with client, contextlib.suppress(OSError), socket.create_connection(self._target) as shard:
            threading.Thread(target=_copy, args=(client, shard), daemon=True).start()
            try:
                self._pass_frames(shard, client)
            finally:
                client.shutdown(socket.SHUT_RDWR)

    def _pass_frames(self, shard, client):
        with shard.makefile("rb") as frames:
            while len(head := frames.read(_FRAME_HEAD)) == _FRAME_HEAD:
                body = frames.read(int.from_bytes(head[:3], "big"))
                if head[3] == _DATA and (then := self._on_drop):
                    self._on_drop, self.dropped = None, self.dropped + 1
                    then()
                    return
                client.sendall(head + body)


class PlainRelay(Relay):
    """For any protocol. It drops nothing."""

    def _pass_frames(self, shard, client):
        _copy(shard, client)


class SocketRelay:
    """Stands in the middle of each socket that this process dials with a ticket. gRPC goes straight to the shard."""

    def __init__(self, address, monkeypatch):
        self.address, self.dropped = address, 0
        self._on_drop = self._allowance = None
        self._dial, self._ends = offers._dial, []
        monkeypatch.setattr(offers, "_dial", self._dial_through)

    def drop_next_reply(self, then=lambda: None):
        """`then` runs before the client learns that its connection is gone."""
        self._on_drop = then

    def cut_requests_after(self, count):
        self._allowance = count

    def close(self):
        for end in self._ends:
            with end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def _dial_through(self, place, ticket):
        shard, (client, dialled) = self._dial(place, ticket), socket.socketpair()
        shard.settimeout(None)
        self._ends += client, shard
        for arguments in ((client, shard, self._cuts_request), (shard, client, self._cuts_reply)):
            threading.Thread(target=_copy, args=arguments, daemon=True).start()
        return dialled

    def _cuts_request(self, data):
        if self._allowance is None:
            return False
        self._allowance -= len(data)
        if cut := self._allowance < 0:
            self._allowance, self.dropped = None, self.dropped + 1
        return cut

    def _cuts_reply(self, _):
        if then := self._on_drop:
            self._on_drop, self.dropped = None, self.dropped + 1
            then()
        return bool(then)


def _copy(source, target, cuts=lambda data: False):
    with contextlib.suppress(OSError):
        try:
            while (data := source.recv(1 << 16)) and not cuts(data):
                target.sendall(data)
        finally:
            target.shutdown(socket.SHUT_RDWR)
