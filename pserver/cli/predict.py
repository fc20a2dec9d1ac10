"""`pserver predict`: use the folder of `pserver train --out`, with no shards."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pserver.cli.job_flags import at_least, refuse_flags
from pserver.cli.reading_flags import READING_FLAGS, add_reading_flags, reading_of, show_notes
from pserver.cli.train import require_pyarrow
from pserver.launch.processes import write_line

if TYPE_CHECKING:
    from pserver.models.run_folder import RunFolder
    from pserver.models.spreadsheet import Cell

_GRAPH_FLAGS = ("head", "tail", "relation", "top", "json", "best")
_TOP = 10


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "predict",
        help="use a trained model",
        description="Complete a triple, or give a file's click probabilities. No shards are needed.",
    )
    parser.add_argument("folder", type=Path, metavar="DIR", help="what `pserver train --out DIR` wrote")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the answers as CSV for a spreadsheet")

    graph = parser.add_argument_group("after train kge")
    given = graph.add_mutually_exclusive_group().add_argument
    given("--head", metavar="NAME", help="find the best tails for this head")
    given("--tail", metavar="NAME", help="find the best heads for this tail")
    graph.add_argument("--relation", metavar="NAME", help="the relation between the two")
    graph.add_argument("--top", type=at_least(1), metavar="K", help=f"answers to give (default: {_TOP})")
    graph.add_argument(
        "--json", action="store_true", default=None, help="print the answers as one line of JSON"
    )
    graph.add_argument(
        "--best",
        action="store_true",
        default=None,
        help="use the epoch with the best valid MRR, not the last",
    )

    clicks = parser.add_argument_group("after train ctr")
    clicks.add_argument("--input", type=Path, metavar="FILE", help="the examples, with or without labels")
    add_reading_flags(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from pserver.models.run_folder import RunFolder

    folder = RunFolder(args.folder)
    task = folder.recipe().task
    if args.out:
        _check_output(args, folder)
    (_complete_triple if task == "kge" else _rate_clicks)(args, folder)
    return 0


def _complete_triple(args: argparse.Namespace, folder: RunFolder) -> None:
    from pserver.models.kge.prediction import best_answers

    entity, wanted = (args.head, "tail") if args.tail is None else (args.tail, "head")
    if entity is None or args.relation is None:
        raise ValueError(
            f"predict: {args.folder} holds a graph's model; give --relation, and --head or --tail"
        )
    refuse_flags(args, ["input", *READING_FLAGS], f"predict: {args.folder} holds a graph's model")
    answers, notes = best_answers(
        folder, entity, args.relation, args.top or _TOP, heads=wanted == "head", best=bool(args.best)
    )
    show_notes(notes)
    if args.out:
        _write(args.out, [wanted, "score"], answers)
    if args.json:
        print(json.dumps([{wanted: name, "score": score} for name, score in answers]))
    elif not args.out:
        write_line(sys.stdout, f"{'score':>10}  {wanted}")
        for name, score in answers:
            write_line(sys.stdout, f"{score:10.4f}  {name if name.isprintable() else repr(name)}")


def _rate_clicks(args: argparse.Namespace, folder: RunFolder) -> None:
    if args.input is None:
        raise ValueError(f"predict: {args.folder} holds a click model; give --input FILE")
    refuse_flags(args, _GRAPH_FLAGS, f"predict: {args.folder} holds a click model")
    require_pyarrow()
    from pserver.models.ctr.columns import open_examples
    from pserver.models.ctr.prediction import ClickPredictor

    predictor = ClickPredictor(folder, open_examples(args.input, folder.recipe(), reading_of(args)))
    _write(args.out, ["line", "probability"], predictor.probabilities())
    show_notes([*predictor.notes()])


def _check_output(args: argparse.Namespace, folder: RunFolder) -> None:
    """The answers replace a file, which must be none that they come from."""
    out = args.out.resolve()
    if args.input and out.is_relative_to(args.input.resolve()):
        raise ValueError(
            f"predict: --out {args.out} is the input, or in its folder of parts; choose another name"
        )
    if args.out.exists() and not args.out.is_file():
        raise ValueError(
            f"predict: --out {args.out} is not a regular file; leave it out to print the answers"
        )
    if not out.parent.is_dir():
        raise ValueError(f"predict: there is no folder {args.out.parent} for --out; make it first")
    if folder.owns(out):
        raise ValueError(f"predict: --out {args.out} is a file of the model; choose another name")


def _write(path: Path | None, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    from pserver.models.spreadsheet import csv_pieces, write_csv

    if path is None:
        sys.stdout.buffer.writelines(csv_pieces(header, rows))
        sys.stdout.flush()
    else:
        write_csv(path.resolve(), header, rows)
