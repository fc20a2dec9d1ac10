"""A move that kills a process at a chosen phase. As a program, `faulty_mover.py PHASE FROM TO` kills the mover."""

import contextlib
import os
import signal
import sys
from unittest import mock

from pserver.cli import main
from pserver_proto import shard_pb2 as pb
from pserver_trainer.transport.driver import Transport

PHASES = ["copying", "rows", "paused", "state", "left", "arrived"]
"""Each is the moment when the first message of its kind has been answered."""


def _phase_of(request):
    if request.HasField("move") and request.move.stage:
        return pb.Move.Stage.Name(request.move.stage).lower()
    return request.carry.WhichOneof("load")


@contextlib.contextmanager
def doing(action, phase):
    """Gives a list, which has the phase in it once the action has been taken."""
    exchange, done = Transport._exchange, []

    def exchange_and_act(transport, lines, messages, timeout):
        answers = exchange(transport, lines, messages, timeout)
        if not done and any(_phase_of(message.request) == phase for message in messages.values()):
            action()
            done.append(phase)
        return answers

    with mock.patch.object(Transport, "_exchange", exchange_and_act):
        yield done


def killing(pid, phase):
    return doing(lambda: os.kill(pid, signal.SIGKILL), phase)


if __name__ == "__main__":
    with killing(os.getpid(), sys.argv[1]):
        main(["move", "--from", sys.argv[2], "--to", sys.argv[3]])
