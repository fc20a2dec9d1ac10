"""Finds out why a shard cannot be reached. gRPC has one status for every way of failing to connect."""

import contextlib
import socket
import ssl

from pserver_proto.checks import split_address

_PATIENCE_SECONDS = 1.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_HTTP2_SETTINGS = bytes([4, 0, 0, 0, 0, 0])
"""What follows the three bytes of length in the first frame of an HTTP/2 server."""
_TLS_RECORDS = (b"\x15\x03", b"\x16\x03")
"""How an alert and a handshake begin."""


def diagnose(address: str, *, tls: bool) -> str | None:
    """The cause and its remedy, if one more connection shows them. `tls` says whether this client uses TLS.

    It greets the shard in the way that this client does not, and sends no token or certificate.
    """
    host, port = split_address(address, "the address")
    try:
        with socket.create_connection((host.strip("[]"), port), _PATIENCE_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING if tls else _tls_greeting())
            answer = connection.recv(9)
    except ConnectionRefusedError:
        return "connection refused; is it running?"
    except (OSError, UnicodeError):  # The second is for a name that no host can have.
        return None
    if tls and answer[3:] == _HTTP2_SETTINGS:
        return (
            "it does not use TLS, but this client does; start it with --tls-cert and --tls-key, "
            "or leave out tls= and the client's PSERVER_TLS_ variables"
        )
    if not tls and answer.startswith(_TLS_RECORDS):
        return "it uses TLS, but this client does not; set PSERVER_TLS_CA, or pass tls=pserver.TLS(ca=...)"
    return None


def _tls_greeting() -> bytes:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.set_alpn_protocols(["h2"])
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing).do_handshake()
    return outgoing.read()
