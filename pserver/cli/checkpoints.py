"""`pserver save`, `pserver load` and `pserver export`."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pserver.cli import cluster_flags
from pserver_trainer.connect import connect

if TYPE_CHECKING:
    from pserver_trainer.client import Client


def register(commands: Any) -> None:
    save = commands.add_parser(
        "save",
        help="write a checkpoint of every table at one step",
        description="Write a checkpoint of every table at one step. Writes to the shards wait until it ends.",
    )
    save.add_argument(
        "folder", type=Path, metavar="DIR", help="a checkpoint that is there already is replaced"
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
    load.add_argument("folder", type=Path, metavar="DIR", help="the checkpoint")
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
    export.add_argument("output", type=Path, metavar="FILE", help="ends in .npy or .safetensors")
    source = export.add_mutually_exclusive_group()
    source.add_argument("--checkpoint", type=Path, metavar="DIR", help="read this, not the shards")
    export.set_defaults(run=run_export)

    for parser, group in ((save, save), (load, load), (export, source)):
        cluster_flags.add_addresses(group)
        cluster_flags.add_timeout(parser, 60.0)


def _reader(args: argparse.Namespace) -> "Client":
    return connect(cluster_flags.addresses(args), mode="read", timeout=args.timeout)


def _summary(folder: Path, names: list[str] | None = None) -> str:
    from pserver_trainer.checkpoint.manifest import read_manifest

    manifest = read_manifest(folder)
    tables = [table for table in manifest.tables if names is None or table.spec.name in names]
    rows = sum(table.rows for table in tables)
    return f"{len(tables)} table{'s' * (len(tables) != 1)} ({rows:,} rows) at step {manifest.step}"


def run_save(args: argparse.Namespace) -> int:
    with _reader(args) as client:
        client.save(args.folder)
    print(f"saved {_summary(args.folder)} to {str(args.folder)!r}")
    return 0


def run_load(args: argparse.Namespace) -> int:
    summary = _summary(args.folder, args.tables)
    with connect(
        cluster_flags.addresses(args), mode="async", timeout=args.timeout, takeover=args.takeover
    ) as client:
        client.load(
            args.folder,
            tables=args.tables,
            optimizer_state=not args.no_optimizer_state,
            allow_non_finite=args.allow_non_finite,
        )
    print(f"loaded {summary} from {str(args.folder)!r}")
    return 0


def run_export(args: argparse.Namespace) -> int:
    from pserver_trainer.checkpoint.exporting import export_checkpoint

    if args.checkpoint:
        rows = export_checkpoint(args.checkpoint, args.table, args.output, args.timeout)
    else:
        with _reader(args) as client:
            rows = client.export(args.table, args.output)
    print(f"exported table {args.table!r} ({rows:,} rows) to {str(args.output)!r}")
    return 0
