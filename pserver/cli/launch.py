"""`pserver launch`: run a training script on local shards."""

from __future__ import annotations

import argparse
import os
import shlex
import shutil
from typing import Any

from pserver.cli.job_flags import add_job_flags, given_flags
from pserver.cli.serve import size


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "launch",
        help="start shards and run a command as each trainer",
        usage="%(prog)s [options] -- COMMAND [ARGUMENT ...]",
        description="Start shards, run COMMAND once for each trainer, and stop everything when they end. "
        "In COMMAND, pserver.connect() needs no arguments. The exit status is the trainers'.",
    )
    add_job_flags(parser)
    add = parser.add_argument_group("tables with tier='disk'").add_argument
    add("--disk-dir", metavar="DIR", help="the shards' working space for their rows")
    add("--cache-memory", type=size, metavar="SIZE", help="each shard's cache of them (default: at most 1G)")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="COMMAND", help="what each trainer runs")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pserver.launch.job import launch

    command = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not command:
        raise ValueError("launch: no command was given; end with one, as in `-- python train.py`")
    if shutil.which(command[0]) is None:
        advice = f"; try `-- python {shlex.join(command)}`" if command[0].endswith(".py") else ""
        raise ValueError(f"launch: {command[0]!r} is not a program on PATH or an executable file{advice}")
    tier = given_flags(args, ["disk_dir", "cache_memory"])
    return launch(
        command,
        shards=args.shards or 1,
        trainers=args.trainers or 1,
        env=os.environ,
        max_restarts=args.max_restarts or 0,
        data_dir=args.data_dir,
        serve_args=[f"{flag}={value}" for flag, value in tier.items()],
        device=args.device or "cpu",
    )
