"""Two hosts that share a folder over NFS keep out of each other's way."""

import contextlib
import errno
import fcntl
import os
import stat
from pathlib import Path

import pytest

import pserver
from pserver.models import run_folder
from pserver.models.recipe import Recipe
from pserver.shard.storage import data_dir
from pserver.shard.storage.log_format import StorageError
from pserver_proto.formats import atomic_files
from tests.direct import connect, make_tables, new_cores, open_storage, read_tree, write_tree

pytestmark = pytest.mark.usefixtures("quick_storage")
RECIPE = Recipe("ctr", {}, {}, None)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(data_dir, "_LOCK_SECONDS", 0)
    monkeypatch.setattr(run_folder, "_DYING_SECONDS", 0)


@pytest.fixture
def nfs(monkeypatch):
    """Every descriptor is on a host of its own: no other sees a folder's lock, and a file's needs the right mode."""
    flock, unseen = fcntl.flock, []

    def nfs_flock(descriptor, operation):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            unseen.append(descriptor)
            return
        useless_mode = os.O_RDONLY if operation & fcntl.LOCK_EX else os.O_WRONLY
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == useless_mode:
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", nfs_flock)
    yield
    assert unseen


@pytest.fixture
def saver():
    client = connect(new_cores(1))
    make_tables(client)
    return client


def test_a_data_directory_serves_one_host_at_a_time(nfs, tmp_path):
    with contextlib.closing(open_storage(tmp_path)):
        before = read_tree(tmp_path)
        with pytest.raises(StorageError, match="in use by another shard"):
            open_storage(tmp_path)
        assert read_tree(tmp_path) == before
    open_storage(tmp_path).close()


def test_a_save_waits_for_a_reader_on_another_host(nfs, saver, tmp_path):
    saver.save(tmp_path, extra=b"first")
    with pserver.open_checkpoint(tmp_path):
        with pytest.raises(pserver.CheckpointError, match="in use by another save, load"):
            saver.save(tmp_path)
        assert saver.load(tmp_path) == b"first"
    saver.save(tmp_path)


def test_a_run_folder_serves_one_host_at_a_time(nfs, tmp_path):
    folder = run_folder.RunFolder(tmp_path)
    with folder.locked(RECIPE, {}), pytest.raises(ValueError, match="in use by another run"):
        folder.locked(RECIPE, {}).__enter__()
    with folder.locked(RECIPE, {}):
        assert folder.recipe() == RECIPE


def test_release_1_which_locks_only_the_folder_is_still_respected(saver, tmp_path):
    with atomic_files.opened(tmp_path, os.O_RDONLY) as descriptor:
        assert atomic_files.try_lock(descriptor, 0)
        for use in (
            open_storage,
            saver.save,
            lambda path: run_folder.RunFolder(path).locked(RECIPE, {}).__enter__(),
        ):
            with pytest.raises((pserver.PServerError, ValueError), match="in use by another"):
                use(tmp_path)
    assert not read_tree(tmp_path)


def test_a_data_directory_that_cannot_be_locked_is_refused(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(StorageError, match="lock' cannot be locked: No locks available"):
        open_storage(tmp_path)


@pytest.mark.parametrize("has_lock_file", [True, False])
def test_a_load_opens_nothing_for_writing(saver, tmp_path, monkeypatch, has_lock_file):
    saver.save(tmp_path, extra=b"saved")
    if not has_lock_file:
        (tmp_path / "manifest.lock").unlink()
    real_open, modes = os.open, []
    monkeypatch.setattr(
        os, "open", lambda *given, **options: modes.append(given[1]) or real_open(*given, **options)
    )
    assert saver.load(tmp_path) == b"saved"
    assert set(modes) == {os.O_RDONLY}


@pytest.mark.parametrize("tree", [{}, {Path("manifest.json"): b"{}"}])
def test_a_folder_that_is_no_checkpoint_gets_no_lock_file(saver, tmp_path, tree):
    folder = write_tree(tmp_path / "other", tree)
    for use in (saver.load, pserver.open_checkpoint, *([saver.save] if tree else [])):
        with pytest.raises(pserver.CheckpointError):
            use(folder)
    assert read_tree(folder) == tree
