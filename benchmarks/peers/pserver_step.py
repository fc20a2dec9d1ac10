"""pserver with 1 trainer and 2 shards, every check on.
--mode tcp (default: shared_memory=False) or default"""

from harness import DIM, HEIGHT, args, make_data, measure
from workloads import ACC0, LR

import json

import pserver

mode = args.mode or "tcp"
with (
    pserver.LocalCluster(2) as cluster,
    pserver.connect(cluster.addresses, shared_memory=mode != "tcp") as client,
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

    print(json.dumps(measure(f"pserver-{mode}", step, cluster.pids, batches, grad)))
