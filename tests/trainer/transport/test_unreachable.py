"""When a client gives up on shards that it cannot reach, and what it says."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
import trustme

import pserver
from pserver.cli import main
from pserver_proto import shard_pb2 as pb
from pserver_trainer.protocol.shards import Message
from pserver_trainer.transport import diagnosis, driver, link
from pserver_trainer.transport.credentials import Credentials
from pserver_trainer.transport.diagnosis import diagnose
from pserver_trainer.transport.offers import Wishes
from tests.support import free_address


class Clock:
    """Time that passes only while a link pauses, and that reaches every link as the watchdog's does."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        self.links = []
        monkeypatch.setattr(link, "time", self)
        monkeypatch.setattr(driver, "time", SimpleNamespace(monotonic=lambda: 0.0))
        monkeypatch.setattr(driver, "Link", self._new_link)

    def _new_link(self, *arguments, **options):
        self.links.append(link.Link(*arguments, **options))
        return self.links[-1]

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        for each in self.links:
            each.tick(seconds)


@pytest.mark.parametrize("absent", [1, 2, 4, 8])
def test_the_timeout_does_not_grow_with_the_number_of_absent_shards(monkeypatch, absent):
    clock = Clock(monkeypatch)
    with pytest.raises(pserver.ShardUnavailable, match="has not answered for 2 s: connection refused"):
        pserver.connect([free_address() for _ in range(absent)], timeout=2)
    assert 2 <= clock.now <= 2.25


def test_a_shard_that_came_back_while_another_was_waited_for_is_tried_again(monkeypatch, shared_cluster):
    clock, addresses = Clock(monkeypatch), [free_address()] * 2 + shared_cluster(1)
    credentials = SimpleNamespace(
        metadata=(), channel=lambda _, **__: Credentials().channel(addresses.pop(0))
    )
    returning = driver.Link("shard 1", "any:1", credentials, Wishes(shared_memory=False))
    returning.start(Message(pb.Request(describe=pb.Describe())), 2)
    returning.advance()
    clock.sleep(100)
    while not (answer := returning.advance()):
        pass
    returning.close()
    assert answer.reply.HasField("info") and not addresses


@pytest.mark.parametrize("shard_has_tls", [False, True])
def test_tls_on_one_side_only_is_named(tmp_path, monkeypatch, capsys, shared_cluster, shard_has_tls):
    authority = trustme.CA()
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
    secure = grpc.server(ThreadPoolExecutor(1))
    port = secure.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)]))
    if shard_has_tls:
        address, cause = f"127.0.0.1:{port}", "it uses TLS, but this client does not; set PSERVER_TLS_CA"
    else:
        address, cause = shared_cluster(1)[0], "it does not use TLS, but this client does"
        authority.cert_pem.write_to_path(tmp_path / "ca")
        monkeypatch.setenv("PSERVER_TLS_CA", str(tmp_path / "ca"))
    Clock(monkeypatch)
    monkeypatch.setattr(diagnosis, "_PATIENCE_SECONDS", 30)
    secure.start()
    try:
        with pytest.raises(pserver.ShardUnavailable, match=cause):
            pserver.connect(address, timeout=0.1)
        for words in (["status", f"--addresses={address}"], ["health", address]):
            assert main(words) == 1
            assert cause in "".join(capsys.readouterr())
    finally:
        secure.stop(None).wait()


def test_a_certificate_that_is_refused_is_named(tmp_path, monkeypatch):
    authority, ca = trustme.CA(), tmp_path / "ca"
    authority.cert_pem.write_to_path(ca)
    pem = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes()
    secure = grpc.server(ThreadPoolExecutor(1))
    address = f"127.0.0.1:{secure.add_secure_port('127.0.0.1:0', grpc.ssl_server_credentials([(pem, pem)]))}"
    Clock(monkeypatch)
    monkeypatch.setattr(diagnosis, "_PATIENCE_SECONDS", 30)
    secure.start()
    try:
        with pytest.raises(pserver.ShardUnavailable, match=r"not signed by a public .*pserver.TLS\(ca="):
            pserver.connect(address, tls=True, timeout=0.1)
        assert "is not for 'other'" in diagnose(address, tls=pserver.TLS(ca, server_name="other"))
        assert diagnose(address, tls=pserver.TLS(ca)) is None
    finally:
        secure.stop(None).wait()


@pytest.mark.parametrize("tls", [None, pserver.TLS()])
def test_another_kind_of_server_is_not_blamed_on_tls(tls):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        cause = pool.submit(diagnose, f"127.0.0.1:{listener.getsockname()[1]}", tls=tls)
        with listener.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            assert cause.result() is None


def test_a_name_server_that_is_silent_does_not_hold_up_the_error(monkeypatch):
    asked, released = threading.Event(), threading.Event()

    def silent(*_):
        asked.set()
        released.wait(60)
        raise OSError("no answer")

    monkeypatch.setattr(diagnosis, "_PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr("socket.getaddrinfo", silent)
    assert diagnosis.diagnose("localhost:1", tls=None) is None
    assert asked.wait(10) and any(thread.name == "pserver-probe" for thread in threading.enumerate())
    released.set()
