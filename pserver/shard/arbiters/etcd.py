"""An etcd key as an arbiter, through the JSON gateway of etcd's v3 API."""

import base64
import os
import ssl
import time
from collections.abc import Callable
from typing import Any, TypeVar

from .exchange import SECONDS, Endpoint, Failed, NotSent, exchange, tls_context
from .interface import ArbiterError

T = TypeVar("T")
TLS_VARIABLES = ("ETCDCTL_CACERT", "ETCDCTL_CERT", "ETCDCTL_KEY")


class EtcdArbiter:
    """The text is the key's value. The version is the revision of its last change, or 0 while it is absent."""

    def __init__(self, endpoints: list[Endpoint], key: str, secure: bool) -> None:
        self.name = f"etcd key {key!r}"
        self._endpoints = endpoints
        self._key = _encode(key)
        self._secure = secure
        self._files = [os.environ.get(variable) or None for variable in TLS_VARIABLES]
        self._first = 0

    def read(self) -> tuple[str, str]:
        return self._call("range", {"key": self._key}, _version_and_text, repeatable=True)

    def swap(self, version: str, text: str) -> bool:
        transaction = {
            "compare": [{"key": self._key, "target": "MOD", "result": "EQUAL", "mod_revision": version}],
            "success": [{"request_put": {"key": self._key, "value": _encode(text)}}],
        }
        # A second copy of a swap that succeeded would fail, and so report False for a text that was stored.
        return self._call("txn", transaction, lambda body: body.get("succeeded") is True, repeatable=False)

    def _call(self, verb: str, request: object, parse: Callable[[dict[str, Any]], T], repeatable: bool) -> T:
        """Tries the endpoints in turn. The next call starts after the last one that failed."""
        tls, first, count = self._tls(), self._first, len(self._endpoints)
        causes = []
        for index in range(first, first + count):
            endpoint = self._endpoints[index % count]
            try:
                return _ask(endpoint, tls, verb, request, parse)
            except Failed as failure:
                self._first = (index + 1) % count
                causes.append(f"{endpoint} {failure}")
                if not (repeatable or isinstance(failure, NotSent)):
                    break
        advice = (
            f"accepts the certificates in {', '.join(TLS_VARIABLES)}"
            if tls
            else "needs no TLS, or use etcds://"
        )
        raise ArbiterError(
            f"arbiter {self.name}: {'; '.join(causes)}; "
            f"check that etcd 3.4 or later serves clients there, has a quorum, and {advice}"
        )

    def _tls(self) -> ssl.SSLContext | None:
        """Reads the files at every call, since certificates are renewed in place."""
        if not self._secure:
            return None
        authority, certificate, key = self._files
        try:
            context = tls_context(authority)
            if certificate:
                # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
                context.load_cert_chain(certificate, key, password="")
        except OSError as error:
            files = ", ".join(f"{v}={f}" for v, f in zip(TLS_VARIABLES, self._files, strict=True) if f)
            raise ArbiterError(
                f"arbiter {self.name}: cannot load {files}: {error}; name readable, unencrypted PEM files"
            ) from error
        return context


def _ask(
    endpoint: Endpoint,
    tls: ssl.SSLContext | None,
    verb: str,
    request: object,
    parse: Callable[[dict[str, Any]], T],
) -> T:
    answer = exchange(endpoint, tls, "POST", f"/v3/kv/{verb}", request, time.monotonic() + SECONDS)
    # etcd leaves out fields that are empty or false, so only the header tells its "no" from a stranger's `{}`.
    if answer.status != 200 or "header" not in answer.body:
        raise Failed(f"answered {answer}")
    try:
        return parse(answer.body)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise Failed(f"answered {answer}, which is not a key with UTF-8 text") from error


def _version_and_text(body: dict[str, Any]) -> tuple[str, str]:
    if not body.get("kvs"):
        return "0", ""
    (pair,) = body["kvs"]
    return str(int(pair["mod_revision"])), base64.b64decode(pair.get("value", ""), validate=True).decode()


def _encode(text: str) -> str:
    return base64.b64encode(text.encode()).decode()
