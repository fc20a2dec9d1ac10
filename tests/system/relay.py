"""A TCP relay on loopback that can cut a connection just as a reply comes."""

import contextlib
import socket
import threading

_FRAME_HEAD, _DATA = 9, 0


class Relay:
    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self._target, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address, self.dropped = f"127.0.0.1:{self._listener.getsockname()[1]}", 0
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


def _copy(source, target):
    with contextlib.suppress(OSError):
        try:
            while data := source.recv(1 << 16):
                target.sendall(data)
        finally:
            target.shutdown(socket.SHUT_RDWR)
