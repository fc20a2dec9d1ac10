"""Finds out why a shard cannot be reached. gRPC has one status for every way of failing to connect."""

import contextlib
import socket
import ssl
import threading

from pserver_proto.checks import split_address

from .credentials import TLS

_PATIENCE_SECONDS = 1.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_HTTP2_SETTINGS = bytes([4, 0, 0, 0, 0, 0])
"""What follows the three bytes of length in the first frame of an HTTP/2 server."""
_TLS_RECORDS = (b"\x15\x03", b"\x16\x03")
"""How an alert and a handshake begin."""
_UNKNOWN_AUTHORITY = (2, 18, 19, 20, 21)
"""OpenSSL's codes for a certificate that is self-signed, or whose issuer is not trusted."""
_WRONG_NAME = (62, 64)
"""OpenSSL's codes for a certificate that names another host or IP address."""


def diagnose(address: str, *, tls: TLS | None) -> str | None:
    """The cause and its remedy, if a probe or two show them. `tls` is this client's settings, if it uses TLS.

    It greets the shard in the way that this client does not, and then checks the shard's certificate if both use
    TLS. It sends no token or certificate.
    """
    # Looking up a name takes no timeout, and lasts ten seconds or more where the name server is cut off too.
    causes: list[str | None] = []
    prober = threading.Thread(
        target=lambda: causes.append(_probe(address, tls)), name="pserver-probe", daemon=True
    )
    prober.start()
    prober.join(2 * _PATIENCE_SECONDS)
    return causes[0] if causes else None


def _probe(address: str, tls: TLS | None) -> str | None:
    host, port = split_address(address, "the address")
    host = host.strip("[]")
    try:
        with socket.create_connection((host, port), _PATIENCE_SECONDS) as connection:
            connection.sendall(_HTTP2_GREETING if tls else _tls_greeting())
            answer = connection.recv(9)
    except ConnectionRefusedError:
        return "connection refused; is it running?"
    except ConnectionResetError:
        answer = b""
    except (OSError, UnicodeError):  # The second is for a name that no host can have.
        return None
    if tls and answer[3:] == _HTTP2_SETTINGS:
        return (
            "it does not use TLS, but this client does; start it with --tls-cert and --tls-key, "
            "or leave out tls= and the client's PSERVER_TLS_ variables"
        )
    if not tls and answer.startswith(_TLS_RECORDS):
        return "it uses TLS, but this client does not; set PSERVER_TLS_CA, or pass tls=pserver.TLS(ca=...)"
    # A TLS server answers a plain greeting with an alert, or hangs up.
    if tls and (not answer or answer.startswith(_TLS_RECORDS)):
        return _certificate_problem(host, port, tls)
    return None


def _certificate_problem(host: str, port: int, tls: TLS) -> str | None:
    """Why a handshake with this client's settings refuses the shard's certificate, if it does."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    name = tls.server_name or host
    try:
        if tls.ca is None:
            context.load_default_certs()
        else:
            context.load_verify_locations(tls.ca)
        with socket.create_connection((host, port), _PATIENCE_SECONDS) as connection:
            context.wrap_socket(connection, server_hostname=name).close()
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in _UNKNOWN_AUTHORITY:
            trusted = "a public authority" if tls.ca is None else f"the authority in {str(tls.ca)!r}"
            return (
                f"its certificate is not signed by {trusted}; give the signer's certificate, "
                "or the shard's own if it is self-signed, in PSERVER_TLS_CA or tls=pserver.TLS(ca=...)"
            )
        if error.verify_code in _WRONG_NAME:
            return (
                f"its certificate is not for {name!r}; give a name that it has "
                "in PSERVER_TLS_SERVER_NAME or tls=pserver.TLS(server_name=...)"
            )
        return f"its certificate is not valid: {error.verify_message}"
    except (OSError, ValueError):  # The second is for a name that no certificate can have.
        pass
    return None


def _tls_greeting() -> bytes:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.set_alpn_protocols(["h2"])
    outgoing = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), outgoing).do_handshake()
    return outgoing.read()
