"""A kill, a power cut or an I/O error at every point of a save to a series, and of its pruning."""

import itertools
import json
import shutil
import uuid
from collections import Counter
from pathlib import Path

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import pserver
from tests.direct import connect, new_cores, stored_rows, write_tree
from tests.disks import Crashes

pytestmark = pytest.mark.usefixtures("quick_storage")

KEEP, IDS = 2, np.arange(20)


class Job:
    """Each save follows one step, and the job remembers what each should hold."""

    def __init__(self, root):
        self.root, self.saved = root, {}
        self._cores = new_cores(1)
        self._client = connect(self._cores)
        self._table = self._client.table("t", height=None, dim=1, optimizer=pserver.Adagrad())

    @property
    def step(self):
        return self._client.step

    def save(self, *, full=False):
        if full:
            self._client.drop_table("t")
            self._table = self._client.table("t", height=None, dim=1, optimizer=pserver.Adagrad())
        ids = IDS if full else [self.step]
        self._table.push(ids, np.full((len(ids), 1), self.step + 1))
        self._table.delete([IDS[-self.step]])
        self.saved[self.step] = stored_rows(self._cores[0])
        self.save_to(self.root)

    def save_to(self, root):
        pserver.Checkpoints(root, keep=KEEP).save(self._client, extra=b"%d" % self.step)

    def check(self, root):
        """Every step that is listed must load as it was, and the last one by default. Returns those steps."""
        series = pserver.Checkpoints(root)
        steps = series.steps()
        for step in steps:
            cores = new_cores(1)
            assert series.load(connect(cores), None if step == steps[-1] else step) == b"%d" % step
            assert stored_rows(cores[0]) == self.saved[step]
        return steps


def job_after(root, kinds):
    job = Job(root)
    for kind in kinds:
        job.save(full=kind == "full")
    return job


def manifest_in(folder):
    """In a store, a saver that was killed may have left only the copy."""
    with (fsspec.open_files(f"{folder}/*/manifest.json") or fsspec.open_files(f"{folder}/manifest.json"))[
        0
    ] as file:
        return json.load(file)


def assert_tidy(root):
    """The series holds the folders of its kept checkpoints and of their bases, and nothing else."""
    series, needed, (files, top) = pserver.Checkpoints(root), set(), fsspec.url_to_fs(str(root))
    folders = [Path(series.path(step)).name for step in series.steps()]
    while folders:
        manifest = manifest_in(f"{root}/{(folder := folders.pop())}")
        needed |= {f"{top}/{folder}", f"{top}/{folder}/parts-{manifest['id']}"}
        folders += [manifest["base"]["folder"]] if "base" in manifest else []
    found = files.find(top, maxdepth=2, withdirs=True)
    assert {path for path in found if Path(path).name not in ("manifest.json", "manifest.lock")} - {
        top
    } == needed


HISTORIES = [
    # The last save is an increment, after which the first three are of no more use.
    pytest.param(["full", "increment", "increment", "full"], False, id="increment"),
    pytest.param(["full", "increment", "full"], True, id="full", marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("kinds", "full"), HISTORIES)
def test_a_save_that_is_cut_off_anywhere_keeps_the_old_steps_or_the_new(disk, tmp_path, kinds, full):
    job = job_after(disk.root / "series", kinds)
    last = job.step
    outcomes = [[last - 1, last], [last, last + 1]]
    crashes = Crashes(disk, power_cuts=True)
    crashes.allowed = {0, 1}
    job.save(full=full)
    assert len(list(job.root.iterdir())) == 2
    assert ("base" in manifest_in(pserver.Checkpoints(job.root).path(last + 1))) != full
    crashes.allowed, seen = {1}, Counter()
    for folder, allowed in crashes.replay(tmp_path / "crashed"):
        outcome = outcomes.index(job.check(folder / "series"))
        assert outcome in allowed
        seen[outcome] += 1
        job.save_to(folder / "series")
        assert job.check(folder / "series") == outcomes[1]
        assert_tidy(folder / "series")
    assert min(seen[0], seen[1]) > 5


@pytest.mark.slow
def test_a_save_that_fails_anywhere_says_so_and_the_next_one_tidies_up(disk):
    failures = 0
    for point in itertools.count():
        job = job_after(disk.root / "series", ["full", "increment", "full"])
        fired = disk.fail_at(point)
        try:
            job.save()
        except pserver.CheckpointError as error:
            assert str(job.root) in str(error)
            assert job.check(job.root) in ([2, 3], [3, 4])
            failures += 1
        else:
            assert job.check(job.root) == [3, 4]
        disk.watch = lambda name: None
        job.save()
        assert job.check(job.root) in ([3, 5], [4, 5])
        assert_tidy(job.root)
        shutil.rmtree(job.root)
        if not fired:
            break
    assert 15 < failures < point - 10, "the other errors have met the pruning"


@pytest.mark.parametrize("root", ["series", "runs/first/series"])
def test_the_first_save_survives_a_power_cut_with_the_folders_that_it_made(disk, tmp_path, root):
    job = job_after(disk.root / root, ["full"])
    assert job.check(write_tree(tmp_path / "cut", disk.after_power_cut()[0]) / root) == [1]


def test_a_save_survives_a_power_cut_though_its_base_was_left_unsynced(disk, tmp_path):
    """The base's saver got as far as renaming its manifest."""
    job, calls = job_after(disk.root / "series", ["full"]), []

    def stop_after_the_rename(name):
        calls.append(name)
        if "replace" in calls[:-1]:
            raise OSError("the saver is dead")

    disk.watch = stop_after_the_rename
    with pytest.raises(pserver.CheckpointError, match="the saver is dead"):
        job.save()
    disk.watch = lambda name: None
    job.save()
    assert manifest_in(pserver.Checkpoints(job.root).path(3))["base"]["folder"].endswith("step-2")
    assert job.check(write_tree(tmp_path / "cut", disk.after_power_cut()[0]) / "series") == [2, 3]


@pytest.fixture
def store(monkeypatch):
    """A URL in memory, and a list that gets all its files after each upload or removal."""
    url, states = f"memory://{uuid.uuid4().hex}", []

    def watched(change):
        def call(self, path, *arguments):
            change(self, path, *arguments)
            if self._strip_protocol(path).startswith(root := self._strip_protocol(url)):
                files = {name: file for name, file in self.store.copy().items() if name.startswith(root)}
                states.append({name.removeprefix(root): file.getvalue() for name, file in files.items()})

        return call

    for name in ("pipe_file", "rm_file"):
        monkeypatch.setattr(MemoryFileSystem, name, watched(getattr(MemoryFileSystem, name)))
    return url, states


def upload(files, url=None):
    url = url or f"memory://{uuid.uuid4().hex}"
    for name, data in files.items():
        MemoryFileSystem().pipe_file(url + name, data)
    return url


def test_a_save_to_a_store_that_is_killed_anywhere_keeps_the_old_steps_or_the_new(store):
    url, states = store
    job, seen = job_after(url, ["full", "increment", "increment", "full"]), set()
    states.clear()
    job.save()
    for files in states:
        seen.add(tuple(job.check(killed := upload(files))))
        job.save_to(killed)
        assert job.check(killed) == [4, 5]
        assert_tidy(killed)
    assert seen == {(3, 4), (4, 5)} and len(states) > 15


def test_a_killed_savers_manifest_that_arrives_after_the_next_save_makes_no_checkpoint(store):
    url, states = store
    job = job_after(url, ["full", "increment"])
    # A save's last two uploads are its manifest's copy and its manifest.
    before, late = states[-3], {name: data for name, data in states[-2].items() if name not in states[-3]}
    assert [Path(name).name for name in late] == ["manifest.json"]
    job.root = upload(before)
    job.save()
    upload(late, job.root)
    assert job.check(job.root) == [1, 3]
