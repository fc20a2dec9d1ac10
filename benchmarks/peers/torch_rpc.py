"""torch.distributed.rpc (TensorPipe) with hand-written shards, 1 trainer and 2 servers.
--mode tcp (default) or default (same-host shared-memory channels)"""

import os
from harness import DIM, HEIGHT, args, make_data, measure, with_servers
from workloads import ACC0, LR

args.mode = args.mode or "tcp"
os.environ.update(GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
import torch
from torch.distributed import rpc

torch.set_num_threads(1)


def join(name, rank):
    tcp = {"_transports": ["uv"], "_channels": ["basic"]} if args.mode == "tcp" else {}
    rpc.init_rpc(
        name,
        rank=rank,
        world_size=3,
        rpc_backend_options=rpc.TensorPipeRpcBackendOptions(
            init_method="tcp://127.0.0.1:29640", num_worker_threads=2, **tcp
        ),
    )


def pull(ids):
    return table.index_select(0, ids)


def push(ids, g):  # ids are already coalesced
    a = acc.index_select(0, ids).addcmul_(g, g)
    acc.index_copy_(0, ids, a)
    table.index_copy_(0, ids, table.index_select(0, ids).addcdiv_(g, a.sqrt_(), value=-LR))


def trainer(pids):
    join("trainer", 0)
    batches, grad = make_data()
    g, half = torch.from_numpy(grad), HEIGHT // 2

    def step(ids):
        unique, inverse = torch.unique(torch.from_numpy(ids), return_inverse=True)
        cut = int(torch.searchsorted(unique, half))
        local = unique[:cut].clone(), unique[cut:] - half
        pulled = [rpc.rpc_async(s + 1, pull, (local[s],)) for s in range(2)]
        rows = torch.cat([f.wait() for f in pulled]).index_select(0, inverse)
        summed = torch.zeros(len(unique), DIM).index_add_(0, inverse, g).tensor_split([cut])
        for f in [rpc.rpc_async(s + 1, push, (local[s], summed[s].clone())) for s in range(2)]:
            f.wait()  # clone: a view would send its whole storage
        return rows.numpy()

    return measure(f"torch-rpc-{args.mode}", step, pids, batches, grad)


if args.shard is None:
    with_servers(trainer)
table, acc = torch.empty(HEIGHT // 2, DIM).uniform_(-0.01, 0.01), torch.full((HEIGHT // 2, DIM), ACC0)
join(f"ps{args.shard}", args.shard + 1)
rpc.shutdown()
