"""The callbacks save while training goes on, and at every moment some checkpoint is whole.

A copy of the folder, taken while a save is paused, is what a kill at that moment would leave.
"""

import shutil

import lightning
import pytest
import transformers

import pserver
from pserver_trainer.connection import connection_of
from tests.background_saves import steered

from ..helpers import close
from . import under_lightning, under_transformers

pytestmark = pytest.mark.filterwarnings("ignore")

OPTIONS = {"rule": "Adagrad", "weight_limit": 500}


class AtStep(lightning.Callback, transformers.TrainerCallback):
    """Calls a function once, when either library's trainer has taken so many steps."""

    def __init__(self, **calls):
        self.calls = {int(key.removeprefix("at_")): call for key, call in calls.items()}

    def on_train_batch_start(self, trainer, *_):
        self.calls.pop(trainer.global_step, lambda _: None)(trainer)

    def on_step_begin(self, args, state, control, **kwargs):
        self.calls.pop(state.global_step, lambda _: None)(None)

    def on_train_end(self, *args, **kwargs):
        assert not self.calls


def kill_during_second_save(saves, client, folder, copy):
    def pause(_):
        with connection_of(client).copies.turn():
            saves.go.clear()

    def kill(_):
        shutil.copytree(folder, copy)
        saves.go.set()

    return AtStep(at_5=pause, at_8=kill)


def names(folder, pattern):
    return sorted(path.name for path in folder.glob(pattern))


def lightning_fit(client, folder, *callbacks, saving=(), **options):
    return under_lightning.fit(
        client,
        folder=folder,
        saving={"filename": "{step}", **dict(saving)},
        callbacks=callbacks,
        **OPTIONS | options,
    )


def transformers_fit(client, folder, *callbacks, **options):
    return under_transformers.fit(folder, client, saves=True, callbacks=callbacks, **OPTIONS | options)


def test_lightning_keeps_the_last_whole_pair_and_names_it(client, tmp_path):
    folder, killed = tmp_path / "run", tmp_path / "killed"
    with steered() as saves:
        expected = lightning_fit(client, folder, kill_during_second_save(saves, client, folder, killed))
    assert saves.began == 3
    assert names(folder, "*.ckpt") == ["step=12.ckpt"] and len(names(folder, "*/manifest.json")) == 1
    assert names(killed, "*.ckpt") == ["step=3.ckpt", "step=6.ckpt"]
    with pytest.raises(
        pserver.CheckpointError, match=r"unfinished.*last whole checkpoint is .*killed/step=3.ckpt'"
    ):
        lightning_fit(client, killed, resume=killed / "step=6.ckpt")
    close(lightning_fit(client, killed, resume=killed / "step=3.ckpt"), expected, 0)


def test_transformers_keeps_the_last_whole_pair_and_names_it(client, tmp_path):
    folder, killed = tmp_path / "run", tmp_path / "killed"
    with steered() as saves:
        expected = transformers_fit(client, folder, kill_during_second_save(saves, client, folder, killed))
    assert saves.began == 3 and len(names(folder, "*/*/manifest.json")) == 2
    shutil.rmtree(folder)
    with pytest.raises(
        pserver.CheckpointError, match=r"unfinished.*last whole checkpoint is .*killed/checkpoint-3'"
    ):
        transformers_fit(client, killed, resume=True)
    close(transformers_fit(client, killed, resume=str(killed / "checkpoint-3")), expected, 0)


@pytest.mark.parametrize(
    ("fit", "options", "in_background"),
    [
        (lightning_fit, {"wait": True}, 0),
        (lightning_fit, {"saving": {"filename": "same"}}, 1),
        (transformers_fit, {"wait": True}, 0),
        (transformers_fit, {"save_total_limit": 1}, 0),
        # The first is the best, so from the third on the rotation removes the one before.
        (transformers_fit, {"eval_strategy": "steps", "eval_steps": 3, "metric_for_best_model": "first"}, 2),
        (
            transformers_fit,
            {
                "eval_strategy": "steps",
                "eval_steps": 3,
                "metric_for_best_model": "first",
                "load_best_model_at_end": True,
            },
            1,
        ),
    ],
)
def test_a_save_is_waited_for_if_asked_or_if_the_trainer_would_destroy_the_last(
    fit, options, in_background, client, tmp_path
):
    with steered() as saves:
        fit(client, tmp_path, **options)
    assert saves.began == in_background


def test_lightnings_explicit_save_is_whole_on_its_return(client, tmp_path):
    def save(trainer):
        trainer.save_checkpoint(tmp_path / "mine.ckpt")
        assert names(tmp_path, "mine.ckpt.tables-*/manifest.json")

    with steered() as saves:
        lightning_fit(client, tmp_path, AtStep(at_4=save))
    assert saves.began == 3


@pytest.mark.parametrize("fit", [lightning_fit, transformers_fit])
def test_a_lost_view_is_a_warning_and_a_full_disk_an_error(fit, client, tmp_path, caplog):
    def look(_):
        assert len(list(tmp_path.rglob("manifest.json"))) >= 1

    with steered(faults={2: "view"}) as saves:
        fit(client, tmp_path / "lost", AtStep(at_8=look))
    assert saves.began == 2 and "lacks its tables" in caplog.text
    with steered(faults={1: "disk"}), pytest.raises(pserver.CheckpointError, match="No space left"):
        fit(client, tmp_path / "full")
