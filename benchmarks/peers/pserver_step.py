"""pserver with 1 trainer and 2 shards, every check on.
--mode grpc (the default), direct or shared-memory"""

from harness import DIM, HEIGHT, args, make_data, measure
from workloads import ACC0, LR

import json

import pserver

mode = args.mode or "grpc"
with (
    pserver.LocalCluster(2, serve_args=["--direct-port=0"] if mode == "direct" else []) as cluster,
    pserver.connect(cluster.addresses, shared_memory=mode == "shared-memory") as client,
):
    optimizer = pserver.Adagrad(LR, initial_accumulator_value=ACC0)
    table = client.table(
        "bench", height=HEIGHT, dim=DIM, optimizer=optimizer, init=pserver.Uniform(-0.01, 0.01)
    )
    batches, grad = make_data()

    def step(ids):
        rows = table.pull(ids)
        table.push(ids, grad)
        return rows

    result = measure(f"pserver-{mode}", step, cluster.pids, batches, grad)
    assert client.stats()["transports"] == [mode, mode]
    print(json.dumps(result))
