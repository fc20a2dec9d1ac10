"""Memory that a client and a shard on one host share, in place of sending payloads. The wire calls it a lane.

It is a memfd: it has no name in any file system, takes nothing from /dev/shm, and is gone when both
processes are. Only the same user can reach it, through /proc. Its size is sealed, so neither side can make the
other's accesses fault.
"""

import ctypes
import fcntl
import mmap
import os
import re
import secrets

import numpy as np

from pserver_kernels.pages import map_memory

from .. import shard_pb2 as pb
from .payload import Payload

HALF_BYTES = 32 << 20
"""The largest payload that shared memory carries. Pages take memory only once they are used."""
_NAME = re.compile(r"pserver-[0-9a-f]{32}")
# Linux's own numbers, and libc's function: conda's builds of Python have none of these in `os` and `fcntl`.
_CLOEXEC, _ALLOW_SEALING = 1, 2
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEAL_SEAL, _SEAL_SHRINK, _SEAL_GROW = 1, 2, 4


class SharedMemory:
    """One stream's mapping, with a half for each direction. It ends when the last array on it is dropped."""

    def __init__(self, descriptor: int) -> None:
        memory = mmap.mmap(descriptor, 2 * HALF_BYTES)
        self.requests: Payload = np.frombuffer(memory, np.uint8, HALF_BYTES)
        self.replies: Payload = np.frombuffer(memory, np.uint8, HALF_BYTES, HALF_BYTES)


def create_shared_memory() -> tuple[SharedMemory, pb.Lane] | None:
    """New shared memory, and an offer of it, whose descriptor the caller closes when the stream ends."""
    name, descriptor = f"pserver-{secrets.token_hex(16)}", -1
    try:
        descriptor = ctypes.CDLL(None).memfd_create(name.encode(), _CLOEXEC | _ALLOW_SEALING)
        if descriptor < 0:
            return None
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, 2 * HALF_BYTES)
        fcntl.fcntl(descriptor, _ADD_SEALS, _SEAL_SHRINK | _SEAL_GROW | _SEAL_SEAL)
        with map_memory(
            4 * HALF_BYTES
        ):  # Under `ulimit -v`, this must not take the last of the address space.
            return SharedMemory(descriptor), pb.Lane(pid=os.getpid(), descriptor=descriptor, name=name)
    except (OSError, MemoryError):
        if descriptor >= 0:
            os.close(descriptor)
        return None


def find_shared_memory(offer: pb.Lane) -> SharedMemory | None:
    """The memory that was offered, or None if the shard is on another host, in another container or another user's."""
    path = f"/proc/{offer.pid}/fd/{offer.descriptor}"
    target = f"/memfd:{offer.name} (deleted)"
    try:
        # On another host that path may be any file of any process, so it is opened only if the name is right.
        if not _NAME.fullmatch(offer.name) or os.readlink(path) != target:
            return None
        descriptor = os.open(path, os.O_RDWR)
        try:
            sealed = fcntl.fcntl(descriptor, _GET_SEALS) & _SEAL_SHRINK
            return (
                SharedMemory(descriptor)
                if sealed and os.readlink(f"/proc/self/fd/{descriptor}") == target
                else None
            )
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
