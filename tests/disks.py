"""Stands between the product and the file system, to see every change, fail it, or run out of space."""

import errno
import os
import shutil
import threading
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

from tests.direct import read_tree, write_tree

_CALLS = ("pwrite", "fsync", "replace", "ftruncate", "unlink", "rmdir", "mkdir", "link")
_BLOCK = 4096


class Disk:
    """Calls `watch(name)` before each change, and half-way through each write. Syncs are noted, not made."""

    def __init__(self, root, monkeypatch):
        self.root, self.watch, self.capacity = root, lambda name: None, None
        self._synced, self._kept, self._lock = {}, [], threading.RLock()
        self._real = {name: getattr(os, name) for name in (*_CALLS, "fstatvfs")}
        for name in _CALLS:
            monkeypatch.setattr(os, name, self._hook(name))
        monkeypatch.setattr(os, "fstatvfs", self._statvfs)

    def close(self):
        for descriptor in self._kept:
            os.close(descriptor)

    def _hook(self, name):
        def call(*arguments, **options):
            with self._lock:
                self.watch(name)
                return getattr(self, f"_{name}", self._real[name])(*arguments, **options)

        return call

    def _pwrite(self, descriptor, data, offset):
        if self.capacity is not None:
            data = data[: max(_blocks(os.fstat(descriptor).st_size) + self.free() - offset, 0)]
            if not len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        half = self._real["pwrite"](descriptor, data[: len(data) // 2], offset)
        self.watch("half a write")
        return half + self._real["pwrite"](descriptor, data[half:], offset + half)

    def _fsync(self, descriptor):
        inode = os.fstat(descriptor).st_ino
        for path in (self.root, *self.root.rglob("*")):
            if path.stat().st_ino == inode:
                # While it is open, no other file can get its number.
                self._kept.append(os.open(path, os.O_RDONLY))
                self._synced[inode] = _entries(path) if path.is_dir() else path.read_bytes()

    def used(self):
        return sum(_blocks(path.stat().st_size) for path in self.root.rglob("*") if path.is_file())

    def free(self):
        return max(self.capacity - self.used(), 0)

    def _statvfs(self, descriptor):
        if self.capacity is None or not any(self.root in path.parents for path in self._paths(descriptor)):
            return self._real["fstatvfs"](descriptor)
        return SimpleNamespace(f_bavail=self.free(), f_frsize=1)

    def _paths(self, descriptor):
        return [path for path in self.root.rglob("*") if path.stat().st_ino == os.fstat(descriptor).st_ino]

    def after_kill(self):
        return read_tree(self.root)

    def after_power_cut(self):
        """What is left if nothing unsynced reached the disk, and if names did but data did not."""
        names = {
            name: None if data is None else self._synced.get((self.root / name).stat().st_ino, b"")
            for name, data in read_tree(self.root).items()
        }
        return [dict(self._walk(self.root.stat().st_ino, Path())), names]

    def _walk(self, inode, prefix):
        for name, (child, is_folder) in self._synced.get(inode, {}).items():
            yield prefix / name, None if is_folder else self._synced.get(child, b"")
            if is_folder:
                yield from self._walk(child, prefix / name)

    def fail_at(self, point):
        """Make the change with this number fail. Returns a list that then holds its name."""
        seen, fired = [], []

        def watch(name):
            seen.append(name)
            if len(seen) == point + 1:
                fired.append(name)
                raise OSError(errno.EIO, os.strerror(errno.EIO))

        self.watch = watch
        return fired


class Crashes:
    """Every distinct state in which a crash could leave the disk, each with the outcomes that it may have."""

    def __init__(self, disk, *, power_cuts):
        self._disk, self._power_cuts = disk, power_cuts
        self.trees, self.points, self.allowed = {}, Counter(), None
        disk.watch = self.note

    def note(self, name):
        self.points[name] += 1
        for tree in (self._disk.after_kill(), *(self._disk.after_power_cut() if self._power_cuts else ())):
            key = frozenset(tree.items())
            self.trees[key] = self.trees.get(key, self.allowed) & self.allowed

    def replay(self, folder):
        self.note("end")
        self._disk.watch = lambda name: None
        assert self.points.keys() >= {
            "pwrite",
            "half a write",
            "fsync",
            "replace",
            "unlink",
            "rmdir",
            "mkdir",
        }
        for tree, allowed in self.trees.items():
            yield write_tree(folder, dict(tree)), allowed
            shutil.rmtree(folder)


def _entries(folder):
    return {path.name: (path.stat().st_ino, path.is_dir()) for path in folder.iterdir()}


def _blocks(size):
    return -(-size // _BLOCK) * _BLOCK
