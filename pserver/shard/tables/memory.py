"""How much memory this process may have: the least that its machine, its container and `ulimit` allow."""

import os
import resource
import socket
from collections.abc import Iterator
from pathlib import Path

import xxhash

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_TABLE_SHARE = 0.8
"""The rest is for messages, snapshots and the interpreter."""


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _limited_groups(cgroups: Path, membership: Path) -> Iterator[tuple[int, Path]]:
    """The memory limit and the folder of this process's control group and its parents, where they have one."""
    for line in _read(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group = Path(name.lstrip("/"))
            for folder in (cgroups / controllers / each for each in (group, *group.parents)):
                text = _read(folder / ("memory.limit_in_bytes" if controllers else "memory.max"))
                if text.strip().isdecimal():
                    yield int(text), folder


def address_space_left() -> list[int]:
    """What each of `ulimit -v` and `ulimit -d` still allows, if it is set."""
    limits = {"VmSize:": resource.RLIMIT_AS, "VmData:": resource.RLIMIT_DATA}
    return [
        limit - 1024 * _sum_of(Path("/proc/self/status"), (field,))
        for field, kind in limits.items()
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]


def total_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(
        [machine, *address_space_left(), *(limit for limit, _ in _limited_groups(cgroups, membership))]
    )


def default_limit() -> int:
    return int(_TABLE_SHARE * total_memory())


def _sum_of(path: Path, names: tuple[str, ...]) -> int:
    return sum(int(line.split()[1]) for line in _read(path).splitlines() if line.split()[0] in names)


def _free_by_folder(cgroups: Path, membership: Path) -> dict[Path | None, int]:
    """What is free in each limited control group, and under None in the machine."""
    machine = 1024 * _sum_of(Path("/proc/meminfo"), ("MemAvailable:",)) or total_memory(cgroups, membership)
    free: dict[Path | None, int] = {None: machine}
    for limit, folder in _limited_groups(cgroups, membership):
        free[folder] = limit - _sum_of(folder / "memory.stat", ("anon", "shmem", "total_rss"))
    return free


def available_memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """What could be handed out now, with the other processes of the machine or container counted."""
    return min([*_free_by_folder(cgroups, membership).values(), *address_space_left()])


def shared_pools(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> dict[int, int]:
    """What is free in the machine and in each container, by a key that is the same for every process in it."""
    return {
        key_on_this_machine(folder.stat().st_ino if folder else 0): free
        for folder, free in _free_by_folder(cgroups, membership).items()
    }


def key_on_this_machine(number: int) -> int:
    """The number of a device or an inode means something only together with the running Linux."""
    return xxhash.xxh3_64_intdigest((_read(_BOOT_ID) or socket.gethostname()).encode(), seed=number)
