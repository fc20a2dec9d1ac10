"""With `offload(..., drop_in=True)` as the only change, other libraries' trainers give their local results."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision

import pserver
from pserver.torch import onload

from ..drop_in.twins import drop_in
from ..helpers import close
from . import under_lightning, under_transformers

pytestmark = pytest.mark.filterwarnings("ignore")


def run_until_killed(program, addresses, mode, folder):
    command = [sys.executable, "-m", program.__name__, ",".join(addresses), mode, folder]
    assert subprocess.run(command, cwd=Path(__file__).parents[3], timeout=200).returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    "precision",
    [
        lambda: {},
        lambda: {"precision": "bf16-mixed"},
        lambda: {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**17))},
    ],
)
def test_lightning(client, precision):
    local, remote = (
        under_lightning.fit(each, gradient_clip_val=0.5, **precision()) for each in (None, client)
    )
    close(remote, local)
    assert client.table("net.item").steps() >= 6


def test_lightnings_clipping_by_value_is_refused(client):
    with pytest.raises(RuntimeError, match="clip by the 2-norm"):
        under_lightning.fit(client, gradient_clip_val=0.5, gradient_clip_algorithm="value")


@pytest.mark.parametrize("options", [{}, {"bf16": True}, {"neftune_noise_alpha": 1}])
def test_transformers(client, tmp_path, options):
    local, remote = (under_transformers.fit(tmp_path, each, **options) for each in (None, client))
    close(remote, local)
    name = "bert.embeddings.word_embeddings.weight"
    assert (local[name] - under_transformers.bert().state_dict()[name]).abs().max() > 1e-3


def test_a_killed_lightning_run_resumes_to_the_same_bits(shared_cluster, tmp_path):
    options = {"rule": "Adagrad", "weight_limit": 500, "gradient_clip_val": 0.5}
    with pserver.connect(shared_cluster(2)) as client:
        undisturbed = under_lightning.fit(client, **options)
    run_until_killed(under_lightning, addresses := shared_cluster(2), "sync", folder := tmp_path / "run [1]")
    shutil.copytree(folder, moved := tmp_path / "moved")
    with pserver.connect(addresses, mode="sync") as client:
        assert client.step == 8
        with pytest.raises(pserver.CheckpointError, match="step 6, while the shards hold step 8"):
            under_lightning.fit(client, resume=folder / "last.ckpt", **options)
        close(
            under_lightning.fit(client, folder=folder, resume=folder / "last.ckpt", **options), undisturbed, 0
        )
    names = sorted(path.name.partition("-")[0] for path in folder.glob("last*"))
    assert names == ["last.ckpt", "last.ckpt.tables"] and len(list(folder.iterdir())) == 4
    with pserver.connect(shared_cluster(3)) as client:
        close(
            under_lightning.fit(client, folder=tmp_path, resume=moved / "last.ckpt", **options),
            undisturbed,
            0,
        )
        shutil.rmtree(next(moved.glob("last.ckpt.tables-*")))
        with pytest.raises(pserver.CheckpointError, match="move that folder together with the checkpoint"):
            under_lightning.fit(client, folder=tmp_path, resume=moved / "last.ckpt", **options)


def test_a_killed_transformers_run_resumes_to_the_same_bits(shared_cluster, tmp_path):
    options = {"rule": "Adagrad", "weight_limit": 500}
    with pserver.connect(shared_cluster(2)) as client:
        undisturbed = under_transformers.fit(tmp_path, client, **options)
    run_until_killed(under_transformers, addresses := shared_cluster(2), "sync", folder := tmp_path / "run")
    with pserver.connect(addresses, mode="sync") as client:
        assert client.step == 8
        with pytest.raises(pserver.CheckpointError, match="step 6, while the shards hold step 8"):
            under_transformers.fit(folder, client, resume=True, **options)
        close(under_transformers.fit(folder, client, saves=True, resume=True, **options), undisturbed, 0)
    assert sorted(path.parts[-3] for path in folder.glob("*/*/manifest.json")) == [
        "checkpoint-12",
        "checkpoint-9",
    ]
    options |= {
        "saves": True,
        "restore_callback_states_from_checkpoint": True,
        "resume": str(folder / "checkpoint-9"),
    }
    with pserver.connect(shared_cluster(3)) as client:
        close(under_transformers.fit(tmp_path / "elsewhere", client, **options), undisturbed, 0)


def test_transformers_ends_with_the_tables_of_its_best_checkpoint(client, tmp_path):
    options = {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "load_best_model_at_end": True,
        "save_total_limit": None,
    }
    options |= {"metric_for_best_model": "loss", "greater_is_better": True, "max_grad_norm": 1}
    under_transformers.fit(tmp_path, client, saves=True, weight_limit=500, **options)
    best = transformers.TrainerState.load_from_json(
        tmp_path / "checkpoint-12/trainer_state.json"
    ).best_global_step
    assert client.table("bert.embeddings.word_embeddings").steps() == best < 12


@pytest.mark.parametrize("finish", [lambda model: model, onload])
def test_save_pretrained_has_the_rows(client, tmp_path, finish):
    model = drop_in(under_transformers.bert(), client).eval()
    model.get_input_embeddings().table.assign([5], torch.ones(1, 8))
    ids = torch.tensor([[5, 6]])
    expected = model(ids).logits
    finish(model).save_pretrained(tmp_path)
    close(type(model).from_pretrained(tmp_path)(ids).logits, expected)


def test_a_language_models_tied_table_stays_local_and_it_generates(client):
    local, remote = (under_transformers.bert(transformers.BertLMHeadModel).eval() for _ in range(2))
    with pytest.warns(UserWarning, match="word_embeddings' stays local"):
        drop_in(remote, client)
    close(*(model.generate(torch.tensor([[5, 6]]), max_new_tokens=3) for model in (local, remote)))
