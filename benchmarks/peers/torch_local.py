"""In-process torch.nn.Embedding(sparse=True) + torch.optim.Adagrad; no network."""

import json
from harness import DIM, HEIGHT, make_data, measure
from workloads import ACC0, LR

import torch

torch.set_num_threads(2)
table = torch.nn.Embedding(HEIGHT, DIM, sparse=True)
optimizer = torch.optim.Adagrad(table.parameters(), lr=LR, initial_accumulator_value=ACC0)
batches, grad = make_data()


def step(ids):
    optimizer.zero_grad()
    rows = table(torch.from_numpy(ids))
    rows.backward(torch.from_numpy(grad))
    optimizer.step()
    return rows.detach().numpy()


print(json.dumps(measure("torch-local", step, [], batches, grad)))
