"""Looking at processes and ports that a test has started."""

import contextlib
import socket
import time

import psutil


def wait_until(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def alive(pid):
    """An orphan stays a zombie in a container with no init, and that counts as ended."""
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_ended(pids):
    wait_until(lambda: not any(map(alive, pids)), f"processes {pids} to end")


def listening(address):
    host, port = address.rsplit(":", 1)
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0
