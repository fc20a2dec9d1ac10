"""Every release must open these files. Never write them again; a new format gets a new folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.direct import connect, new_cores, open_storage
from tests.reference import ReferenceTable, real

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-1"
RECIPE = json.loads((FIXTURE / "recipe.json").read_text())
APPLIED_STEPS = 4
"""The steps that release 1 applied. The data directory also holds the parts of the next."""


def batch(table, step):
    ids = np.array(RECIPE["ids"][step]) * RECIPE["tables"][table.name]["stride"]
    width = table.dim * (1 + (table.dtype.kind == "c"))
    values = np.sin(np.arange(len(ids) * width) + step).reshape(len(ids), width)
    return ids, values.astype(np.finfo(table.dtype).dtype).view(table.dtype)


def expected_rows(table, ids, steps):
    """Worked out by the NumPy reference, from the first values that format 1 gave these ids."""
    recipe = RECIPE["tables"][table.name]
    first = np.array(recipe["first"], np.finfo(table.dtype).dtype).view(table.dtype)
    reference = ReferenceTable(*recipe["optimizer"], dict(zip(ids.tolist(), first, strict=True)).get)
    touched, counts = {}, {}
    for reference.steps in range(1, steps + 1):
        if table.name == "ftrl":
            reference.name = "FTRL of format 1" if reference.steps <= APPLIED_STEPS else "FTRL"
        for key, gradient in zip(*batch(table, reference.steps - 1), strict=True):
            touched[key], counts[key] = reference.steps, counts.get(key, 0) + 1
            if counts[key] >= recipe["spec"].get("admit_after", 1):
                reference.apply(int(key), real(gradient))
        for key in [
            key
            for key, last in touched.items()
            if reference.steps - last >= recipe["spec"].get("expire_after", 99)
        ]:
            for known in (touched, counts, reference.rows, reference.state):
                known.pop(key, None)
    return reference.pull(ids.tolist())


def check_and_go_on(client, steps):
    """One more step shows that optimizer state, counts and ages have been kept too."""
    tables = [client.table(name) for name in RECIPE["tables"]]
    for step in (steps, steps + 1):
        assert client.step == step
        for table in tables:
            ids = np.arange(6) * RECIPE["tables"][table.name]["stride"]
            np.testing.assert_allclose(table.pull(ids), expected_rows(table, ids, step), rtol=1e-5, atol=1e-6)
        client.push({table: batch(table, step) for table in tables})


def test_a_data_directory_of_format_1_opens(tmp_path):
    shutil.copytree(FIXTURE / "data", tmp_path / "data")
    storages = [open_storage(tmp_path / "data" / f"shard-{shard}", shard, 2) for shard in range(2)]
    assert all(storage.core.rounds.parts and storage.core.writers.numbers() for storage in storages)
    check_and_go_on(connect([storage.core for storage in storages], "fixture"), 5)
    for storage in storages:
        storage.close()


@pytest.mark.parametrize("shards", [1, 3])
def test_a_checkpoint_of_format_1_loads(tmp_path, shards):
    client = connect(new_cores(shards), "later")
    assert client.load(shutil.copytree(FIXTURE / "checkpoint", tmp_path / "checkpoint")) == b"extra bytes"
    check_and_go_on(client, 4)
