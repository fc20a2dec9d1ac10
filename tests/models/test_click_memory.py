import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

# Prints the rows read, and the peak memory after a quarter of the file and after all of it.
READER = """
import pathlib, sys, psutil
from pserver.models.ctr.columns import ColumnFlags, open_clicks
from pserver.models.ctr.metrics import ClickMetrics
from pserver.models.readers.delimited import Reading
path, metrics, sizes = pathlib.Path(sys.argv[1]), ClickMetrics(), []
for batch in open_clicks(path, path, ColumnFlags(), Reading())[0].batches(4096):
    metrics.add(batch.ids[:, 0] / 2**62, batch.labels)
    sizes.append(psutil.Process().memory_info().rss)
print(metrics.examples, max(sizes[: len(sizes) // 4]), max(sizes))
"""


@pytest.mark.slow
@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_memory_does_not_grow_with_the_file(form, tmp_path):
    rows, rng, path = 4_000_000, np.random.default_rng(0), tmp_path / "clicks"
    table = pa.table(
        {"label": rng.integers(2, size=rows), **{x: rng.integers(2**62, size=rows) for x in "abcd"}}
    )
    if form == "csv":
        pyarrow.csv.write_csv(table, path)
    else:
        pq.write_table(table, path, row_group_size=rows)
    output = subprocess.run([sys.executable, "-c", READER, path], capture_output=True, text=True, check=True)
    examples, early, peak = map(int, output.stdout.split())
    assert examples == rows
    assert peak - early < 20e6 < path.stat().st_size / 5
    assert peak < 250e6
