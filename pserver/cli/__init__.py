"""The `pserver` command. Each module here registers its own subcommands."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

from pserver import __version__
from pserver_kernels.errors import DeviceError
from pserver_proto.errors import PServerError

from . import checkpoints, demo, follow, launch, move, predict, promote, serve, status, train

_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    """A parser that takes no abbreviated flags, which a later flag could make ambiguous."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="pserver", description="A parameter server for sparse gradients.")
    parser.add_argument("--version", action="version", version=f"pserver {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (demo, serve, launch, train, predict, status, promote, move, checkpoints, follow):
        module.register(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    try:
        return int(args.run(args))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (PServerError, DeviceError, ValueError, OSError, MemoryError) as error:
        print(f"pserver: {' '.join(str(error).splitlines()) or type(error).__name__}", file=sys.stderr)
        return 1
