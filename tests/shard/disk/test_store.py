"""A disk store against one in memory, and against a disk that fails."""

import errno
import os

import numpy as np
import pytest

import pserver
from pserver.shard.disk import folder
from pserver.shard.disk.reader import Reader
from pserver.shard.disk.store import DiskStore, DiskTier
from pserver_kernels.backend import Contribution
from pserver_kernels.cpu.rounding import rounding_seeds
from pserver_kernels.cpu.store import CpuStore
from pserver_proto.tables.optimizers import coefficients
from pserver_proto.tables.spec import TableSpec

ROWS = 600
EVERY = np.arange(ROWS)


class Twins:
    """A store on disk and one in memory, which are given the same changes."""

    def __init__(self, tier, dim=6, optimizer=None, dtype="float32", storage_dtype=None):
        optimizer, init = optimizer or pserver.Adagrad(0.1), pserver.Normal()
        self.spec = TableSpec(
            "t", None, dim, dtype, optimizer, init, storage_dtype=storage_dtype, tier="disk"
        )
        self.form, self.rng = self.spec.row_format, np.random.default_rng(dim)
        self.disk, self.memory = self.both = DiskStore(self.spec, tier), CpuStore(self.form, None)
        for store in self.both:
            store.reserve(ROWS)
            store.initialize(EVERY, EVERY)

    def change(self, most=80):
        rng, form = self.rng, self.form
        slots = rng.choice(ROWS, rng.integers(most), replace=False)
        kind, gradient = rng.integers(6), rng.standard_normal((len(slots), form.width)).astype(form.dtype)
        values, state = self.read(self.memory, rng.integers(ROWS, size=len(slots)))
        seeds = rounding_seeds("t", slots, 1) if form.storage else None
        for store in self.both:
            if kind == 0:
                store.initialize(slots, slots + 1)
            elif kind < 3:
                store.write(slots, values, state if kind == 1 else None)
            else:
                numbers = coefficients(self.spec.optimizer, 0.1, 1, 1.0)
                store.update(
                    np.where(slots % 9, slots, -1), [Contribution(store.stage(gradient))], numbers, seeds
                )

    def read(self, store, slots):
        form = self.form
        found = (
            np.zeros((len(slots), form.width), form.stored_dtype),
            np.zeros((len(slots), form.state_width), form.dtype),
        )
        store.read(slots, *found)
        return found

    def gather(self, store, slots):
        store.gather(slots, slots, out := np.zeros((len(slots), self.form.width), self.form.dtype))
        return [out]

    def agree(self, slots, how):
        found, expected = (how(store, slots) for store in self.both)
        return all(a.tobytes() == b.tobytes() for a, b in zip(found, expected, strict=True))

    def unreadable(self):
        """The slots that raise. Every other has its right row."""
        failed = []
        for slot in EVERY:
            try:
                assert self.agree(np.array([slot]), self.read)
            except pserver.DiskError:
                failed.append(slot)
        return np.array(failed, np.int64)


@pytest.fixture
def tier(tmp_path):
    return DiskTier(tmp_path, 4096, segment_bytes=4096)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dim": 1, "optimizer": pserver.SGD(), "storage_dtype": "float16"},
        {"dim": 3, "optimizer": pserver.RowwiseAdam(), "dtype": "complex128", "storage_dtype": "bfloat16"},
        {"dim": 700, "optimizer": pserver.Adam()},
    ],
)
def test_a_store_on_disk_has_the_bits_of_one_in_memory(tier, options, monkeypatch):
    monkeypatch.setattr(folder, "_BUFFER_BYTES", 3 * 4096)
    twins = Twins(tier, **options)
    size = twins.disk.file.size
    for _ in range(10 if twins.form.width > 100 else 100):
        twins.change()
        assert twins.agree(twins.rng.integers(-1, ROWS, 50), twins.gather)
    assert twins.agree(EVERY, twins.read)
    assert twins.disk.misses > twins.disk.cache.size
    assert twins.disk.file.path.stat().st_size == size


def test_tables_share_the_cache_and_one_alone_may_fill_it(tier):
    first = Twins(tier)
    assert first.disk.cache.nbytes > 0.9 * tier.memory.limit
    everyone = [first, Twins(tier, dim=2), Twins(tier, dim=9)]
    for twins in everyone * 20:
        twins.change()
        assert sum(each.disk.cache.nbytes for each in everyone) == tier.memory.used <= tier.memory.limit
    assert all(twins.disk.cache.nbytes > tier.memory.limit / 4 for twins in everyone)
    assert all(twins.agree(EVERY, twins.read) for twins in everyone)
    for twins in everyone[1:]:
        twins.disk.close()
    assert first.agree(EVERY, first.gather)
    assert first.disk.cache.nbytes > 0.9 * tier.memory.limit


def test_small_and_idle_tables_leave_the_cache_to_a_busy_one(tier):
    idle, busy = Twins(tier), Twins(tier)
    empty = [DiskStore(idle.spec, tier) for _ in range(8)]
    hot = EVERY[: int(0.9 * tier.memory.limit) // busy.disk.cache.frame_bytes]
    busy.disk.reserve(2 * ROWS)
    assert busy.disk.cache.most_at_once > len(hot) / 2
    for _ in range(200 * len(empty)):
        busy.disk.warm(hot)
    assert busy.disk.is_cached(hot)
    assert idle.agree(EVERY, idle.gather)
    assert idle.disk.cache.nbytes > 0.45 * tier.memory.limit


def test_rows_in_use_stay_in_the_cache_while_others_pass_through_and_a_scan_goes_by(tier):
    twins, hot = Twins(tier), EVERY[:20]
    for cold in np.split(EVERY[20:], 58):
        twins.gather(twins.disk, hot)
        twins.gather(twins.disk, cold)
        twins.read(twins.disk, EVERY)
        assert twins.disk.is_cached(hot)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize(
    "damage", ["a bit of a row", "a bit of a slot", "zeros", "another block", "old blocks"]
)
def test_a_damaged_row_is_never_served_even_after_it_has_been_moved(tier, damage):
    twins = Twins(tier)
    path = twins.disk.file.path
    old = path.read_bytes()
    for _ in range(0 if damage != "old blocks" else 40):
        twins.change()
    offset, data = {
        "a bit of a row": (30, bytes([old[30] ^ 1])),
        "a bit of a slot": (8, bytes([old[8] ^ 1])),
        "zeros": (4096, bytes(4096)),
        "another block": (0, old[4096:8192]),
        "old blocks": (0, old),
    }[damage]
    overwrite(path, offset, data)
    damaged = twins.unreadable()
    assert len(damaged)
    with pytest.raises(
        pserver.DiskError, match=r"table 't': .*\.rows' has a damaged row; .*restart the shard"
    ):
        twins.gather(twins.disk, damaged)
    damaged, segments = damaged[:1], twins.disk._segments
    others = np.setdiff1d(EVERY, damaged)
    segment = segments._records.get(damaged) // segments._layout.per_segment
    fillings = segments._fillings[segment]
    twins.disk.write(others, *twins.read(twins.memory, others))
    for _ in range(100):
        twins.disk.write(slots := twins.rng.permutation(others)[:40], *twins.read(twins.memory, slots))
    assert segments._fillings[segment] > fillings
    assert twins.unreadable().tolist() == damaged.tolist()
    twins.disk.write(damaged, *twins.read(twins.memory, damaged))
    assert twins.agree(EVERY, twins.gather)


def test_a_file_that_has_been_cut_short_is_named(tier):
    twins = Twins(tier)
    os.truncate(twins.disk.file.path, 4096)
    with pytest.raises(pserver.DiskError, match="cannot be read: it has been cut short"):
        twins.read(twins.disk, EVERY)


def test_a_failed_read_has_the_reason_of_the_system(tmp_path):
    reader, out = Reader(), np.zeros(8, np.uint8)
    with (tmp_path / "file").open("wb") as file, pytest.raises(OSError, match="Bad file descriptor"):
        reader.read(file.fileno(), np.array([0]), np.array([8]), np.array([out.ctypes.data]))


@pytest.mark.parametrize("call", ["read", "write"])
def test_no_row_is_lost_to_errors_that_pass(tier, monkeypatch, call):
    twins, failures = Twins(tier), []
    owner, name = (Reader, "read") if call == "read" else (os, "pwrite")
    real = getattr(owner, name)

    def flaky(*arguments):
        if twins.rng.random() < 0.2:
            failures.append(call)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return real(*arguments)

    for _ in range(100):
        twins.change(40)
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, flaky)
            before = len(failures)
            try:
                assert twins.agree(twins.rng.integers(ROWS, size=50), twins.gather)
                assert len(failures) == before
            except pserver.DiskError as error:
                assert "Input/output error" in str(error)
    assert len(failures) > 5
    assert twins.agree(EVERY, twins.gather)


def test_a_segment_that_can_never_be_read_does_not_stop_writes(tier, monkeypatch):
    twins, real = Twins(tier), Reader.read

    def read(self, descriptor, offsets, sizes, addresses):
        if 0 in offsets:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        real(self, descriptor, offsets, sizes, addresses)

    monkeypatch.setattr(Reader, "read", read)
    lost, failures = twins.unreadable()[:1], 0
    for _ in range(6):
        slots = twins.rng.permutation(np.setdiff1d(EVERY, lost))
        try:
            twins.disk.write(slots, *twins.read(twins.memory, slots))
        except pserver.DiskError:
            failures += 1
    assert failures == 1
    assert twins.unreadable().tolist() == lost.tolist()


def test_a_start_removes_the_files_of_dead_shards_and_no_others(tier, tmp_path):
    twins = Twins(tier)
    (tmp_path / "pserver-0123456789abcdef.rows").touch()
    (notes := tmp_path / "pserver-notes.rows").touch()
    DiskTier(tmp_path, 4096)
    assert set(tmp_path.iterdir()) == {notes, twins.disk.file.path}
    twins.disk.close()
    assert list(tmp_path.iterdir()) == [notes]
