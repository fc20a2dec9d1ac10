"""PaddlePaddle fleet parameter server (brpc, MemorySparseTable), 1 trainer and 2 servers.
--mode async (default: pushes are merged and not waited for, so read mean_ms) or flush"""

import os
import numpy as np
from harness import DIM, HEIGHT, N, args, make_data, measure, with_servers
from workloads import ACC0, LR

args.mode = args.mode or "async"


def build():
    os.environ.update(
        PADDLE_PSERVERS_IP_PORT_LIST="127.0.0.1:29610,127.0.0.1:29611",
        PADDLE_TRAINERS_NUM="1",
        PADDLE_TRAINER_ENDPOINTS="127.0.0.1:29620",
        PADDLE_TRAINER_ID="0",
        POD_IP="127.0.0.1",
        TRAINING_ROLE="TRAINER" if args.shard is None else "PSERVER",
        PADDLE_PORT=str(29610 + (args.shard or 0)),
        OMP_NUM_THREADS="1",
    )
    import paddle
    from paddle.distributed import fleet

    paddle.enable_static()
    fleet.init()
    ids = paddle.static.data("ids", [-1, 1], "int64")
    rows = paddle.static.nn.sparse_embedding(ids, [HEIGHT, DIM], param_attr=paddle.ParamAttr(name="emb"))
    strategy = fleet.DistributedStrategy()
    strategy.a_sync = args.mode != "sync"
    strategy.fleet_desc_configs = {
        "use_cvm": False,
        "emb": {
            "sparse_optimizer": "std_adagrad",
            "sparse_learning_rate": LR,
            "sparse_initial_g2sum": ACC0,
            "sparse_embedx_dim": DIM - 1,
            "sparse_embedx_threshold": 0,
            "sparse_initial_range": 0,
            "sparse_shard_num": 2,
        },
    }
    table = strategy.strategy.downpour_table_param[0]
    table.accessor.fea_dim = DIM + 2  # fleet_desc_configs sets a value that fleet then rejects
    fleet.distributed_optimizer(paddle.optimizer.SGD(LR), strategy).minimize(paddle.sum(rows))
    return paddle, fleet, rows


def paddle_rule(g, count, steps):
    """Paddle's 'std_adagrad': gradient times batch size over duplicate count; accumulator read before it is updated;
    a new row's first push reaches only column 0."""
    g = g * N / count
    moves = [-LR * g * np.sqrt(ACC0 / (ACC0 + k * g * g)) for k in range(steps)]
    return np.where(np.arange(DIM) == 0, sum(moves), sum(moves[:-1]))


def trainer(pids):
    paddle, fleet, rows = build()
    exe = paddle.static.Executor(paddle.CPUPlace())
    exe.run(paddle.static.default_startup_program())
    fleet.init_worker()
    program = paddle.static.default_main_program()
    for i, op in reversed(
        list(enumerate(program.global_block().ops))
    ):  # drop the dummy loss, feed the gradient
        if op.type in ("reduce_sum", "reduce_sum_grad"):
            program.global_block()._remove_op(i)
    flush = fleet.fleet._runtime_handle._worker.client_flush  # private; sleeps in 100 ms units
    batches, grad = make_data()
    grad /= N  # Paddle multiplies it by the batch size

    def step(ids):
        (out,) = exe.run(
            program,
            feed={"ids": ids[:, None], rows.name + "@GRAD": grad},
            fetch_list=[rows],
            use_program_cache=True,
        )
        if args.mode == "flush":
            flush()
        return out.reshape(N, DIM)

    return measure(f"paddle-{args.mode}", step, pids, batches, grad, flush, paddle_rule)


if args.shard is None:
    with_servers(trainer)
fleet = build()[1]
fleet.init_server()
fleet.run_server()
