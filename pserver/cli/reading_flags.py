"""The flags that say how an input file is written, and the printing of what was found in it."""

from __future__ import annotations

import argparse
import sys
from typing import TYPE_CHECKING

from pserver.cli.columns import printable
from pserver.cli.job_flags import at_least
from pserver.launch.processes import write_line

if TYPE_CHECKING:
    from pserver.models.findings import Findings
    from pserver.models.readers.delimited import Reading

READING_FLAGS = ("columns", "separator", "quoting", "encoding", "skip_lines")
_SEPARATORS = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("how a text file is written").add_argument
    add("--columns", metavar="A,B,C", help="the names of its columns, in their order")
    add("--separator", metavar="S", help="tab, comma, semicolon, space, or any one character")
    add("--quoting", choices=["csv", "none"], help="whether double quotes enclose a field, or are only text")
    add("--encoding", metavar="NAME", help="such as windows-1252, for a file with no byte-order mark")
    add("--skip-lines", type=at_least(0), metavar="N", help="pass over this many lines: a title or a header")


def reading_of(args: argparse.Namespace) -> Reading:
    import webencodings

    from pserver.models.readers.delimited import Reading

    separator = _SEPARATORS.get(args.separator, args.separator)
    if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError(
            f"--separator is {separator!r}, expected tab, comma, semicolon, space, "
            "or one character other than a quote or a line break"
        )
    if args.encoding is not None and webencodings.lookup(args.encoding) is None:
        raise ValueError(
            f"--encoding is {args.encoding!r}, expected a name such as windows-1252, latin1, utf-16 or shift_jis"
        )
    columns = None if args.columns is None else args.columns.split(",")
    return Reading(separator, args.quoting, args.encoding, args.skip_lines, columns)


def show(findings: Findings) -> None:
    for line in findings.shown:
        write_line(sys.stdout, printable(line))
    show_notes(findings.notes)


def show_notes(notes: list[str]) -> None:
    for note in notes:
        write_line(sys.stderr, f"note: {printable(note)}")
