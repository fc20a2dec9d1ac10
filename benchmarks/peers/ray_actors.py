"""Two Ray actors holding numpy shards, driven by one trainer."""

import json
import os
import numpy as np
import psutil
from harness import DIM, HEIGHT, make_data, measure
from workloads import ACC0, LR

import pathlib
import tempfile

home = tempfile.TemporaryDirectory(prefix="ray")
# Without this file Ray asks cloud metadata addresses at start, even with usage stats and the dashboard off.
pathlib.Path(home.name, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
# Without the CLUSTER switch Ray replaces 127.0.0.1 by the address it would use to reach 8.8.8.8.
os.environ.update(HOME=home.name, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
import ray


@ray.remote(num_cpus=1)
class Shard:
    def __init__(self):
        self.table = np.random.default_rng().random((HEIGHT // 2, DIM), dtype=np.float32)
        self.acc = np.full_like(self.table, ACC0)

    def pid(self):
        return os.getpid()

    def pull(self, ids):
        return self.table.take(ids, 0)

    def push(self, ids, g):  # ids are already coalesced
        self.acc[ids] = a = self.acc.take(ids, 0) + g * g
        self.table[ids] = self.table.take(ids, 0) - LR * g / np.sqrt(a)


def step(ids):
    unique, inverse = np.unique(ids, return_inverse=True)
    cut = np.searchsorted(unique, HEIGHT // 2)
    local = unique[:cut], unique[cut:] - HEIGHT // 2
    rows = np.concatenate(ray.get([s.pull.remote(i) for s, i in zip(shards, local, strict=False)])).take(
        inverse, 0
    )
    summed = np.zeros((len(unique), DIM), np.float32)
    np.add.at(
        summed.ravel(), (inverse[:, None] * DIM + np.arange(DIM)).ravel(), grad.ravel()
    )  # 1-D: the fast path
    ray.get([s.push.remote(i, g) for s, i, g in zip(shards, local, np.split(summed, [cut]), strict=False)])
    return rows


ray.init(
    address="local",
    _node_ip_address="127.0.0.1",
    include_dashboard=False,
    num_cpus=2,
    object_store_memory=1 << 30,
    _temp_dir=home.name,
)
try:
    shards = [Shard.remote() for _ in range(2)]
    batches, grad = make_data()
    result = measure("ray", step, ray.get([s.pid.remote() for s in shards]), batches, grad)
    result["processes"] = len(psutil.Process().children(recursive=True))
finally:
    ray.shutdown()
print(json.dumps(result))
