"""`pserver save`, `pserver load`, `pserver export` and `pserver import`."""

import argparse
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pserver.cli import cluster_flags, inventory
from pserver.cli.job_flags import at_least
from pserver_trainer.connect import connect

if TYPE_CHECKING:
    from pserver_trainer.client import Client


def register(commands: Any) -> None:
    save = commands.add_parser(
        "save",
        help="write a checkpoint of every table at one step",
        usage="%(prog)s DIR [options]",
        description="Write a checkpoint of every table at one step, while training goes on.",
    )
    save.add_argument(
        "folder", metavar="DIR", help="a folder or a URL; a checkpoint that is there already is replaced"
    )
    save.add_argument("--tables", nargs="+", metavar="NAME", help="save only these (default: all)")
    save.add_argument(
        "--keep",
        type=at_least(1),
        metavar="N",
        help="add to the series in DIR, writing only what has changed if it can, and keep its last N",
    )
    save.set_defaults(run=run_save)

    load = commands.add_parser(
        "load",
        help="restore a checkpoint, on any number of shards",
        # argparse would show DIR last, where --tables would take it for a name.
        usage="%(prog)s DIR [options]",
        description="Restore a checkpoint, on any number of shards. It replaces the rows of its tables, "
        "and leaves other tables as they are.",
    )
    load.add_argument("folder", metavar="DIR", help="the folder or URL of a checkpoint or of a series")
    load.add_argument("--tables", nargs="+", metavar="NAME", help="restore only these (default: all)")
    load.add_argument("--no-optimizer-state", action="store_true", help="restore the weights alone")
    load.add_argument("--allow-non-finite", action="store_true", help="restore infinities and NaNs too")
    load.add_argument("--takeover", action="store_true", help="end a synchronous job that has not finished")
    load.set_defaults(run=run_load)

    export = commands.add_parser(
        "export",
        help="write one table's weights as .npy or .safetensors",
        description="Write one table's weights to one file, from the shards or from a checkpoint.",
    )
    export.add_argument("table", metavar="TABLE", help="its name")
    export.add_argument("output", metavar="FILE", help="ends in .npy or .safetensors")
    source = export.add_mutually_exclusive_group()
    source.add_argument("--checkpoint", metavar="DIR", help="read this checkpoint or series, not the shards")
    export.set_defaults(run=run_export)

    importing = commands.add_parser(
        "import",
        help="set a table's rows from .npy, .safetensors or Parquet",
        description="Set rows of a table that exists to the weights in a file. The whole file is checked first.",
    )
    importing.add_argument(
        "input", metavar="FILE", help="ends in .npy, .safetensors, .safetensors.index.json or .parquet"
    )
    importing.add_argument("table", metavar="TABLE", help="its name")
    importing.add_argument("--key", metavar="NAME", help="the weights, if the file holds several arrays")
    importing.set_defaults(run=run_import)

    for parser in (load, export):
        parser.add_argument(
            "--step",
            type=at_least(0),
            metavar="N",
            help="take this step of a series (default: its newest whole one)",
        )
    for parser, group in ((save, save), (load, load), (export, source), (importing, importing)):
        cluster_flags.add_addresses(group)
        cluster_flags.add_timeout(parser, 60.0)
    inventory.register(commands)


def _reader(args: argparse.Namespace) -> "Client":
    return connect(cluster_flags.addresses(args), mode="read", timeout=args.timeout)


def _summary(folder: str, names: list[str] | None = None) -> str:
    from pserver_trainer.checkpoint.folders.folder import folder_to_read

    manifest = folder_to_read(folder).manifest()
    tables = [table for table in manifest.tables if names is None or table.spec.name in names]
    rows = sum(table.rows for table in tables)
    kind = "new or changed rows" if any(table.changes_only for table in tables) else "rows"
    return f"{len(tables)} table{'s' * (len(tables) != 1)} ({rows:,} {kind}) at step {manifest.step}"


def _read_chosen(path: str, step: int | None, read: Callable[[str], None]) -> None:
    """Call `read` with the checkpoint that `path` and `--step` name."""
    from pserver_trainer.checkpoint.folders.folder import folder_to_read
    from pserver_trainer.checkpoint.folders.series import SeriesFolder
    from pserver_trainer.checkpoint.manifest import holds_series
    from pserver_trainer.series import read_from

    folder = folder_to_read(path)
    if holds_series(folder.place):
        if step is not None or not folder.has_checkpoint():
            return read_from(SeriesFolder(folder.place).look(), step, read)
        print(
            f"pserver: warning: {path!r} holds a checkpoint, which is read, and also a series, which takes --step",
            file=sys.stderr,
        )
    elif step is not None and (found := folder.manifest().step) != step:
        raise ValueError(f"{path!r} is a single checkpoint, of step {found}, but --step is {step}")
    return read(path)


def run_save(args: argparse.Namespace) -> int:
    from pserver_trainer.checkpoint.folders.folder import folder_at
    from pserver_trainer.checkpoint.manifest import holds_series
    from pserver_trainer.series import Checkpoints

    folder, path = folder_at(args.folder), args.folder
    if args.keep is None and holds_series(folder.place):
        raise ValueError(f"{path!r} holds a series; add to it with --keep N, or save to another folder")
    if args.keep is not None and folder.has_checkpoint():
        raise ValueError(
            f"{path!r} holds a single checkpoint; replace it without --keep, or give the series another folder"
        )
    with _reader(args) as client:
        if args.keep is None:
            client.save(path, tables=args.tables)
        else:
            Checkpoints(path, keep=args.keep).save(client, tables=args.tables)
    if args.keep is None:
        _say_saved(path)
    else:
        _read_chosen(path, None, _say_saved)
    return 0


def _say_saved(path: str) -> None:
    print(f"saved {_summary(path)} to {path!r}")


def run_load(args: argparse.Namespace) -> int:
    def load(path: str) -> None:
        summary = _summary(path, args.tables)
        with connect(
            cluster_flags.addresses(args), mode="async", timeout=args.timeout, takeover=args.takeover
        ) as client:
            client.load(
                path,
                tables=args.tables,
                optimizer_state=not args.no_optimizer_state,
                allow_non_finite=args.allow_non_finite,
            )
        print(f"loaded {summary} from {path!r}")

    _read_chosen(args.folder, args.step, load)
    return 0


def run_import(args: argparse.Namespace) -> int:
    with connect(cluster_flags.addresses(args), mode="async", timeout=args.timeout) as client:
        rows = client.import_rows(args.table, args.input, key=args.key)
    print(f"imported {rows:,} rows from {args.input!r} into table {args.table!r}")
    return 0


def run_export(args: argparse.Namespace) -> int:
    from pserver_trainer.checkpoint.weights.exporting import export_checkpoint

    def say(rows: int, source: str = "") -> None:
        print(f"exported table {args.table!r} ({rows:,} rows){source} to {args.output!r}")

    def export(path: str) -> None:
        rows = export_checkpoint(path, args.table, args.output, args.timeout)
        say(rows, "" if path == args.checkpoint else f" from {path!r}")

    if args.checkpoint is not None:
        _read_chosen(args.checkpoint, args.step, export)
    elif args.step is not None:
        raise ValueError("--step chooses from a series; name that with --checkpoint")
    else:
        with _reader(args) as client:
            say(client.export(args.table, args.output))
    return 0
