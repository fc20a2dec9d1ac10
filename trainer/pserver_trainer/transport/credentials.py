"""How a client proves who it is, and checks who the shards are."""

import os
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from pserver_proto.wire.grpc_options import CLIENT_OPTIONS, PAIR_OPTIONS
from pserver_proto.wire.tokens import HEADER, check_token, find_token, header_value, read_pem

if TYPE_CHECKING:
    import grpc

Metadata: TypeAlias = tuple[tuple[str, str], ...]
_File: TypeAlias = str | os.PathLike[str] | None


@dataclass(frozen=True)
class TLS:
    """A client's TLS settings.

    PEM files: the authority that signed the shards' certificates (by default, the public ones), and for
    mutual TLS this client's certificate and key. `server_name` is checked in place of each shard's host.
    """

    ca: _File = None
    cert: _File = None
    key: _File = None
    server_name: str | None = None

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise ValueError("TLS: a client certificate needs both cert and key")


_VARIABLES = (
    "PSERVER_TLS_CA",
    "PSERVER_TLS_CLIENT_CERT",
    "PSERVER_TLS_CLIENT_KEY",
    "PSERVER_TLS_SERVER_NAME",
)


@dataclass(frozen=True)
class Credentials:
    """A client's token and TLS settings, with the environment's defaults filled in."""

    metadata: Metadata = field(default=(), repr=False)
    tls: TLS | None = None

    @classmethod
    def resolve(cls, token: str | None = None, tls: TLS | bool | None = None) -> "Credentials":
        """Fill in from the environment what is not given."""
        if token is None:
            token = find_token(os.environ.get("PSERVER_TOKEN_FILE"), "PSERVER_TOKEN")
        if not isinstance(tls, TLS | bool | None):
            raise TypeError(f"tls is {tls!r}, expected pserver.TLS(ca=...), True or False")
        settings = [os.environ.get(name) or None for name in _VARIABLES]
        if tls is True or (tls is None and any(settings)):
            tls = TLS(*settings)
        return cls(
            () if token is None else ((HEADER, header_value(check_token(token, "token"))),), tls or None
        )

    def channel(self, address: str, *, has_standby: bool = False) -> "grpc.Channel":
        import grpc

        # With the scheme given, a host called "unix" or "dns" is still a host.
        target, tls = f"dns:///{address}", self.tls
        options = PAIR_OPTIONS if has_standby else CLIENT_OPTIONS
        if tls is None:
            return grpc.insecure_channel(target, options)
        files = ((tls.ca, "the CA file"), (tls.key, "the key file"), (tls.cert, "the certificate file"))
        secure = grpc.ssl_channel_credentials(
            *(None if path is None else read_pem(path, what) for path, what in files)
        )
        name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
        return grpc.secure_channel(target, secure, [*options, *name])
