"""`pserver checkpoints`, which needs no shards and changes nothing."""

import argparse
import json
from typing import Any

from pserver.cli.columns import columns
from pserver_proto.limits import size_text


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "checkpoints",
        help="list a series of checkpoints, or describe one",
        description="List a series of checkpoints, or describe one. It needs no shards. "
        "The exit status is 1 if one is damaged or cannot be read.",
    )
    parser.add_argument("folder", metavar="DIR", help="the folder or URL of a series or of a checkpoint")
    parser.add_argument("--verify", action="store_true", help="also read every file and check its checksum")
    parser.add_argument("--json", action="store_true", help="print one line of JSON")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pserver_trainer.checkpoint.folders.inventory import inventory

    report = inventory(args.folder, verify=args.verify)
    print(json.dumps(report) if args.json else render(report))
    return 1 if any(each["state"] in ("damaged", "unreadable") for each in report["checkpoints"]) else 0


def render(report: dict[str, Any]) -> str:
    found = report["checkpoints"]
    lines = columns(
        [["checkpoint", "step", "kind", "base", "tables", "rows", "size", "state"], *map(_row, found)]
    )
    if not report["series"] and found[0]["tables"]:
        header = ["table", "height", "dim", "dtype", "optimizer", "steps", "kind", "rows", "removed", "size"]
        lines += ["", *columns([header, *map(_table_row, found[0]["tables"])])]
    return "\n".join(lines)


def _row(entry: dict[str, Any]) -> list[object]:
    state = f"{entry['state']}: {entry['problem']}" if entry["problem"] else entry["state"]
    return [
        *(entry[key] for key in ("name", "step", "kind", "base")),
        None if entry["tables"] is None else len(entry["tables"]),
        entry["rows"],
        None if entry["bytes"] is None else size_text(entry["bytes"]),
        state,
    ]


def _table_row(table: dict[str, Any]) -> list[object]:
    keys = ("height", "dim", "dtype", "optimizer", "steps", "kind", "rows", "removed")
    storage = f" as {table['storage_dtype']}" if table["storage_dtype"] else ""
    table = table | {"dtype": table["dtype"] + storage + (" on disk" if table["tier"] == "disk" else "")}
    return [repr(table["name"]), *(table[key] for key in keys), size_text(table["bytes"])]
