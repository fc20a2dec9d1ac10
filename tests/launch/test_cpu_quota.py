"""Shards and trainers share out a container's CPU quota, and not its host's cores."""

import functools

import pytest

from pserver.launch.job import rank_environment
from pserver.shard.config import Config
from pserver.shard.cpu_limit import usable_cores

V1 = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "800000 100000"}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/pod/one", {"pod/cpu.max": "250000 100000", "pod/one/cpu.max": "600000 100000"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/unseen\n0::/", V1 | {"cpu/cpu.cfs_quota_us": "400000"}, 4),
        ("2:cpu:/", V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 64),
        ("", {}, 64),
    ],
)
def test_threads_follow_the_quota(tmp_path, monkeypatch, membership, files, cores):
    for name, text in {"self": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and f"{text}\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    in_container = functools.partial(usable_cores, tmp_path, tmp_path / "self")
    for module in ("pserver.shard.config", "pserver.launch.job"):
        monkeypatch.setattr(f"{module}.usable_cores", in_container)
    half = max(1, cores // 2)
    assert in_container() == cores
    assert Config(0, 1, "0.0.0.0:0").kernel_threads(loopback=False) == min(half, 8)
    assert rank_environment({}, 0, 2)["OMP_NUM_THREADS"] == str(half)
