"""Arbiters' URLs, and answers that no real service gives. tests/arbiters has the real services."""

import contextlib
import http.server
import socket
import ssl
import threading

import pytest
import trustme

from pserver.shard.arbiters import ArbiterError, open_arbiter


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("etcd://localhost:2379/shard-0", "etcd key 'shard-0'"),
        ("etcds://127.0.0.1:1,[::1]:65535/jobs/é", "etcd key 'jobs/é'"),
        ("etcd://localhost:2379//rooted", "etcd key '/rooted'"),
        ("kubernetes:shard-0", "Lease 'shard-0'"),
        ("kubernetes:ranking/shard.0", "Lease 'shard.0'"),
    ],
)
def test_a_url_is_parsed_without_the_network(url, name, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    monkeypatch.delattr(socket, "getaddrinfo")
    assert open_arbiter(url).name == name


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("", "no known kind"),
        ("http://localhost:2379/key", "no known kind"),
        ("etcd:localhost:2379/key", "no known kind"),
        ("etcd://localhost/key", "not HOST:PORT"),
        ("etcd://localhost:0/key", "not HOST:PORT"),
        ("etcd://localhost:65536/key", "not HOST:PORT"),
        ("etcd://localhost:1,/key", "not HOST:PORT"),
        ("etcd://::1:2379/key", "not HOST:PORT"),
        ("etcd://localhost:2379", "key is missing"),
        ("etcd://localhost:2379/", "key is missing"),
        ("etcd://localhost:2379/key?tls=1", "the key has"),
        ("etcd://localhost:2379/key\n", "the key has"),
        ("etcd://root:secret@localhost:2379/key", "password"),
        ("kubernetes:", "the name ''"),
        ("kubernetes:Shard", "the name 'Shard'"),
        ("kubernetes:..", "the name"),
        ("kubernetes:" + "a" * 254, "the name"),
        ("kubernetes://shard", "the namespace '/'"),
        ("kubernetes:/shard", "the namespace ''"),
        ("kubernetes:a/b/c", "the namespace 'a/b'"),
    ],
)
def test_a_bad_url_is_refused_with_the_right_forms(url, cause):
    with pytest.raises(ValueError, match=f"{cause}.*use etcd://HOST:PORT") as caught:
        open_arbiter(url)
    assert "secret" not in str(caught.value)


def test_a_lease_outside_a_pod_names_the_variables(monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(ArbiterError, match="KUBERNETES_SERVICE_HOST is ''"):
        open_arbiter("kubernetes:shard").read()


@pytest.fixture(params=["etcd", "kubernetes"])
def impostor(request, tmp_path, monkeypatch):
    """A server that lets its `reply(file)` answer every request, and an arbiter that points at it."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            server.requests += 1
            with contextlib.suppress(OSError):
                server.reply(self.wfile)

        do_POST = do_PUT = do_GET

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    (tmp_path / "token").write_text("token")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = 0
        url = f"etcd://127.0.0.1:{server.server_port}/shard"
        if request.param == "kubernetes":
            url = "kubernetes:default/shard"
            server.socket = context.wrap_socket(server.socket, server_side=True)
            monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
            monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(server.server_port))
            monkeypatch.setenv("PSERVER_SERVICE_ACCOUNT_DIR", str(tmp_path))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server, open_arbiter(url)
        server.shutdown()


@pytest.mark.parametrize(
    "answer",
    [
        b"",
        b"SSH-2.0\r\n",
        b"HTTP/1.0 200 OK\r\n\r\n<html>",
        b"HTTP/1.0 200 OK\r\n\r\n[]",
        b"HTTP/1.0 200 OK\r\n\r\n{}",
        b"HTTP/1.0 404 Not Found\r\n\r\n{}",
        b"HTTP/1.0 307 Temporary Redirect\r\nLocation: /elsewhere\r\n\r\n{}",
    ],
)
def test_nonsense_is_an_error_and_is_not_asked_again(impostor, answer):
    server, arbiter = impostor
    server.reply = lambda file: file.write(answer)
    for call in (arbiter.read, lambda: arbiter.swap("1", "a")):
        with pytest.raises(ArbiterError, match=arbiter.name):
            call()
    assert server.requests == 2


def test_an_answer_that_trickles_in_meets_the_deadline(impostor):
    (server, arbiter), done = impostor, threading.Event()

    def trickle(file):
        file.write(b"HTTP/1.0 200 OK\r\n\r\n")
        while not done.wait(0.1):
            file.write(b" ")

    server.reply = trickle
    try:
        with pytest.raises(ArbiterError, match="did not answer in 2 s"):
            arbiter.read()
    finally:
        done.set()
