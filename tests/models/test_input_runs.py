"""The flags for input files reach the trainers and `pserver predict`, and a graph's best epoch is kept."""

import json

import numpy as np
import pytest

from pserver import SGD, cli, open_checkpoint
from pserver.models.history import History
from pserver.models.recipe import Recipe
from pserver.models.run_folder import RunFolder
from pserver.models.run_tag import tag_of
from pserver.models.saver import Saver
from tests.models.test_inputs import clicks, graph, pair
from tests.models.test_runs import FIXTURE
from tests.models.test_train import metrics, run


@pytest.fixture
def predict(capfd):
    def call(*words):
        status = cli.main(["predict", *map(str, words)])
        return status, *capfd.readouterr()

    return call


def probabilities(out):
    return [float(row.split(",")[1]) for row in out.splitlines()[1:]]


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        [*pair("ctr-decimals-as-text"), "--numeric", "numerical_1"],
        [*clicks("ctr-parquet-float-ids/clicks.parquet"), "--numeric", ""],
    ],
    ids=["decimals", "ids"],
)
def test_the_flag_of_a_note_lets_the_model_learn(words):
    assert metrics(*words)["auc"] == 1


@pytest.mark.slow
def test_a_bag_is_learnt_and_predicted_whatever_its_order_or_its_neighbours(predict, tmp_path):
    words = [*pair("ctr-multi-valued"), "--split", "genres", "--model", "fm", "--trainers", 2]
    assert metrics(*words, "--out", tmp_path / "run")["auc"] == 1

    def rated(*rows):
        (tmp_path / "new").write_text("\n".join(["genres", *rows]))
        return probabilities(predict(tmp_path / "run", "--input", tmp_path / "new")[1])

    both, reordered, one, _ = rated("Comedy|Drama", "Drama | Comedy", "Drama", "War|Horror|Drama")
    assert both == reordered > one == rated("Drama")[0]


@pytest.mark.slow
def test_a_file_to_predict_has_the_layout_of_the_training_file(predict, tmp_path):
    words = [*clicks("ctr-label-last-no-header/clicks.csv"), "--ignore", 1, "--out", tmp_path / "run"]
    assert metrics(*words, "--label", 3)["auc"] == 1
    (tmp_path / "labelled").write_text("1,news,0\n1,shop,1\n")
    (tmp_path / "bare").write_text("0,news\n0,shop\n")
    labelled, bare = (predict(tmp_path / "run", "--input", tmp_path / x)[1] for x in ("labelled", "bare"))
    news, shop = probabilities(bare)
    assert labelled == bare and news > 0.5 > shop


@pytest.mark.slow
def test_train_and_predict_both_tell_of_names_that_are_not_in_training(predict, tmp_path):
    words = [*graph("kg-unseen-test-entities"), "--rank", 2, "--epochs", 12, "--lr", 0.5, "--out", tmp_path]
    done = run("train", *words)
    assert done.stderr.count("note: 2 of 2 test triples have an entity") == 1
    assert done.stdout.count("first example") == 1
    assert done.stdout.index("'alder'") < done.stdout.index("epoch 1/")
    question = [tmp_path, "--head", "gorse", "--relation", "near", "--top", 1]
    assert "note: the names ['gorse'" in predict(*question)[2]

    epochs = json.loads((tmp_path / "metrics.json").read_text())["epochs"]
    best = epochs[np.argmax([each["valid"]["mrr"] for each in epochs])]
    assert f"best   epoch {best['epoch']}," in done.stdout
    with open_checkpoint(tmp_path / "best-epoch") as checkpoint:
        assert checkpoint.step == best["step"] < epochs[-1]["step"]
    assert predict(*question, "--best")[1] != predict(*question)[1]


@pytest.mark.slow
def test_only_a_better_epoch_replaces_the_best_even_after_the_history_is_lost(client, tmp_path):
    folder, recipe = RunFolder(tmp_path), Recipe("kge", {}, {})
    kept = []
    with folder.locked(recipe, {}):
        table = client.table("t", height=1, dim=1, optimizer=SGD(1), tag=tag_of(recipe))
        for figures in ([0.2, 0.5, 0.5, 0.3], [0.4, 0.6]):
            history = History()
            saver = Saver(client, folder, history, every=0)
            for mrr in figures:
                table.push([0], [[1]])
                history.end_epoch(client.step, client.step, {"mrr": mrr})
                saver.keep_if_best()
                kept.append(folder.best_epoch()["step"])
    assert kept == [1, 2, 2, 2, 2, 6]


def test_a_folder_with_no_best_epoch_says_so(predict):
    status, _, err = predict(FIXTURE / "kge", "--head=b", "--relation=follows", "--best")
    assert status == 1 and "has kept no best epoch" in err


def test_predict_takes_the_flags_of_a_file_and_tells_of_stray_quotes(predict, tmp_path):
    (tmp_path / "plain").write_text("site,price\nnews,low\n")
    (tmp_path / "odd").write_text("Export\nlow|news\n", "utf-16-le")
    flags = ["--skip-lines", 1, "--separator", "|", "--columns", "price,site", "--encoding", "utf-16le"]
    ask = [FIXTURE / "ctr", "--input"]
    assert predict(*ask, tmp_path / "odd", *flags) == predict(*ask, tmp_path / "plain")

    (tmp_path / "quotes").write_text('site,price\nnews,"low\nshop,high"\n')
    assert "line 2: a quote makes one row of 2 lines" in predict(*ask, tmp_path / "quotes")[2]
    assert len(probabilities(predict(*ask, tmp_path / "quotes", "--quoting", "none")[1])) == 2
    (tmp_path / "quotes").write_text('site,price,click\nnews,"low,\nshop,high",\n')
    assert "line 2: a quote makes one row of 2 lines" in predict(*ask, tmp_path / "quotes")[2]
