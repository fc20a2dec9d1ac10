"""`pserver train`: the flags, and the choice between starting a job and being one of its ranks."""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pserver.cli.job_flags import add_job_flags, at_least, given_flags, refuse_flags
from pserver.cli.reading_flags import READING_FLAGS, add_reading_flags, reading_of, show

if TYPE_CHECKING:
    from pserver.models.training import Task

_SAVE_SECONDS = 30
_LOCAL_SHARD_FLAGS = ("shards", "data_dir", "device")
_JOB_FLAGS = (*_LOCAL_SHARD_FLAGS, "trainers", "max_restarts")
# What a rank is told; every other flag is about the processes.
_RANK_FLAGS = (
    *("data", "files", "train", "test", "out", "save_every"),
    *("label", "numeric", "ignore", "split", "split_on"),
    *READING_FLAGS,
    *("model", "rank", "epochs", "batch_size", "regularization", "lr", "seed", "storage_dtype"),
)


def register(commands: Any) -> None:
    parser = commands.add_parser("train", help="train a bundled model on your data")
    tasks = parser.add_subparsers(dest="task", required=True)

    kge = tasks.add_parser(
        "kge",
        help="knowledge-graph embeddings",
        description="Train knowledge-graph embeddings, and rank the held-out triples.",
    )
    add = kge.add_argument
    add(
        "--data",
        type=Path,
        required=True,
        metavar="PATH",
        help="a folder with train.txt, valid.txt and test.txt, or one file to split by --seed",
    )
    add(
        "--files",
        metavar="TRAIN,VALID,TEST",
        help="the names of the folder's three files, if they are others",
    )
    add("--model", choices=["complex", "rotate"], default="complex", help="ComplEx-N3 (default) or RotatE")
    add(
        "--regularization",
        type=at_least(0, float),
        metavar="W",
        help="weight of the N3 penalty (default: 0.005 for complex, 0 for rotate)",
    )
    _add_shared_flags(kge, rank=100, rank_help="complex numbers per row", epochs=20, batch_size=100, lr=0.1)

    ctr = tasks.add_parser(
        "ctr",
        help="click prediction",
        description="Train a click model on delimited text, plain or compressed, or on Parquet.",
    )
    add = ctr.add_argument
    add("--train", type=Path, required=True, metavar="FILE", help="the examples to learn from")
    add("--test", type=Path, required=True, metavar="FILE", help="the examples to measure on")
    add("--model", choices=["lr", "fm"], default="lr", help="logistic regression (default) or an FM")
    add("--label", metavar="COLUMN", help="the label's name or position (default: label, click, ...)")
    add("--numeric", metavar="A,B", help="the columns to bucket as numbers (default: I1, I2, ...)")
    add("--split", metavar="A,B", help="the columns that hold lists, each read as a bag of values")
    add("--split-on", metavar="TEXT", help="what stands between the values of a list (default: |)")
    _add_shared_flags(ctr, rank=8, rank_help="factors per id, for fm", epochs=1, batch_size=128, lr=0.05)


def _add_shared_flags(
    parser: argparse.ArgumentParser, *, rank: int, rank_help: str, epochs: int, batch_size: int, lr: float
) -> None:
    parser.add_argument("--ignore", metavar="A,B", help="the columns to leave out, by name or position")
    parser.add_argument(
        "--dry-run", action="store_true", help="check every row and show what was read, but do not train"
    )
    for flag, kind, default, letter, text in [
        ("--rank", at_least(1), rank, "R", rank_help),
        ("--epochs", at_least(0), epochs, "E", "passes over the training data"),
        ("--batch-size", at_least(1), batch_size, "B", "examples per step, shared among the trainers"),
        ("--lr", at_least(0, float), lr, "RATE", "Adagrad's learning rate"),
        ("--seed", at_least(0), 0, "S", "decides everything random"),
    ]:
        parser.add_argument(
            flag, type=kind, default=default, metavar=letter, help=f"{text} (default: {default})"
        )
    parser.add_argument(
        "--storage-dtype",
        choices=["float32", "float16", "bfloat16"],
        default="float32",
        help="how the shards keep the weights; 16 bits halve their memory (default: float32)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="keep the model, its metrics and its learning curve here; the same command resumes from it",
    )
    parser.add_argument(
        "--save-every",
        type=at_least(0, float),
        metavar="SECONDS",
        help=f"how often to save to --out, besides after each epoch (default: {_SAVE_SECONDS})",
    )
    parser.add_argument(
        "--json", action="store_true", help="end with one line of JSON that holds the metrics"
    )
    parser.add_argument("--addresses", metavar="LIST", help="use running shards: HOST:PORT,HOST:PORT,...")
    parser.add_argument("--terminal", help=argparse.SUPPRESS)  # where rank 0 draws its progress bar
    parser.add_argument("--checked", action="store_true", help=argparse.SUPPRESS)  # by the starting command
    add_reading_flags(parser)
    add_job_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    if args.task == "ctr":
        require_pyarrow()
    if args.out is None:
        refuse_flags(args, ["save_every"], "train: nothing is saved without --out")
    if args.dry_run:
        return _dry_run(args)
    from pserver.models.trainer import check_folder

    if "RANK" in os.environ and (args.addresses or os.environ.get("PSERVER_ADDRESSES")):
        refuse_flags(args, _JOB_FLAGS, "train: RANK is set, so this process is one trainer of a running job")
        _run_rank(args)
        return 0
    if args.addresses:
        refuse_flags(args, _LOCAL_SHARD_FLAGS, "train: --addresses names shards that are already running")
    task = _read_task(args)  # A bad file is told once, before any process starts.
    if args.out:
        check_folder(task, args.out, args.trainers or 1)
    show(task.findings)
    del task  # This process only waits from here on, and a graph may be large.
    return _start_job(args)


def _dry_run(args: argparse.Namespace) -> int:
    from pserver.models.run_folder import RunFolder

    task = _read_task(args)
    if args.out:
        RunFolder(args.out).resumes(task.recipe(args.trainers or 1))
    show(task.findings)
    return 0


def _read_task(args: argparse.Namespace) -> Task:
    storage = None if args.storage_dtype == "float32" else args.storage_dtype
    reading, ignore = reading_of(args), _names(args.ignore) or []
    if args.task == "kge":
        from pserver.models.kge.graph import read_files
        from pserver.models.kge.model import MODELS, KgeSettings
        from pserver.models.kge.task import GraphTask

        weight = MODELS[args.model].regularization if args.regularization is None else args.regularization
        return GraphTask(
            read_files(args.data, reading, _names(args.files), ignore),
            KgeSettings(args.model, args.rank, args.batch_size, weight, args.lr, args.seed, storage),
            check=not args.checked,
        )
    from pserver.models.ctr.columns import ColumnFlags
    from pserver.models.ctr.model import CtrSettings
    from pserver.models.ctr.task import ClickTask
    from pserver.models.run_folder import RunFolder

    if not args.split:
        refuse_flags(args, ["split_on"], "train: no column is split without --split")
    if args.split_on == "":
        raise ValueError("train: --split-on is empty, expected the text that stands between a list's values")
    trained_on = RunFolder(args.out).features() if args.out else []
    flags = ColumnFlags(
        args.label, _names(args.numeric), ignore, _names(args.split) or [], args.split_on, trained_on
    )
    settings = CtrSettings(args.model, args.rank, args.batch_size, args.lr, args.seed, storage)
    return ClickTask(args.train, args.test, flags, reading, settings, check=not args.checked)


def _names(flag: str | None) -> list[str] | None:
    return None if flag is None else [name for name in flag.split(",") if name]


def _run_rank(args: argparse.Namespace) -> None:
    from pserver.models.trainer import run_rank

    task = _read_task(args)
    if os.environ["RANK"] == "0":
        show(task.findings)
    result = run_rank(
        task,
        addresses=args.addresses,
        epochs=args.epochs,
        out=args.out,
        save_every=_SAVE_SECONDS if args.save_every is None else args.save_every,
        terminal=args.terminal,
    )
    if result:
        metrics, findings = result
        show(findings)
        if args.json:
            print(json.dumps(metrics))


def require_pyarrow() -> None:
    if importlib.util.find_spec("pyarrow") is None:
        raise ValueError("click logs are read with pyarrow; install it with `pip install pyarrow`")


def _start_job(args: argparse.Namespace) -> int:
    from pserver.launch.job import launch
    from pserver.launch.processes import PSERVER, pserver_environment

    command = [*PSERVER, "train", args.task, *(f"{k}={v}" for k, v in given_flags(args, _RANK_FLAGS).items())]
    command.append("--checked")
    if args.json:
        command.append("--json")
    if sys.stderr.isatty():
        command.append(f"--terminal={os.ttyname(sys.stderr.fileno())}")
    env = pserver_environment()
    if args.addresses:
        env["PSERVER_ADDRESSES"] = args.addresses
    remote = env.get("PSERVER_ADDRESSES") and not given_flags(args, _LOCAL_SHARD_FLAGS)
    return launch(
        command,
        shards=0 if remote else args.shards or 1,
        trainers=args.trainers or 1,
        env=env,
        max_restarts=args.max_restarts or 0,
        data_dir=args.data_dir,
        device=args.device or "cpu",
        quiet=True,
    )
