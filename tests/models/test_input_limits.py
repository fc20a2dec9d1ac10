"""Files past the readers' limits are refused at once, and a bad row is found before any training."""

import gzip
import subprocess
import sys

import pytest

from pserver import cli
from tests.models.test_inputs import clicks, graph

pytestmark = pytest.mark.slow

# Prints the peak memory in kB. `ru_maxrss` would start from the peak of the process that runs the tests.
MEASURED = """
import re, sys, pserver.cli
pserver.cli.main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.parametrize(
    ("task", "start", "unit"),
    [(clicks, b"1,a,b\n0,", b"x"), (graph, b"a,r,b\nb,", b"x,"), (clicks, b'1,a,b\n0,"', b"x" * 99 + b"\n")],
    ids=["clicks", "graph", "an open quote"],
)
def test_a_row_of_a_gigabyte_is_refused_in_little_memory(task, start, unit, tmp_path):
    path = tmp_path / "long"
    path.write_bytes(gzip.compress(start) + gzip.compress(unit * (10**6 // len(unit))) * 1000)
    command = [sys.executable, "-c", MEASURED, "train", *task(path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "long, line 2: " in done.stderr and "limit of 4,000,000 characters" in done.stderr
    assert int(done.stdout) < 300_000


@pytest.mark.parametrize(("columns", "status"), [(10_000, 0), (100_000, 1)])
def test_columns_are_read_up_to_the_limit(columns, status, capfd, tmp_path):
    header = ",".join(["label", *(f"f{i}" for i in range(1, columns))])
    (tmp_path / "wide").write_text(f"{header}\n" + "".join(f"{y}{',a' * (columns - 1)}\n" for y in (0, 1)))
    assert cli.main(["train", *map(str, clicks(tmp_path / "wide")), "--dry-run"]) == status
    assert ("line 1: found 100,000 columns, and the limit is 10,000" in capfd.readouterr().err) == status


def test_a_bad_row_late_in_the_file_is_found_before_anything_is_trained_or_saved(capfd, tmp_path):
    (tmp_path / "train").write_text("click,site\n" + "1,the daily news\n" * 150_000 + "maybe,shop\n")
    (tmp_path / "test").write_text("click,site\n1,shop\n")
    words = [*clicks(tmp_path / "train", tmp_path / "test"), "--out", tmp_path / "run", "--save-every", 0]
    assert cli.main(["train", *map(str, words)]) == 1
    out, err = capfd.readouterr()
    assert "train, line 150002: the label is 'maybe'" in err
    assert out == "" and not (tmp_path / "run").exists()
