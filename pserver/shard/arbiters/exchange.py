"""One HTTP request with a JSON answer, under a deadline. It uses no proxy and follows no redirect."""

import http.client
import json
import ssl
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

SECONDS = 2.0
MAX_ANSWER_BYTES = 4 << 20


class Failed(Exception):
    """A request got no usable answer. The service may have acted on it."""


class NotSent(Failed):
    """No connection was made, so the service cannot have acted."""


class Endpoint(NamedTuple):
    """Where a service listens."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Answer(NamedTuple):
    """An HTTP status, and the JSON object that came with it."""

    status: int
    body: dict[str, Any]

    def __str__(self) -> str:
        return f"HTTP {self.status}, {str(self.body.get('message', self.body))[:400]!r}"


def tls_context(authority: str | None) -> ssl.SSLContext:
    """Checks a server's name and certificate against this file, or else against the system's authorities."""
    # From Python 3.13 on, `create_default_context` refuses authorities that etcdctl and kubectl accept.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if authority:
        context.load_verify_locations(authority)
    else:
        context.load_default_certs()
    return context


def exchange(
    endpoint: Endpoint,
    tls: ssl.SSLContext | None,
    method: str,
    path: str,
    body: object,
    deadline: float,
    token: str | None = None,
) -> Answer:
    """Sends the request at most once, on a new connection. The deadline is on the clock of `time.monotonic`."""
    connection = (
        http.client.HTTPSConnection(*endpoint, timeout=SECONDS, context=tls)
        if tls
        else http.client.HTTPConnection(*endpoint, timeout=SECONDS)
    )
    headers = {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": "pserver"}
    if token:
        headers["Authorization"] = f"Bearer {token}"

    def talk() -> tuple[int, bytes]:
        connection.request(method, path, None if body is None else json.dumps(body).encode(), headers)
        with connection.getresponse() as response:
            return response.status, response.read(MAX_ANSWER_BYTES)

    # A socket's timeout bounds neither the look-up of a name nor an answer that trickles in, hence the threads.
    work = _start(connection.connect)
    try:
        _finish(work, deadline, NotSent)
        work = _start(talk)
        status, data = _finish(work, deadline, Failed)
    finally:
        work.add_done_callback(lambda _: connection.close())
    try:
        parsed = json.loads(data)
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise Failed(f"answered HTTP {status} with {data[:100]!r}, not a JSON object")
    return Answer(status, parsed)


def _start(function: Callable[[], object]) -> Future[Any]:
    work: Future[Any] = Future()

    def run() -> None:
        try:
            work.set_result(function())
        except Exception as error:
            work.set_exception(error)

    threading.Thread(target=run, name="pserver-arbiter", daemon=True).start()
    return work


def _finish(work: Future[Any], deadline: float, failure: type[Failed]) -> Any:
    try:
        return work.result(deadline - time.monotonic())
    except TimeoutError:
        raise failure(f"did not answer in {SECONDS:g} s") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise failure(f"failed with {type(error).__name__}: {str(error).strip()[:200]}") from error
