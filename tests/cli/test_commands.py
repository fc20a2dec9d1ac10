"""The help of each command, and what it says to a newcomer's mistakes."""

import argparse
import os
import pty
import socket
import subprocess

import pytest

from pserver.cli import build_parser, main
from pserver.launch.processes import PSERVER
from tests.support import free_address


def parsers(parser):
    yield parser
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from parsers(child)


@pytest.mark.parametrize("parser", list(parsers(build_parser())), ids=lambda parser: parser.prog)
def test_help_explains_every_argument(parser):
    assert parser.prog in parser.format_help()
    for action in parser._actions:
        if not isinstance(action, argparse._SubParsersAction):
            assert action.help and not action.help.startswith("(default"), action.dest


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("status", "pass --addresses"),
        ("save folder", "pass --addresses"),
        ("export items items.npy", "pass --addresses"),
        ("health 127.0.0.1:1,127.0.0.1:2", "health takes one shard, not 2"),
        ("serve --shard 1", "--shard is 1, but --shards is 1"),
        ("launch train.py --epochs 2", "try `-- python train.py --epochs 2`"),
    ],
)
def test_a_mistake_gets_its_remedy(arguments, message, capsys):
    assert main(arguments.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "1e30", "soon"])
@pytest.mark.parametrize("arguments", ["status", "save folder"])
def test_a_timeout_must_be_positive_and_finite(arguments, seconds, capsys):
    with pytest.raises(SystemExit):
        main([*arguments.split(), f"--timeout={seconds}"])
    assert f"found {seconds!r}, expected seconds" in capsys.readouterr().err


def test_status_tells_an_absent_shard_from_a_silent_one_and_claims_nothing_of_tables(capsys):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        listed = f"{free_address()},127.0.0.1:{silent.getsockname()[1]}"
        assert main(["status", "--addresses", listed, "--timeout=1"]) == 1
    _, absent, mute = capsys.readouterr().out.splitlines()
    assert absent.endswith("connection refused; is it running?") and mute.endswith("no answer in 1 s")


def test_a_shard_tells_a_terminal_that_it_is_starting():
    screen, terminal = pty.openpty()
    with subprocess.Popen([*PSERVER, "serve", "--listen=127.0.0.1:0"], stderr=terminal) as shard:
        os.close(terminal)
        with open(screen) as lines:
            first = lines.readline()
        shard.kill()
    assert "a first start compiles the kernels" in first
