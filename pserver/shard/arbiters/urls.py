"""From an arbiter's URL to its adapter."""

import re

from .etcd import EtcdArbiter
from .exchange import Endpoint
from .interface import Arbiter
from .kubernetes import LABEL, LeaseArbiter

FORMS = "etcd://HOST:PORT[,HOST:PORT...]/KEY, the same with etcds:// for TLS, or kubernetes:[NAMESPACE/]LEASE"


def open_arbiter(url: str) -> Arbiter:
    """Parses the URL and notes the environment's variables. It reads no file and makes no connection."""
    if "@" in url:
        # The message leaves the URL out, since it may hold a password.
        raise ValueError(
            f"arbiter: the URL has an '@', but a user and password are not supported; use {FORMS}"
        )
    scheme, _, rest = url.partition(":")
    try:
        if scheme in ("etcd", "etcds") and rest.startswith("//"):
            return _etcd(rest[2:], secure=scheme == "etcds")
        if scheme == "kubernetes":
            return _lease(rest)
        raise ValueError("this is no known kind of arbiter")
    except ValueError as error:
        raise ValueError(f"arbiter {url!r}: {error}; use {FORMS}") from None


def _etcd(rest: str, secure: bool) -> Arbiter:
    addresses, _, key = rest.partition("/")
    endpoints = [_endpoint(address) for address in addresses.split(",")]
    if not key:
        raise ValueError("the key is missing")
    if not key.isprintable() or re.search(r"[ ?#]", key):
        raise ValueError("the key has a space, a control character, '?' or '#'")
    return EtcdArbiter(endpoints, key, secure)


def _endpoint(address: str) -> Endpoint:
    found = re.fullmatch(r"(?:([\w.-]+)|\[([0-9a-fA-F:.]+)\]):(\d{1,5})", address, re.ASCII)
    if not found or not 0 < int(found[3]) < 65536:
        raise ValueError(f"{address!r} is not HOST:PORT with a port from 1 to 65535")
    return Endpoint(found[1] or found[2], int(found[3]))


def _lease(rest: str) -> Arbiter:
    namespace, slash, lease = rest.rpartition("/")
    if slash and not (re.fullmatch(LABEL, namespace) and len(namespace) <= 63):
        raise ValueError(
            f"the namespace {namespace!r} is not 1 to 63 lower-case letters, digits and inner '-'"
        )
    if not (re.fullmatch(rf"{LABEL}(\.{LABEL})*", lease) and len(lease) <= 253):
        raise ValueError(
            f"the name {lease!r} is not 1 to 253 lower-case letters, digits, and inner '-' and '.'"
        )
    return LeaseArbiter(namespace or None, lease)
