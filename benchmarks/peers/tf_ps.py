"""TensorFlow ps tasks over gRPC, row-partitioned variable, 1 trainer and 2 servers.
--mode tuned (default: ids merged on the trainer) or stock (embedding_lookup)"""

import os
from harness import DIM, HEIGHT, N, args, make_data, measure, with_servers
from workloads import ACC0, LR

args.mode = args.mode or "tuned"
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"
import tensorflow.compat.v1 as tf

tf.disable_eager_execution()
CLUSTER = tf.train.ClusterSpec({"ps": ["127.0.0.1:29630", "127.0.0.1:29631"], "worker": ["127.0.0.1:29632"]})
CONFIG = tf.ConfigProto(intra_op_parallelism_threads=0)


def trainer(pids):
    server = tf.distribute.Server(CLUSTER, "worker", 0, config=CONFIG)
    batches, grad = make_data()
    tables, accs = [], []
    for s in range(2):
        with tf.device(f"/job:ps/task:{s}"):
            tables.append(tf.Variable(tf.random.uniform([HEIGHT // 2, DIM], -0.01, 0.01)))
            if args.mode == "tuned":
                accs.append(tf.Variable(tf.fill([HEIGHT // 2, DIM], ACC0)))
    with tf.device("/job:worker/task:0"):
        ids, g = tf.placeholder(tf.int64, [N]), tf.placeholder(tf.float32, [N, DIM])
        if args.mode == "stock":
            rows = tf.nn.embedding_lookup(tables, ids, partition_strategy="mod")
            with tf.control_dependencies([rows]):
                after_pull = tf.identity(g)
            grads = tf.gradients(rows, tables, after_pull)
            push = tf.train.AdagradOptimizer(LR, ACC0).apply_gradients(zip(grads, tables, strict=False))
        else:
            unique, inverse = tf.unique(ids)
            owner = tf.cast(unique % 2, tf.int32)
            local = tf.dynamic_partition(unique // 2, owner, 2)
            place = tf.dynamic_partition(tf.range(tf.size(unique)), owner, 2)
            slot = tf.gather(tf.invert_permutation(tf.concat(place, 0)), inverse)  # position in shard order
            pulled = []
            for s in range(2):
                with tf.device(tables[s].device):
                    pulled.append(tf.gather(tables[s], local[s]))
            rows = tf.gather(tf.concat(pulled, 0), slot)
            with tf.control_dependencies([rows]):
                summed = tf.split(
                    tf.unsorted_segment_sum(g, slot, tf.size(unique)), [tf.size(p) for p in place]
                )
            push = []
            for s in range(2):
                with tf.device(tables[s].device):
                    push.append(
                        tf.raw_ops.ResourceSparseApplyAdagrad(
                            var=tables[s].handle,
                            accum=accs[s].handle,
                            lr=LR,
                            grad=summed[s],
                            indices=local[s],
                        )
                    )
    session = tf.Session(server.target, config=CONFIG)
    session.run(tf.global_variables_initializer())
    run = session.make_callable([rows, tf.group(push)], [ids, g])  # one graph run: pull, then push
    return measure(f"tf-{args.mode}", lambda batch: run(batch, grad)[0], pids, batches, grad)


if args.shard is None:
    with_servers(trainer)
tf.distribute.Server(CLUSTER, "ps", args.shard, config=CONFIG).join()
