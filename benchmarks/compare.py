"""Runs pserver and its peers in turn, each in its own environment, and prints the table and draws the chart.

Linux only: each run is in a network namespace that has only loopback.
"""

import argparse
import json
import statistics
import subprocess
import sys
from pathlib import Path

from peers.workloads import WORKLOADS

HERE = Path(__file__).parent
ENVIRONMENTS = {
    "torch": ["torch==2.13.0", "fbgemm-gpu-cpu==1.8.0", "numpy"],
    "tensorflow": ["tensorflow-cpu==2.21.0"],
    "paddle": ["paddlepaddle==2.6.2", "numpy<2", "protobuf==4.25.*", "setuptools"],
    "ray": ["ray==2.61.0", "numpy"],
}
# Each contestant's environment, script and mode.
CONTESTANTS = {
    "pserver, one host": (None, "pserver_step", "shared-memory"),
    "torch RPC, one host": ("torch", "torch_rpc", "default"),
    "pserver, direct port": (None, "pserver_step", "direct"),
    "pserver, gRPC": (None, "pserver_step", "grpc"),
    "torch RPC, TCP": ("torch", "torch_rpc", "tcp"),
    "TensorFlow": ("tensorflow", "tf_ps", "tuned"),
    "Paddle (pushes not awaited)": ("paddle", "paddle_ps", "async"),
    "Ray actors": ("ray", "ray_actors", None),
    "FBGEMM, in process": ("torch", "fbgemm_tbe", None),
    "nn.Embedding, in process": ("torch", "torch_local", None),
    "bare socket, no arithmetic": (None, "bare_socket", None),
}
# These take turns in every round.
PAIRS = [
    ("pserver, one host", "torch RPC, one host"),
    ("pserver, direct port", "torch RPC, TCP"),
    ("pserver, gRPC", "torch RPC, TCP"),
    ("pserver, one host", "FBGEMM, in process"),
    ("pserver, one host", "nn.Embedding, in process"),
]
REPEATED = {name for pair in PAIRS for name in pair}
FIGURES = ("mean_ms", "median_ms", "p99_ms", "cpu_ms_per_step", "memory_mib")


def python_of(environment, root):
    if environment is None:
        return sys.executable
    folder = root / environment
    if not (folder / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run(
            [folder / "bin/pip", "install", "--quiet", "psutil", *ENVIRONMENTS[environment]], check=True
        )
        (folder / "ready").touch()
    return folder / "bin/python"


def run(name, workload, args):
    environment, script, mode = CONTESTANTS[name]
    command = [python_of(environment, args.environments), HERE / f"peers/{script}.py", "--workload", workload]
    command += ["--seconds", str(args.seconds), *(["--mode", mode] if mode else [])]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    lines = [line for line in done.stdout.splitlines() if line.startswith('{"peer"')]
    if not lines:
        sys.exit(f"{name} failed on {workload}:\n{done.stderr[-2000:]}")
    result = json.loads(lines[-1])
    return result | {"memory_mib": sum(result["server_rss_mib"]) + result["trainer_rss_mib"]}


def ratio_text(peer_runs, own_runs):
    """Of the mean step times: the median of the rounds, and the least and the greatest of them."""
    each = [peer["mean_ms"] / own["mean_ms"] for peer, own in zip(peer_runs, own_runs, strict=True)]
    return f"{statistics.median(each):.2f} ({min(each):.1f} to {max(each):.1f})"


def print_ratios(runs):
    print(f"\n| Their step time over ours | {' | '.join(f'`{name}`' for name in runs)} |")
    print(f"|---|{'--:|' * len(runs)}")
    for ours, peer in PAIRS:
        if all(ours in found and peer in found for found in runs.values()):
            ratios = " | ".join(ratio_text(found[peer], found[ours]) for found in runs.values())
            print(f"| {peer}, over {ours} | {ratios} |")


def print_table(workload, results):
    print(f"\n| `{workload}` | mean ms | median | p99 | CPU ms | MiB |\n|---|{'--:|' * 5}")
    for name, result in results.items():
        times = " | ".join(f"{result[figure]:.3g}" for figure in FIGURES[:-1])
        print(f"| {name} | {times} | {result['memory_mib']:.0f} |", flush=True)


def draw(results, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    figure, panels = pyplot.subplots(
        1, len(results), figsize=(11, 3.9), sharey=True, squeeze=False, layout="tight"
    )
    for panel, (workload, found) in zip(panels[0], results.items(), strict=True):
        names = sorted(found, key=lambda name: (not name.startswith("pserver"), name.startswith("bare")))
        colours = [
            "#1f6feb" if n.startswith("pserver") else "#d0d7de" if n.startswith("bare") else "#8c959f"
            for n in names
        ]
        bars = panel.barh(names, [found[name]["mean_ms"] for name in names], color=colours)
        panel.bar_label(bars, fmt="%.3g", padding=3)
        _, dim, count = WORKLOADS[workload]
        panel.set(
            title=f"{workload}: {count:,} ids, dim {dim}", xlabel="ms per step (less is better)", xticks=[]
        )
        panel.margins(x=0.17)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0][0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="contestants whose name has this"
    )
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument(
        "--rounds", type=int, default=1, help="run pserver, torch and FBGEMM this often, and report medians"
    )
    parser.add_argument("--environments", type=Path, default=HERE.parent / ".venv-peers")
    parser.add_argument("--chart", type=Path)
    args = parser.parse_args()
    names = [name for name in CONTESTANTS if any(text in name for text in args.only)]
    results, all_runs = {}, {}
    for workload in args.workloads:
        runs = all_runs[workload] = {name: [] for name in names}
        for name in names + [name for name in names if name in REPEATED] * (args.rounds - 1):
            runs[name].append(run(name, workload, args))
        results[workload] = {
            name: {figure: statistics.median(each[figure] for each in runs[name]) for figure in FIGURES}
            for name in names
        }
        print_table(workload, results[workload])
    print_ratios(all_runs)
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
