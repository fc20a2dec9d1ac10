"""The workloads that every benchmark shares. One step pulls a batch of rows and pushes their gradient."""

import numpy as np

# Height, width and ids per step.
WORKLOADS = {"ctr": (4_000_000, 16, 106_496), "wide": (1_000_000, 128, 16_384), "small": (1_000_000, 64, 256)}
LR, ACC0 = 0.05, 0.1


def make_batches(workload, *, height=None, count=None, batches=64, seed=0):
    """Batches of ids, Zipf for `ctr` and uniform for the others, and one gradient."""
    default_height, dim, default_count = WORKLOADS[workload]
    height, count, rng = height or default_height, count or default_count, np.random.default_rng(seed)
    if workload == "ctr":
        perm = rng.permutation(height)
        ids = [perm[(rng.zipf(1.1, count) - 1) % height] for _ in range(batches)]
    else:
        ids = [rng.integers(height, size=count) for _ in range(batches)]
    return ids, rng.standard_normal((count, dim), dtype=np.float32) * 0.01


def adagrad(g, count, steps):
    """How far `steps` pushes of the summed gradient g move a fresh row."""
    return sum(-LR * g / np.sqrt(ACC0 + k * g * g) for k in range(1, steps + 1))


def check_updates(step, ids, grad, flush=lambda: None, rule=adagrad, tolerance=1e-5):
    """Take three steps on fresh rows and compare what they do with the rule. Returns the largest error."""
    _, inverse, count = np.unique(ids, return_inverse=True, return_counts=True)
    summed = np.zeros((len(count), grad.shape[1]))
    np.add.at(summed, inverse, grad)
    pulls = [(np.array(step(ids)), flush())[0] for _ in range(3)]
    error = float(np.abs(pulls[2] - pulls[0] - rule(summed, count[:, None], 2)[inverse]).max())
    assert pulls[0].shape == grad.shape and error < tolerance, f"the update differs from the rule by {error}"
    return error
