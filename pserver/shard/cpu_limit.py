"""How many cores this process can keep busy, on its machine or in its container."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """A container with a CPU quota sees all of its host's cores, and is paused if it uses more than its share."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas(cgroups, membership))])


def _quotas(cgroups: Path, membership: Path) -> Iterator[float]:
    """The quota, in cores, of this process's control group and of its parents, where they have one."""
    for line in _read(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:  # Version 2 has one tree for all controllers.
                words = _read(cgroups / folder / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                words = [_read(cgroups / "cpu" / folder / f"cpu.cfs_{x}_us") for x in ("quota", "period")]
            else:
                break
            # A group without a quota has "max" or -1.
            if words and all(word.isdecimal() for word in words):
                yield int(words[0]) / int(words[1])


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
