"""Steers the saves and exports that a client makes in the background, once their step is frozen."""

import contextlib
import errno
import os
import threading

import pytest

from pserver_trainer.copies import Copies, close_reader


class Steering:
    """`began` counts the copies that have reached the background. Each waits there while `go` is clear."""

    def __init__(self):
        self.began = 0
        self.go = threading.Event()
        self.faults = {}
        """By a copy's number, from 1: "view" ends its view on the shards, and "disk" refuses its writes."""


@contextlib.contextmanager
def steered(*, paused=False, faults=()):
    steering, read = Steering(), Copies._read
    steering.faults = dict(faults)

    def steered_read(self, copy, reader, view, **options):
        if self.backlog.is_this_thread:
            steering.began += 1
            assert steering.go.wait(120)
            fault = steering.faults.pop(steering.began, None)
            if fault:
                close_reader(self._transport, reader)
            if fault == "disk":
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return read(self, copy, reader, view, **options)

    if not paused:
        steering.go.set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Copies, "_read", steered_read)
        try:
            yield steering
        finally:
            steering.go.set()
    assert not steering.faults, "a fault did not fire"
