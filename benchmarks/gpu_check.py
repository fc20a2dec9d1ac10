"""The GPU check: `python benchmarks/gpu_check.py`, from a source tree, on a machine with an idle NVIDIA GPU.

It runs the conformance suite, jobs on GPU shards against CPU shards, and the PyTorch adapter on CUDA tensors.
Then it times the kernels and a whole step. The exit status is 0 only if every test passes and both speed targets
are met. It needs CuPy, pytest and a CUDA build of torch beside pserver's own dependencies, but no install of
pserver and no network.
"""

import argparse
import importlib
import itertools
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [str(ROOT / folder) for folder in ("", "trainer", "kernels", "proto")]
sys.path[:0] = SOURCES

import pserver  # noqa: E402
from pserver_kernels.devices import get_backend  # noqa: E402
from pserver_kernels.errors import DeviceError  # noqa: E402
from pserver_kernels.rules import FirstValues, RowFormat, Rule, Storage  # noqa: E402
from pserver_proto.tables.optimizers import coefficients, rule_of  # noqa: E402

TESTS = [f"tests/kernels/test_{name}.py" for name in ("conformance", "halves")]
TESTS += [f"tests/cuda/test_{name}.py" for name in ("launches", "arrays", "shards")]
TESTS += ["tests/torch/test_devices.py"]
IDS, DIM, ROWS_PER_ID = 1 << 20, 128, 4
ADAM = pserver.Adam(lr=0.01)
OPTIMIZERS = {
    "Adam": ADAM,
    "RowwiseAdam": pserver.RowwiseAdam(lr=0.01),
    "RowwiseAdam without m": pserver.RowwiseAdam(lr=0.01, betas=(0.0, 0.999)),
}
GATHER_TARGET, ADAM_TARGET = 0.7, 3.0


def run_tests(device):
    path = os.pathsep.join([*SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])])
    # The tests need no plugin, and the machine may have any.
    env = {
        **os.environ,
        "PYTHONPATH": path,
        "PSERVER_TEST_DEVICE": device,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--maxfail=5", *TESTS]
    command += ["-W", "ignore::pytest.PytestConfigWarning"]
    return subprocess.run(command, cwd=ROOT, env=env).returncode == 0


def milliseconds(work, wait, *, calls=10, rounds=5):
    """The median time of a call, over rounds of several that end when the GPU does, after one to warm up."""
    times = []
    for _ in range(rounds + 1):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        times.append((time.perf_counter() - start) * 1000 / calls)
    return statistics.median(times[1:])


def time_kernels(gpu, batches, gradient, height):
    """Times with everything already on the GPU, and the first batch's rows after the steps."""
    from pserver_kernels.cuda.rows import Rows, Terms

    xp, wait = gpu.xp, gpu.device.wait
    rows = Rows(gpu.device, RowFormat(gradient.dtype, DIM, Rule.ADAM, FirstValues()), height)
    everything = xp.asarray(np.arange(height))
    rows.initialize(everything, everything)
    batches, gradient = [xp.asarray(ids) for ids in batches], xp.asarray(gradient)
    out, turns, steps = xp.empty(gradient.shape, gradient.dtype), itertools.cycle(batches), itertools.count()
    hot = xp.asarray(np.random.default_rng(0).zipf(1.1, len(gradient)) % height)

    def step():
        done = next(steps)
        ids = batches[done % len(batches)]
        rows.values.read(ids, out)
        slots, sums = gpu.merge(ids, gradient)
        rows.update(slots, Terms.one_row_per_slot(sums, slots), coefficients(ADAM, ADAM.lr, done + 1, 1.0))
        wait()  # The update reads `sums` by address.

    times = {
        "lookup, merge and Adam": milliseconds(step, wait),
        "device-to-device copy": milliseconds(lambda: xp.copyto(out, gradient), wait),
        "gather": milliseconds(lambda: rows.values.read(next(turns), out), wait),
        "merge, uniform ids": milliseconds(lambda: gpu.merge(next(turns), gradient), wait),
        "merge, Zipf(1.1) ids": milliseconds(lambda: gpu.merge(hot, gradient), wait),
    }
    rows.values.read(batches[0], out)
    return times, out.get()


def time_options(gpu, ids, gradient, height):
    """Gather in each storage, and an update of distinct rows by each optimizer, with everything on the GPU."""
    from pserver_kernels.cuda.rows import Rows, Terms

    xp, wait, times = gpu.xp, gpu.device.wait, {}
    distinct = np.unique(ids)
    seeds = xp.asarray(np.random.default_rng(0).integers(2**32, size=len(distinct), dtype=np.uint32))
    ids, slots, gradient, everything = map(xp.asarray, (ids, distinct, gradient, np.arange(height)))
    out, terms = xp.empty(gradient.shape, gradient.dtype), Terms.one_row_per_slot(gradient, slots)

    def time_one(storage, name, optimizer):
        form = RowFormat(gradient.dtype, DIM, rule_of(optimizer), FirstValues(), storage=storage)
        rows, numbers = Rows(gpu.device, form, height), coefficients(optimizer, optimizer.lr, 1, 1.0)
        rows.initialize(everything, everything)
        kind = storage.name.lower() if storage else "float32"
        if optimizer is ADAM:
            times[f"gather, {kind}"] = milliseconds(lambda: rows.gather(ids, out), wait)
        times[f"update by {name}, {kind}"] = milliseconds(
            lambda: rows.update(slots, terms, numbers, seeds if storage else None), wait
        )

    for storage, (name, optimizer) in itertools.product(Storage, OPTIMIZERS.items()):
        time_one(storage, name, optimizer)
    return times


def time_torch(device, batches, gradient, height):
    """The same steps as `time_kernels` takes."""
    import torch

    table = torch.nn.Embedding.from_pretrained(
        torch.zeros(height, DIM, device=device), freeze=False, sparse=True
    )
    optimizer = torch.optim.SparseAdam(table.parameters(), lr=ADAM.lr)
    batches, gradient = (
        [torch.tensor(ids, device=device) for ids in batches],
        torch.tensor(gradient, device=device),
    )
    turns = itertools.cycle(batches)

    def step():
        optimizer.zero_grad()
        table(next(turns)).backward(gradient)
        optimizer.step()

    elapsed = milliseconds(step, lambda: gradient[0, 0].item())
    return elapsed, table(batches[0]).detach().cpu().numpy()


def time_steps(gpu, ids, gradient, height):
    """A trainer's pull and push, through two shard processes."""
    times = {}
    for device in ("cpu", gpu.name):
        with pserver.LocalCluster(2, device=device) as cluster, pserver.connect(cluster.addresses) as client:
            table = client.table("t", height=height, dim=DIM, optimizer=ADAM, init=pserver.Zeros())
            for count, xp in itertools.product((len(ids) // 1024, len(ids) // 64, len(ids)), (np, gpu.xp)):
                batch = xp.asarray(ids[:count]), xp.asarray(gradient[:count])

                def step(table=table, batch=batch):
                    table.pull(batch[0])
                    table.push(*batch)

                name = f"step of {count:,} ids, {xp.__name__} arrays, {device} shards"
                times[name] = milliseconds(
                    step, gpu.device.wait, calls=1, rounds=3 if count > 1 << 16 else 21
                )
    return times


def benchmark(gpu, count, torch_device):
    """Print the times, and return whether each target is met."""
    rng, height = np.random.default_rng(0), ROWS_PER_ID * count
    batches, gradient = rng.integers(height, size=(4, count)), rng.standard_normal((count, DIM), np.float32)
    card = gpu.xp.cuda.runtime.getDeviceProperties(gpu.device.number)["name"].decode()
    print(f"\n{card}: {count:,} uniform ids of {height:,} rows, dim {DIM}, float32")
    times, ours = time_kernels(gpu, batches, gradient, height)
    report(times)
    report(time_options(gpu, batches[0], gradient, height))
    gpu.xp.get_default_memory_pool().free_all_blocks()
    baseline, theirs = time_torch(torch_device, batches, gradient, height)
    report({"torch Embedding and SparseAdam": baseline})
    importlib.import_module("torch").cuda.empty_cache()
    report(time_steps(gpu, batches[0], gradient, height))
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
    share, speedup = (
        times["device-to-device copy"] / times["gather"],
        baseline / times["lookup, merge and Adam"],
    )
    return {
        f"rows differ from torch's by {error:.1e} of their norm; at most 1e-3": error <= 1e-3,
        f"gather has {share:.0%} of the copy's bandwidth; at least {GATHER_TARGET:.0%}": share
        >= GATHER_TARGET,
        f"lookup and Adam are {speedup:.1f} times as fast as torch; at least {ADAM_TARGET}": speedup
        >= ADAM_TARGET,
    }


def report(times):
    for name, elapsed in times.items():
        print(f"{elapsed:10.3f} ms  {name}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=int, default=0, metavar="K", help="the GPU's number (default: 0)")
    device, start = f"cuda:{parser.parse_args().device}", time.monotonic()
    try:
        gpu = get_backend(device)
        gpu.warm_up()
    except DeviceError as error:
        sys.exit(f"The GPU check cannot run: {error}")
    results = {"tests": run_tests(device)}
    with gpu.device.current():
        results |= benchmark(gpu, IDS, device)
    for name, passed in results.items():
        print("ok    " if passed else "FAILED", name)
    print(
        f"The GPU check {'passed' if all(results.values()) else 'FAILED'} in {time.monotonic() - start:.0f} s"
    )
    sys.exit(not all(results.values()))


if __name__ == "__main__":
    main()
