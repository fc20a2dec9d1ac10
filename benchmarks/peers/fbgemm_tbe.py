"""In-process FBGEMM SplitTableBatchedEmbeddingBagsCodegen with EXACT_ADAGRAD on the CPU; no network."""

import json
from harness import DIM, HEIGHT, N, make_data, measure
from workloads import ACC0, LR

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    ComputeDevice,
    EmbeddingLocation,
    SplitTableBatchedEmbeddingBagsCodegen,
)

torch.set_num_threads(2)
table = SplitTableBatchedEmbeddingBagsCodegen(
    [(HEIGHT, DIM, EmbeddingLocation.HOST, ComputeDevice.CPU)],
    optimizer=EmbOptimType.EXACT_ADAGRAD,
    learning_rate=LR,
    eps=1e-10,
)
table.init_embedding_weights_uniform(-0.01, 0.01)
table.split_optimizer_states()[0][0].fill_(ACC0)
offsets = torch.arange(N + 1)  # bags of one id each
batches, grad = make_data()


def step(ids):
    rows = table(torch.from_numpy(ids), offsets)
    rows.backward(torch.from_numpy(grad))
    return rows.detach().numpy()


print(json.dumps(measure("fbgemm", step, [], batches, grad)))
