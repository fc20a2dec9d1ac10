import os
import subprocess

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import pserver
from pserver.cli import main
from pserver.launch.processes import PSERVER
from pserver.shard.net.access import Access
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.grpc_options import CLIENT_OPTIONS
from tests.paths import SERVE, SHARED_MEMORY, RawClient
from tests.support import column, command, plain_table, stub

WRITE, READ = "write-secret", "read-secret"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    (folder / "write").write_text(f"{WRITE}\n")
    (folder / "read").write_bytes(f"\ufeff{READ}\r\n".encode())
    flags = [*SERVE, f"--token-file={folder / 'write'}", f"--read-token-file={folder / 'read'}"]
    with pserver.LocalCluster(2, serve_args=flags) as cluster:
        yield cluster.addresses


@pytest.mark.parametrize("token", [None, "wrong-secret", WRITE[:-1]])
def test_a_missing_or_wrong_token_is_refused_at_once_and_never_shown(guarded, path, token):
    with pytest.raises(pserver.AccessDenied, match="token is missing or wrong") as caught:
        path.connect(guarded, token=token, timeout=1000)
    assert "secre" not in str(caught.value)


def test_every_method_but_health_needs_a_token(guarded):
    channel, shard = grpc.insecure_channel(guarded[0], CLIENT_OPTIONS), stub(guarded[0])
    reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
    for call in (
        lambda: shard.Call(pb.Request()),
        lambda: shard.Lookup(pb.LookupRequest()),
        lambda: next(shard.Exchange(iter([pb.Request()]))),
        lambda: next(reflect(iter([reflection_pb2.ServerReflectionRequest(list_services="")]))),
    ):
        with pytest.raises(grpc.RpcError) as caught:
            call()
        assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING


def test_a_read_only_token_reads_and_saves_but_changes_nothing(guarded, path, monkeypatch, tmp_path):
    monkeypatch.setenv("PSERVER_TOKEN", READ)
    with (
        path.connect(guarded, token=WRITE, mode="sync") as writer,
        path.connect(guarded, mode="read") as reader,
    ):
        table = plain_table(writer)
        table.push([0, 11], [[1], [1]])
        assert reader.table("t").pull([0, 11]).tolist() == [[-1], [-1]], (
            "it finishes a step that all shards offer"
        )
        table.push([0, 11], [[1], [1]])
        table.pull([0])
        assert reader.table("t").pull([0, 11]).tolist() == [[-2], [-2]], "and one that a shard has applied"
        reader.save(tmp_path)
        assert reader.table("t").top_k([-1], 3)[0].tolist() == [0, 11, 1]
        changes = reader.table("t").changes()
        assert sum(len(ids) for ids, _, _ in changes) == 12
        table.push([5], [[1]])
        assert [ids.tolist() for ids, _, _ in reader.table("t").changes(changes.cursor)] == [[5]]
    with path.connect(guarded) as client:
        for attempt in (
            lambda: client.table("t").push([0], [[1]]),
            lambda: client.drop_table("t"),
            lambda: plain_table(client, "u"),
            lambda: client.load(tmp_path),
        ):
            with pytest.raises(pserver.PServerError, match="read-only"):
                attempt()
        assert column(client.table("t"))[0] == -2 and path.is_used_by(client)
    with pserver.connect(guarded, token=WRITE) as writer:
        writer.drop_table("t")


def test_a_ticket_carries_the_role_of_the_token_that_got_it(guarded, path):
    for token, denied in ((READ, True), (WRITE, False)):
        with RawClient(guarded[0], token).take(path) as raw:
            raw.send(pb.Request(register=pb.Register(writer=1)))
            assert (raw.receive().failure.code == pb.Failure.DENIED) == denied
    with pytest.raises(grpc.RpcError, match="token is missing"):
        RawClient(guarded[0], "wrong-secret")


def test_a_read_only_token_cannot_forge_a_commit(guarded):
    metadata = [("authorization", f"Bearer {READ}")]
    with pserver.connect(guarded, token=WRITE, mode="sync") as writer:
        table = plain_table(writer, "forged")
        table.push([0], [[1]])
        offers = [stub(address).Call(pb.Request(), metadata=metadata).round.ready for address in guarded]
        for change in (
            {},
            {"evidence": offers[:1] * 2},
            {"evidence": offers, "refusal": "no"},
            {"evidence": offers, "step": 9},
        ):
            commit = pb.Commit(**change)
            commit.MergeFrom(offers[0])
            commit.step = change.get("step", commit.step)
            assert (
                stub(guarded[0]).Call(pb.Request(commit=commit), metadata=metadata).failure.code
                == pb.Failure.DENIED
            )
        assert column(table)[0] == -1


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder, ours, theirs = tmp_path_factory.mktemp("keys"), trustme.CA(), trustme.CA()
    ours.cert_pem.write_to_path(folder / "ca")
    theirs.cert_pem.write_to_path(folder / "other-ca")
    for name, authority in (("shard", ours), ("client", ours), ("stranger", theirs)):
        authority.issue_cert("127.0.0.1", "shards.test").private_key_and_cert_chain_pem.write_to_path(
            folder / name
        )
    return folder


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_admits_only_the_right_peers(keys, mutual, monkeypatch):
    flags = [
        f"--tls-cert={keys / 'shard'}",
        f"--tls-key={keys / 'shard'}",
        *[f"--tls-client-ca={keys / 'ca'}"] * mutual,
    ]
    mine = {"cert": keys / "client", "key": keys / "client"} if mutual else {}
    refused = [
        None,
        pserver.TLS(keys / "other-ca", **mine),
        pserver.TLS(keys / "ca", **mine, server_name="other.test"),
    ]
    if mutual:
        refused += [pserver.TLS(keys / "ca"), pserver.TLS(keys / "ca", keys / "stranger", keys / "stranger")]
    with pserver.LocalCluster(1, serve_args=flags) as cluster:
        with SHARED_MEMORY.connect(
            cluster.addresses, tls=pserver.TLS(keys / "ca", **mine, server_name="shards.test")
        ) as client:
            plain_table(client).push([0], [[1]])
        for tls in refused:
            with pytest.raises(pserver.ShardUnavailable):
                pserver.connect(cluster.addresses, tls=tls, timeout=0.5)
        for name, file in (("CA", "ca"), ("CLIENT_CERT", "client"), ("CLIENT_KEY", "client")):
            monkeypatch.setenv(f"PSERVER_TLS_{name}", str(keys / file))
        with pserver.connect(cluster.addresses) as client:
            assert column(client.table("t"))[0] == -1


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        (["--listen=0.0.0.0:0"], {}, "or pass --insecure"),
        (["--token-file=missing"], {}, "'missing' cannot be read"),
        (["--tls-cert=x"], {}, "needs both"),
        (["--tls-cert=x", "--tls-key=x", "--direct-port=0"], {}, "--direct-port is not encrypted"),
        ([], {"PSERVER_TOKEN": "two secret words"}, "visible ASCII"),
        ([], {"PSERVER_READ_TOKEN": "secret"}, "needs a different read-write token"),
        ([], {"PSERVER_FSYNC": "maybe"}, "PSERVER_FSYNC is 'maybe'"),
        (["--shard=2", "--shards=2"], {}, "--shard is 2"),
    ],
)
def test_unsafe_or_broken_settings_stop_the_shard_in_one_line(flags, variables, message):
    done = command("serve", "--listen=127.0.0.1:0", *flags, env=os.environ | variables)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr and "secret" not in done.stderr


def test_insecure_allows_listening_beyond_loopback():
    with subprocess.Popen(
        [*PSERVER, "serve", "--listen=0.0.0.0:0", "--insecure"], stdout=subprocess.PIPE
    ) as shard:
        line = shard.stdout.readline()
        shard.terminate()
    assert b"listening on 0.0.0.0:" in line


def test_a_readers_lease_is_marked_as_such_and_status_shows_it(guarded, monkeypatch, capsys):
    monkeypatch.setenv("PSERVER_TOKEN", READ)
    shard, as_reader = stub(guarded[0]), [("authorization", f"Bearer {READ}")]
    for seconds, lines in ((600, 1), (0, 0)):
        shard.Call(pb.Request(pin=pb.Pin(lease=77, seconds=seconds)), metadata=as_reader)
        assert main(["status", "--addresses", ",".join(guarded)]) == 0
        assert capsys.readouterr().out.count("writes are held") == lines
    request = pb.Request(pin=pb.Pin(lease=1, by_reader=False))
    Access(0, 1, WRITE, READ).check_read(request, for_readers=True)
    assert request.pin.by_reader
