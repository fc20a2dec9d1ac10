"""`pserver train --out` and `pserver predict`, run as a user runs them."""

import csv
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import psutil
import pytest
import safetensors.numpy

import pserver
from pserver import cli
from pserver.models.kge.toy_graph import write_toy_graph
from tests.models.test_train import PSERVER, metrics, run

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-1"
# Each name, and how a CSV holds it.
ODD = {
    "007": "'007",
    "7": "'7",
    "1e5": "'1e5",
    "=1+1": "'=1+1",
    "@cell": "'@cell",
    "'quoted": "''quoted",
    "TRUE": "'TRUE",
    "MARCH1": "'MARCH1",
    'say "hi", ok': 'say "hi", ok',
    "tab\there": "tab\there",
    "東京": "東京",
    "<Zoë>": "'<Zoë>",
}


@pytest.fixture
def command(capfd):
    """Run a command in this process. It must succeed and print, or with `fails`, be refused in one line."""

    def call(*words, fails=False):
        status = cli.main(list(map(str, words)))
        out, err = capfd.readouterr()
        assert (status, err.count("\n")) == (fails, fails), err
        return err if fails else out

    return call


def stored(folder):
    """Each table's columns, in the order of their ids, read without pserver."""
    tables = {}
    for table in json.loads((folder / "checkpoint/manifest.json").read_text())["tables"]:
        parts = [safetensors.numpy.load_file(folder / "checkpoint" / part["file"]) for part in table["parts"]]
        columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        order = np.argsort(columns["ids"])
        tables[table["spec"]["name"]] = {name: column[order] for name, column in columns.items()}
    return tables


def assert_same_run(folder, expected):
    np.testing.assert_equal(stored(folder), stored(expected))
    for name in ("metrics.json", "curve.svg"):
        assert (folder / name).read_text() == (expected / name).read_text()


def read_csv(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def write_ring(folder, order=1):
    folder.mkdir()
    names = list(ODD)
    facts = [(name, "-> next", names[i - 1]) for i, name in enumerate(names)][::order]
    for split in ("train", "valid", "test"):
        with open(folder / f"{split}.csv", "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(facts)
    return folder


def write_clicks(path, rows):
    values = np.random.default_rng(0).integers(5, size=(rows, 3))
    path.write_text("click,site,user,i1\n" + "".join(f"{int(a == b)},{a},{b},{n}\n" for a, b, n in values))
    return path


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    """The words of a finished run, which tests leave as it is, and its folder."""
    root = tmp_path_factory.mktemp("ring")
    words = [
        "kge",
        "--data",
        write_ring(root / "data"),
        "--rank",
        8,
        "--lr",
        0.5,
        "--batch-size",
        6,
        "--epochs",
        8,
    ]
    assert metrics(*words, "--out", root / "my run")["mrr"] == 1
    return words, root / "my run"


def test_a_folder_holds_the_names_the_metrics_and_a_plot(ring):
    folder = ring[1]
    assert json.loads((folder / "names.json").read_bytes()) == {
        "entities": sorted(ODD),
        "relations": ["-> next"],
    }
    assert read_csv(folder / "entities.csv")[1:] == [
        [str(i), ODD[name]] for i, name in enumerate(sorted(ODD))
    ]
    assert read_csv(folder / "relations.csv") == [["id", "name"], ["0", "'-> next"]]
    found = json.loads((folder / "metrics.json").read_text())
    assert [(each["epoch"], each["step"]) for each in found["epochs"]] == [(e, 4 * e) for e in range(1, 9)]
    assert found["epochs"][-1]["valid"]["mrr"] == found["result"]["valid_mrr"]
    assert found["epochs"][0]["loss"] == pytest.approx(np.mean([loss for _, loss in found["curve"][:4]]))
    lines = ElementTree.parse(folder / "curve.svg").findall(".//{*}polyline")
    assert [len(set(line.get("points").split())) for line in lines] == [32, 8]


def test_predict_completes_triples_in_both_directions(ring, command, tmp_path):
    names, tables = list(ODD), stored(ring[1])
    entities, relations = (tables[name]["values"].view(np.complex64) for name in ("entities", "relations"))
    for i, name in enumerate(names):
        ask = ["predict", ring[1], "--relation=-> next", "--json", "--top", 99]
        found = json.loads(command(*ask, f"--head={name}", "--out", tmp_path / "tails.csv"))
        scores = (entities[sorted(ODD).index(name)] * relations[0] * entities.conj()).sum(axis=1).real
        assert {x["tail"]: x["score"] for x in found} == pytest.approx(
            dict(zip(sorted(ODD), scores, strict=True)), abs=1e-4
        )
        assert found[0]["tail"] == names[i - 1]
        assert read_csv(tmp_path / "tails.csv")[1:] == [[ODD[x["tail"]], str(x["score"])] for x in found]
        assert json.loads(command(*ask, f"--tail={names[i - 1]}"))[0]["head"] == name
    shown = command("predict", ring[1], "--head", " 東京 ", "--relation=-> next", "--top", 1)
    assert shown.splitlines()[1].endswith(r"  'tab\there'")


def test_mistakes_in_a_question_are_named(ring, command, tmp_path):
    ask = ["predict", ring[1], "--relation=-> next"]
    assert "no entity 'march 1'; the nearest names are 'MARCH1'" in command(
        *ask, "--head", "march 1", fails=True
    )
    assert "no relation 'zzz'; its names include '-> next'" in command(
        *ask, "--head=7", "--relation=zzz", fails=True
    )
    assert "--head or --tail" in command(*ask, fails=True)
    assert "is a file of the model" in command(
        *ask, "--head=7", "--out", ring[1] / "entities.csv", fails=True
    )
    assert "has no run.json" in command("predict", tmp_path, fails=True)


def test_another_run_is_refused_with_its_difference_and_changes_nothing(ring, command, tmp_path):
    words, folder = ring
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for change, difference in [
        (["--rank", 4, "--trainers", 2], "with --rank 8, not 4, and --trainers 1, not 2;"),
        (["--storage-dtype", "bfloat16"], "with --storage-dtype float32, not bfloat16;"),
        (["--data", write_ring(tmp_path / "reversed", -1)], "with other data (train, valid, test);"),
    ]:
        assert difference in command("train", *words, *change, "--out", folder, fails=True)
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["notes.txt", "run.json", "metrics.json"])
def test_a_folder_that_is_not_ours_is_left_alone(name, ring, command, tmp_path):
    (tmp_path / name).write_text("{}")
    assert name in command("train", *ring[0], "--out", tmp_path, fails=True)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "{}"}


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("run.json", '"format": 1', '"format": 2', "newer than 1; upgrade"),
        ("run.json", '"complex"', '"rotate"', "run.json is damaged or was edited"),
        ("names.json", '"007"', '"0007"', "names.json is damaged or was edited"),
        ("names.json", "]", "", "names.json is damaged"),
    ],
)
def test_a_newer_or_damaged_folder_is_refused(name, old, new, message, ring, command, tmp_path):
    folder = shutil.copytree(ring[1], tmp_path / "copy")
    (folder / name).write_bytes((folder / name).read_bytes().replace(old.encode(), new.encode()))
    assert message in command("predict", folder, "--head=7", "--relation=-> next", fails=True)


def test_another_runs_checkpoint_is_refused(ring, command, tmp_path):
    folder = shutil.copytree(ring[1], tmp_path / "copy", ignore=shutil.ignore_patterns("checkpoint"))
    shutil.copytree(FIXTURE / "kge/checkpoint", folder / "checkpoint")
    assert "is not of the run" in command("predict", folder, "--head=7", "--relation=-> next", fails=True)


@pytest.mark.slow
@pytest.mark.slow
def test_a_run_in_16_bits_is_continued_with_the_same_bits_and_predicts(ring, command, tmp_path):
    words = [*ring[0], "--storage-dtype", "float16"]
    assert metrics(*words, "--out", tmp_path / "whole")["mrr"] == 1
    metrics(*words, "--epochs", 3, "--out", tmp_path / "parts")
    metrics(*words, "--shards", 2, "--out", tmp_path / "parts")
    tables = stored(tmp_path / "parts")
    np.testing.assert_equal(tables, stored(tmp_path / "whole"))
    assert {table["values"].dtype.name for table in tables.values()} == {"float16"}
    question = ["--head", "7", "--relation", "-> next", "--top", 1, "--json"]
    assert json.loads(command("predict", tmp_path / "parts", *question))[0]["tail"] == "007"
    refusal = command("train", *ring[0], "--out", tmp_path / "parts", fails=True)
    assert "with --storage-dtype float16, not float32;" in refusal


@pytest.mark.slow
def test_a_run_on_shared_shards_harms_no_other_and_is_harmed_by_none(ring, tmp_path):
    with pserver.LocalCluster(1) as cluster:
        words = [*ring[0], "--addresses", cluster.addresses[0]]
        expected = metrics(*words, "--out", tmp_path / "run")
        assert "other data or settings" in run("train", *words, "--trainers", 2).stderr
        assert metrics(*words) == expected

        with pserver.connect(cluster.addresses, mode="sync", job="other") as client:
            client.table("items", height=1, dim=1)
        assert "also hold table 'items'" in run("train", *words, "--out", tmp_path / "run").stderr
        assert "their step is lost" in run("train", *words).stderr

        with pserver.connect(cluster.addresses) as client:
            client.drop_table("items")
        (tmp_path / "run/entities.csv").write_text("my notes")
        assert metrics(*words, "--out", tmp_path / "run") == expected
        assert (tmp_path / "run/entities.csv").read_text() == "my notes"


def test_values_that_the_model_has_never_seen_are_pointed_out(capfd, tmp_path):
    (tmp_path / "new.csv").write_text("site,price\nnews,1.0\nNEWS,2.0\n")
    assert cli.main(["predict", str(FIXTURE / "ctr"), "--input", str(tmp_path / "new.csv")]) == 0
    out, err = capfd.readouterr()
    assert out.count("\n") == 3
    assert "columns ['price'] occurred" in err and "1 of 2 rows, the first on line 3" in err


def test_a_folder_of_format_1_gives_the_answers_that_it_gave(command):
    expected = json.loads((FIXTURE / "answers.json").read_text())
    found = json.loads(command("predict", FIXTURE / "kge", "--head=b", "--relation=follows", "--json"))
    assert {x["tail"]: x["score"] for x in found} == pytest.approx(expected["kge"], abs=1e-5)
    rows = command("predict", FIXTURE / "ctr", "--input", FIXTURE / "clicks.csv").splitlines()[1:]
    assert [float(row.split(",")[1]) for row in rows] == pytest.approx(expected["ctr"], abs=1e-5)


@pytest.mark.parametrize("task", ["kge", pytest.param("ctr", marks=pytest.mark.slow)])
def test_a_folder_of_format_1_is_continued(task, tmp_path):
    folder, clicks = shutil.copytree(FIXTURE / task, tmp_path / task), FIXTURE / "clicks.csv"
    words = {
        "kge": ["--data", FIXTURE / "graph", "--model", "rotate"],
        "ctr": ["--train", clicks, "--test", clicks, "--model", "fm"],
    }[task]
    result = run("train", task, *words, "--rank", 2, "--epochs", 3, "--out", folder)
    assert "resuming after step 2\nepoch 3/3" in result.stdout, result.stderr
    before, after = (json.loads((x / "metrics.json").read_text())["epochs"] for x in (FIXTURE / task, folder))
    assert after[:2] == before and after[2]["loss"] < after[1]["loss"]


def test_probabilities_follow_the_stored_rows_and_the_lines_of_the_file(command, tmp_path):
    tables = stored(FIXTURE / "ctr")
    (tmp_path / "new.csv").write_text("Site;PRICE\n\nnews;\n;\nnever seen;\nnews;\n")
    command("predict", FIXTURE / "ctr", "--input", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    header, *rows = read_csv(tmp_path / "out.csv")
    assert (header, [line for line, _ in rows]) == (["line", "probability"], ["3", "5", "6"])
    ids = [pserver.hash_ids(value, salt=salt) for value, salt in [("news", "site"), ("", "price"), ("", "")]]
    w, v = (tables[name]["values"][np.isin(tables[name]["ids"], ids)] for name in ("weights", "factors"))
    logit = w.sum() + v[0] @ v[1] + v[0] @ v[2] + v[1] @ v[2]
    assert float(rows[0][1]) == float(rows[2][1]) == pytest.approx(1 / (1 + np.exp(-logit)))


def test_other_columns_are_named_and_change_no_probability(capfd, tmp_path):
    (tmp_path / "new.csv").write_text("id,price,Clicked,site\n007,high,?,shop\n")
    assert cli.main(["predict", str(FIXTURE / "ctr"), "--input", str(tmp_path / "new.csv")]) == 0
    out, err = capfd.readouterr()
    assert "ignoring the columns ['id']" in err
    assert float(out.split(",")[-1]) == pytest.approx(
        json.loads((FIXTURE / "answers.json").read_text())["ctr"][1]
    )


def test_a_bad_row_or_name_replaces_no_file(command, tmp_path):
    (tmp_path / "new.csv").write_text("site,price\na,b\nc\n")
    (tmp_path / "out.csv").write_text("mine")
    ask = ["predict", FIXTURE / "ctr", "--input", tmp_path / "new.csv", "--out"]
    assert "new.csv, line 3: found 1 field" in command(*ask, tmp_path / "out.csv", fails=True)
    assert "is the input" in command(*ask, tmp_path / "new.csv", fails=True)
    assert (
        sorted(os.listdir(tmp_path)) == ["new.csv", "out.csv"]
        and (tmp_path / "out.csv").read_text() == "mine"
    )


def interrupt(words, folder, number, is_time):
    """Signal the command once `is_time()` holds with its ranks stopped. Returns the checkpoint's step."""
    with subprocess.Popen([*PSERVER, "train", *map(str, words)], stdout=subprocess.DEVNULL) as job:
        while True:
            assert job.poll() is None, "the run ended before its interruption"
            if is_time():
                family = psutil.Process(job.pid).children()
                ranks = [child for child in family if "train" in child.cmdline()]
                for rank in ranks:
                    rank.suspend()
                if is_time():
                    break
                for rank in ranks:
                    rank.resume()
            time.sleep(0.001)
        assert "in use by another run" in run("train", *words).stderr
        job.send_signal(number)
        assert job.wait() != 0
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in ranks):
        time.sleep(0.01)
    return saved_step(folder)


def saved_step(folder):
    manifest = folder / "checkpoint/manifest.json"
    return json.loads(manifest.read_text())["step"] if manifest.exists() else 0


@pytest.mark.slow
def test_a_click_run_that_is_killed_inside_saves_and_passes_ends_with_the_same_bits(command, tmp_path):
    clicks, folder = write_clicks(tmp_path / "clicks.csv", 1000), tmp_path / "broken"
    words = ["ctr", "--train", clicks, "--test", clicks, "--model", "fm", "--batch-size", 10, "--trainers", 2]
    expected = metrics(*words, "--epochs", 2, "--out", tmp_path / "whole")

    words += ["--epochs", 2, "--out", folder]
    often = [*words, "--save-every", 0]
    in_a_save = lambda: saved_step(folder) > 5 and len(list(folder.glob("checkpoint/parts-*"))) == 2  # noqa: E731
    assert 5 < interrupt(often, folder, signal.SIGKILL, in_a_save) < 100
    assert len(list(folder.glob("checkpoint/parts-*"))) == 2
    assert 105 < interrupt(often, folder, signal.SIGINT, lambda: saved_step(folder) > 105) < 200
    step = interrupt(often, folder, signal.SIGTERM, lambda: in_a_save() and saved_step(folder) > 150)
    assert len(list(folder.glob("checkpoint/parts-*"))) == 1
    assert json.loads((folder / "metrics.json").read_text())["steps"] == step
    assert metrics(*words, "--shards", 2) == expected
    assert_same_run(folder, tmp_path / "whole")

    rows = command("predict", folder, "--input", clicks).splitlines()[1:]
    chances, labels = (
        np.array([float(row.split(",")[1]) for row in rows]),
        np.loadtxt(clicks, delimiter=",", skiprows=1)[:, 0],
    )
    assert -np.log(np.where(labels, chances, 1 - chances)).mean() == pytest.approx(
        expected["log_loss"], abs=1e-6
    )

    clicks.write_text(clicks.read_text()[:-2] + "9\n")
    assert "with other data (train)" in command("train", *words, fails=True)


@pytest.mark.slow
def test_a_graph_run_that_is_killed_and_then_lengthened_ends_with_the_same_bits(tmp_path):
    write_toy_graph(tmp_path / "towns")
    words, folder = ["kge", "--data", tmp_path / "towns", "--rank", 4, "--trainers", 2], tmp_path / "broken"
    expected = metrics(*words, "--epochs", 4, "--out", tmp_path / "whole")

    words += ["--out", folder, "--shards", 2]
    often = [*words, "--epochs", 3, "--save-every", 0]
    interrupt(often, folder, signal.SIGKILL, lambda: saved_step(folder) > 20 and saved_step(folder) % 19)
    assert metrics(*words, "--epochs", 3) != expected
    assert metrics(*words, "--epochs", 4) == expected
    assert "past --epochs 2" in run("train", *words, "--epochs", 2).stderr
    assert_same_run(folder, tmp_path / "whole")
