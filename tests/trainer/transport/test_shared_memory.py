"""The path through shared memory: that it is used, is private, and falls back."""

import os
import stat
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import pserver
from pserver_proto import shard_pb2 as pb
from pserver_proto.wire.shared_memory import HALF_BYTES, find_shared_memory
from pserver_trainer.connection import connection_of
from tests.support import column, plain_table, raw_rows, stub, wait_until

from .helpers import mappings_of


def test_shared_memory_is_used_is_private_and_goes_with_a_killed_client():
    with pserver.LocalCluster(1) as cluster:
        (pid,), shared = cluster.pids, set(os.listdir("/dev/shm"))
        with pserver.connect(cluster.addresses, shared_memory=False) as client:
            plain_table(client, height=10_000, dim=256)
            assert not mappings_of(pid)
        code = f"""
import pserver, psutil, sys
table = pserver.connect({cluster.addresses}).table("t")
table.push(range(10_000), table.pull(range(10_000)) + 1)
print(psutil.Process().memory_info().shared, flush=True)
sys.stdin.read()
"""
        with subprocess.Popen(
            [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as trainer:
            assert trainer.stdout.readline()
            status = dict(
                line.split(":") for line in Path(f"/proc/{trainer.pid}/status").read_text().splitlines()
            )
            assert int(status["RssShmem"].split()[0]) >= 20_000, (
                "both the pull and the push went through shared memory"
            )
            files = [path for path in Path(f"/proc/{pid}/fd").iterdir() if "memfd:" in os.readlink(path)]
            assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
            trainer.kill()
        wait_until(lambda: not mappings_of(pid))
        assert not {name for name in set(os.listdir("/dev/shm")) - shared if "pserver" in name}


def test_shared_memory_that_cannot_be_found_falls_back_to_tcp(shared_cluster, monkeypatch):
    offers = []

    def elsewhere(offer):
        offers.append(offer)
        return find_shared_memory(pb.Lane(pid=os.getpid(), descriptor=1, name=offer.name))

    monkeypatch.setattr("pserver_trainer.transport.link.find_shared_memory", elsewhere)
    with pserver.connect(shared_cluster(2)) as client:
        plain_table(client).push([0, 11], [[1], [2]])
        assert client.table("t").pull([0, 11])[:, 0].tolist() == [-1, -2]
        assert offers and not any(link._shared for link in connection_of(client).transport._links)


def test_what_a_shard_has_checked_cannot_be_changed_or_shrunk_under_it(shared_cluster):
    (address,), ready = shared_cluster(1), threading.Semaphore(0)
    with pserver.connect(address, mode="sync", rank=0, world_size=1) as client:
        table, member = plain_table(client), connection_of(client).session.member
        rows, payload = raw_rows([3], [[1.0]])
        identity = {
            "run": member.job.run,
            "round": member.round,
            "client": member._client,
            "attempt": member._attempt,
        }

        def requests():
            yield pb.Request(want_lane=True)
            for size in (len(payload), HALF_BYTES + 1):
                ready.acquire()
                yield pb.Request(in_lane=True, payload_size=size, part=pb.Part(rows=[rows], **identity))

        replies = stub(address).Exchange(requests())
        offer = next(replies).lane
        shared = find_shared_memory(offer)
        shared.requests[: len(payload)] = np.frombuffer(payload, np.uint8)
        ready.release()
        assert next(replies).round.HasField("ready")
        shared.requests[: len(payload)] = 0xFF
        with pytest.raises(PermissionError):
            os.truncate(f"/proc/{offer.pid}/fd/{offer.descriptor}", 0)
        ready.release()
        assert "none so large" in next(replies).failure.message
        assert column(table) == [0, 0, 0, -1] + [0] * 8
