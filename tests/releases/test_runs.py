"""Today's `pserver train` and `pserver predict` take up what a release's `pserver train` left."""

import json

import pyarrow.parquet
import pytest

from .installs import TODAY

TOWNS = 24
SETTINGS = ["--shards=2", "--trainers=2", "--rank=4", "--batch-size=20"]
QUESTION = ["--head", "town-0", "--relation", "1-ahead", "--json"]


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """The command, less its epochs and its folder. Its graph is a ring of towns."""
    graph = tmp_path_factory.mktemp("graph")
    facts = [f"town-{i}\t{n}-ahead\ttown-{(i + n) % TOWNS}\n" for n in (1, 2, 3) for i in range(TOWNS)]
    for split, lines in {"train": facts[:-12], "valid": facts[-12:-6], "test": facts[-6:]}.items():
        (graph / f"{split}.txt").write_text("".join(lines))
    return ["train", "kge", "--data", graph, *SETTINGS, "--json"]


@pytest.fixture(scope="module")
def uninterrupted(train, tmp_path_factory):
    """The folder of a run that today's code made alone."""
    folder = tmp_path_factory.mktemp("uninterrupted")
    TODAY.pserver(*train, "--epochs=4", "--out", folder)
    return folder


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def result(output):
    return json.loads(output.splitlines()[-1])


def prediction(install, folder):
    return json.loads(install.pserver("predict", folder, *QUESTION))


def assert_refused(*command):
    done = TODAY.attempt("-m", "pserver", *command)
    assert done.returncode != 0 and "repeat its command" in done.stderr, done.stdout + done.stderr


def test_an_out_folder_predicts_and_resumes(release, train, uninterrupted, tmp_path):
    early = result(release.pserver(*train, "--epochs=2", "--out", tmp_path))
    assert prediction(TODAY, tmp_path) == prediction(release, tmp_path)
    assert_refused(*train, "--epochs=4", "--out", tmp_path, "--seed=1")

    output = TODAY.pserver(*train, "--epochs=4", "--out", tmp_path)
    # A run that began again would end in the same metrics.
    assert f"resuming after step {early['steps']}\n" in output
    assert metrics(tmp_path) == metrics(uninterrupted)
    assert prediction(TODAY, tmp_path) == prediction(TODAY, uninterrupted)


def test_a_data_dir_resumes_with_its_own_settings_only(release, train, uninterrupted, tmp_path):
    early = result(release.pserver(*train, "--epochs=2", "--data-dir", tmp_path))
    # No table's spec holds the batch size, so only the run's tag can tell that it differs.
    other_settings = [*train, "--epochs=8", "--data-dir", tmp_path, "--batch-size=10"]
    assert_refused(*other_settings)

    output = TODAY.pserver(*train, "--epochs=4", "--data-dir", tmp_path)
    assert f"resuming after step {early['steps']}\n" in output
    assert result(output) == metrics(uninterrupted)["result"]
    assert_refused(*other_settings)


def test_a_run_that_was_trained_on_pandas_index_resumes(release, tmp_path):
    columns = {"label": [0, 1, 1, 0] * 5, "site": list("abcd" * 5), "__index_level_0__": range(100, 120)}
    pyarrow.parquet.write_table(pyarrow.table(columns), clicks := tmp_path / "clicks.parquet")
    train = ["train", "ctr", "--train", clicks, "--test", clicks, "--json", "--out"]
    early = result(release.pserver(*train, tmp_path / "resumed", "--epochs=1"))
    output = TODAY.pserver(*train, tmp_path / "resumed", "--epochs=2")
    assert f"resuming after step {early['steps']}\n" in output
    assert result(output) == result(release.pserver(*train, tmp_path / "whole", "--epochs=2"))
