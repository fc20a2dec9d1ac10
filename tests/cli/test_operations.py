import json
import os
import re
import shutil
import signal
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import pserver
from pserver.cli import main
from pserver.launch.processes import PSERVER
from pserver_proto.limits import size_text
from pserver_proto.wire.grpc_options import CLIENT_OPTIONS
from tests.support import column, free_address, plain_table, run_ranks, wait_until

ROOT = Path(__file__).parents[2]
ODD_NAME = '../../é "x" \\ {a="b"} %s'


def scrape(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/metrics"
    ) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_count_what_happened_and_names_stay_text(tmp_path):
    address = free_address()
    flags = [f"--metrics={address}", "--log-limit=1K"]
    with pserver.LocalCluster(1, data_dir=tmp_path / "a/b/data", serve_args=flags) as cluster:

        def rank(client):
            table = plain_table(client, ODD_NAME, height=None, dim=4)
            if client.rank:
                wait_until(lambda: ("pserver_rank_wait_seconds_total", "0") in scrape(address))
            table.push([client.rank], [[1] * 4])
            with pytest.raises(pserver.StepRefused):
                table.push([0], [[float("nan")] * 4])
            table.pull([1, 2, 3])

        run_ranks(cluster.addresses, 2, rank, job=ODD_NAME)
        wait_until(lambda: list(tmp_path.rglob("*.safetensors")))
        found = scrape(address)
    assert found["pserver_table_rows", ODD_NAME] == found["pserver_step",] == 2
    assert found["pserver_operation_seconds_count", "pull"] == 2
    assert found["pserver_sent_bytes_total", "pull", ODD_NAME] == 2 * 3 * 16
    assert found["pserver_sent_rows_total", "pull", ODD_NAME] == 2 * 3
    assert found["pserver_received_rows_total", "part", ODD_NAME] == 2
    assert found["pserver_received_bytes_total", "part", ODD_NAME] == 2 * (8 + 16)
    assert found["pserver_refusals_total", "veto"] == 1
    assert found["pserver_rank_wait_seconds_total", "1"] > 0 and found["pserver_log_bytes",] > 0
    assert all("shard-0" in path.parts for path in tmp_path.rglob("*") if path.is_file())

    dashboard = json.loads((ROOT / "deploy/grafana/pserver.json").read_text())
    queries = " ".join(target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    served = {key[0] for key in found}
    assert set() < set(re.findall(r"pserver_\w+", queries)) <= served
    manual = (ROOT / "docs/operations.md").read_text()
    assert all(
        re.sub("_(bucket|count|sum)$", "", name) in manual for name in served if name.startswith("pserver_")
    )


def test_status_shows_tables_skew_the_step_and_who_is_awaited(shared_cluster, capsys):
    addresses = shared_cluster(2)

    def status(*flags, code=0, listed=addresses):
        assert main(["status", "--addresses", ",".join(listed), *flags]) == code
        return capsys.readouterr().out

    with (
        pserver.connect(addresses, mode="sync", job="j", rank=0, world_size=2) as client,
        ThreadPoolExecutor() as pool,
    ):
        table = plain_table(client, sections=[9, 3])
        pushing = pool.submit(table.push, [0], [[1]])
        wait_until(lambda: json.loads(status("--json"))["job"]["waiting_for"] == [1])
        assert "job 'j': 2 ranks, step 0, waiting for rank 1" in status()
        pserver.connect(addresses, mode="sync", job="j", rank=1, world_size=2).close()
        pushing.result()
        report = json.loads(status("--json"))
    assert (report["job"]["step"], report["tables"][0]["rows_by_shard"], report["tables"][0]["skew"]) == (
        1,
        [9, 3],
        1.5,
    )
    down = json.loads(status("--json", code=1, listed=[addresses[0], free_address()]))
    assert [shard["problem"] is None for shard in down["shards"]] == [True, False]
    assert "it is shard 1 of 2" in status(code=1, listed=addresses[::-1])


def test_status_shows_the_room_of_a_shard_that_fills(capsys):
    with pserver.LocalCluster(1, serve_args=["--max-memory=2M"]) as cluster:

        def room():
            for flags in ([], ["--json"]):
                assert main(["status", "--addresses", *cluster.addresses, *flags]) == 0
            heading, row, *_, report = capsys.readouterr().out.splitlines()
            cell = row[heading.index("room") : heading.index("state")].strip()
            return cell, json.loads(report)["shards"][0]["room"]

        assert room() == ("-", None)
        with pserver.connect(cluster.addresses) as client:
            table = plain_table(client, height=None, dim=256)
            _, at_first = room()
            with pytest.raises(pserver.OutOfSpace):
                for start in range(0, 4096, 64):
                    table.assign(list(range(start, start + 64)), [[1] * 256] * 64)
            cell, left = room()
    assert cell == size_text(left) and left < at_first / 4


def test_watch_repeats_until_it_is_stopped(shared_cluster):
    watch = [*PSERVER, "status", "--watch", "--json", "--addresses", *shared_cluster(1)]
    with subprocess.Popen(watch, stdout=subprocess.PIPE) as process:
        reports = [json.loads(process.stdout.readline()) for _ in range(2)]
        process.terminate()
    assert [len(report["shards"]) for report in reports] == [1, 1]


def test_a_recovering_shard_is_alive_but_not_serving_and_logs_json(tmp_path):
    with pserver.LocalCluster(1, data_dir=tmp_path, serve_args=["--log-limit=1"]) as cluster:
        with pserver.connect(cluster.addresses) as client:
            plain_table(client).push([0], [[1]])
        wait_until(lambda: list(tmp_path.glob("shard-0/snapshot-????????/*.safetensors")))
    # A pipe in the place of a part holds the recovery until the test feeds it.
    part = max(tmp_path.glob("shard-0/snapshot-????????/*.safetensors"))
    data, address = part.read_bytes(), free_address()
    part.unlink()
    os.mkfifo(part)
    flags = [f"--listen={address}", f"--data-dir={tmp_path / 'shard-0'}", "--log-format=json"]
    with subprocess.Popen(
        [*PSERVER, "serve", *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as shard:
        try:
            with part.open("wb") as pipe:
                check = health_pb2_grpc.HealthStub(grpc.insecure_channel(address, CLIENT_OPTIONS)).Check
                states = [
                    check(health_pb2.HealthCheckRequest(service=name)).status for name in ("", "liveness")
                ]
                assert states == [
                    health_pb2.HealthCheckResponse.NOT_SERVING,
                    health_pb2.HealthCheckResponse.SERVING,
                ]
                assert main(["health", address]) == 1
                with pytest.raises(pserver.StepTimeout, match="reading its snapshot"):
                    pserver.connect(address, timeout=30, step_timeout=1)
                pipe.write(data)
            shard.stdout.readline()
            assert main(["health", address]) == 0
            with pserver.connect(address) as client:
                assert column(client.table("t"))[0] == -1
        finally:
            shard.send_signal(signal.SIGTERM)
        (entry,) = map(json.loads, shard.stderr)
    assert (entry["shard"], entry["level"]) == (0, "INFO") and entry["message"].startswith("recovered")


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_the_manuals_grpcurl_commands_work(shared_cluster):
    (address,) = shared_cluster(1)
    with pserver.connect(address) as client:
        plain_table(client, "items", height=100, dim=2).push([7], [[1, 2]])
    lines = [
        line for line in (ROOT / "docs/operations.md").read_text().splitlines() if line.startswith("grpcurl")
    ]
    listing, row = (
        json.loads(subprocess.check_output(line.replace("127.0.0.1:7100", address), shell=True))
        for line in lines
    )
    assert listing["info"]["tables"][0]["spec"]["name"] == "items"
    assert row["rows"] == [{"id": "7", "values": [-1, -2]}]
