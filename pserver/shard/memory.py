"""How much memory this machine or container has."""

import os
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_TABLE_SHARE = 0.8
"""The rest is for messages, snapshots and the interpreter."""


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def total_memory(cgroups: Path = _CGROUPS, membership: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's memory, or the lowest limit on this process's control group and its parents."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for line in _read(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                text = _read(
                    cgroups
                    / controllers
                    / folder
                    / ("memory.limit_in_bytes" if controllers else "memory.max")
                )
                limits += [int(text)] if text.strip().isdecimal() else []
    return min(limits)


def default_limit() -> int:
    return int(_TABLE_SHARE * total_memory())


def available_memory() -> int:
    """What the machine could hand out now, with other processes counted."""
    for line in _read(Path("/proc/meminfo")).splitlines():
        if line.startswith("MemAvailable:"):
            return int(line.split()[1]) * 1024
    return total_memory()
