"""What a data directory says about whether it may be erased, and whether it is whole."""

import contextlib
import itertools
import shutil

from pserver.shard.storage.log_format import RecordReader
from tests.direct import open_storage

from .test_format_1 import FIXTURE


def test_a_snapshot_without_record_numbers_counts_as_data(tmp_path):
    """The log is cut to its heading, as it is when nothing has been written since the snapshot."""
    folder = shutil.copytree(FIXTURE / "data" / "shard-0", tmp_path / "data")
    (log,) = folder.glob("log-*")
    reader = RecordReader(log)
    list(itertools.islice(reader, 2))
    log.write_bytes(log.read_bytes()[: reader.end])
    with contextlib.closing(open_storage(folder, 0, 2)) as storage:
        assert list(storage.core.catalog)
        assert storage.core.pair.has_data and not storage.core.pair.is_new


def test_a_copy_that_was_killed_while_it_began_afresh_logs_again(tmp_path):
    """It names no primary to join, so it may serve as a new shard."""
    with contextlib.closing(open_storage(tmp_path)) as storage:
        storage.discard("")
    with contextlib.closing(open_storage(tmp_path)) as storage:
        assert storage.core.journal
        lineage = storage.core.lineage
    with contextlib.closing(open_storage(tmp_path)) as storage:
        assert storage.core.lineage == lineage
