"""Every ranking and matching model of torch-rechub, under that library's own trainers."""

import pytest
import torch
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import matching, ranking
from torch_rechub.trainers import CTRTrainer, MatchTrainer

import pserver
from pserver.torch import offload

from ..helpers import close

IDS, DIM, BATCH, LENGTH = 30, 8, 16, 5


def one(name, size=IDS, **options):
    return SparseFeature(name, size, DIM, initializer=initializer, **options)


def many(name, pooling="concat", **options):
    return SequenceFeature(name, IDS, DIM, pooling, initializer=initializer, **options)


def initializer(height, dim, padding_idx=None):
    """The library's own first values are so small that the tables would hardly count in the loss."""
    module = torch.nn.Embedding(height, dim, padding_idx)
    module.weight.data *= 0.3
    return module


def mlp():
    return {"dims": [DIM, DIM]}


def fields(size=IDS):
    return [one(name, size) for name in ("user", "item", "other")]


def with_history():
    return [one("user")], [many("history", shared_with="item", padding_idx=0)], [one("item", padding_idx=0)]


def with_negatives():
    return *with_history(), [many("negatives", shared_with="item")]


def dien():
    user, history, item = with_history()
    return ranking.DIEN(user, history, [many("negatives", shared_with="item")], item, mlp())


def sasrec():
    shared = [many(name, shared_with="seq") for name in ("next", "not next")]
    return matching.SASRec([many("seq"), *shared], max_len=LENGTH)


def comirec_dr():
    model = matching.ComirecDR(*with_negatives(), LENGTH)
    model.capsule.w.data.normal_(std=0.3)  # The library leaves this memory as it finds it.
    return model


POINTWISE, PAIRWISE, LISTWISE = ({"mode": mode} for mode in range(3))
MODELS = {
    "AFM": (lambda: ranking.AFM(fields(), DIM), {}),
    "AutoInt": (lambda: ranking.AutoInt(fields(), [DenseFeature("price")], mlp_params=mlp()), {}),
    "BST": (lambda: ranking.BST(*with_history(), mlp(), nhead=2), {}),
    "DCN": (lambda: ranking.DCN(fields(), 2, mlp()), {}),
    "DCNv2": (lambda: ranking.DCNv2(fields(), 2, mlp()), {}),
    "DIEN": (dien, {"loss_mode": False}),
    "DIN": (lambda: ranking.DIN(*with_history(), mlp(), mlp()), {}),
    "DeepFFM": (lambda: ranking.DeepFFM(fields(), fields(3 * IDS), DIM, mlp()), {}),
    "DeepFM": (lambda: ranking.DeepFM(shared := fields(), shared, mlp()), {}),
    "EDCN": (lambda: ranking.EDCN(fields(), 2, mlp()), {}),
    "FatDeepFFM": (lambda: ranking.FatDeepFFM(fields(), fields(3 * IDS), DIM, 1, mlp()), {}),
    "FiBiNet": (lambda: ranking.FiBiNet(fields(), mlp()), {}),
    "WideDeep": (lambda: ranking.WideDeep([DenseFeature("price")], fields(), mlp()), {}),
    "ComirecDR": (comirec_dr, LISTWISE),
    "ComirecSA": (lambda: matching.ComirecSA(*with_negatives()), LISTWISE),
    "DSSM": (
        lambda: matching.DSSM([one("user"), many("history", "mean")], [one("item")], mlp(), mlp()),
        POINTWISE,
    ),
    "FaceBookDSSM": (
        lambda: matching.FaceBookDSSM(
            [one("user")], [one("item")], [one("other", shared_with="item")], mlp(), mlp()
        ),
        PAIRWISE,
    ),
    "GRU4Rec": (lambda: matching.GRU4Rec(*with_negatives(), mlp()), LISTWISE),
    "MIND": (lambda: matching.MIND(*with_negatives(), LENGTH), LISTWISE),
    "NARM": (lambda: matching.NARM(many("history"), DIM, 0.1, 0.1), LISTWISE),
    "SASRec": (sasrec, PAIRWISE),
    "SINE": (
        lambda: matching.SINE(["history"], ["item"], ["negatives"], IDS, DIM, DIM, 6, 2, LENGTH),
        LISTWISE,
    ),
    "STAMP": (lambda: matching.STAMP(many("history"), 0.3, 0.3), LISTWISE),
    "YoutubeDNN": (
        lambda: matching.YoutubeDNN(
            [one("user")], [one("item")], [many("negatives", shared_with="item")], mlp()
        ),
        LISTWISE,
    ),
    "YoutubeSBC": (
        lambda: matching.YoutubeSBC(
            [one("user")], [one("item")], [DenseFeature("price")], mlp(), mlp(), BATCH
        ),
        LISTWISE,
    ),
}


def batches():
    torch.manual_seed(1)
    for _ in range(4):
        inputs = {name: torch.randint(1, IDS, (BATCH,)) for name in ("user", "item", "other")}
        inputs |= {name: torch.randint(1, IDS, (BATCH, LENGTH)) for name in ("history", "negatives")}
        inputs |= {name: torch.randint(1, IDS, (BATCH, LENGTH)) for name in ("seq", "next", "not next")}
        yield inputs | {"price": torch.rand(BATCH) + 0.1}, torch.arange(BATCH) % 2


def test_no_model_is_left_out():
    assert sorted(MODELS) == sorted([*ranking.__all__, *matching.__all__])


@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_with_its_local_loss(client, tmp_path, name):
    make, options = MODELS[name]
    outcomes = []
    for is_remote in (False, True):
        torch.manual_seed(0)
        model = make()
        if is_remote:
            model = offload(model, client, optimizer=pserver.SGD(lr=0.05), drop_in=True)
        kind = CTRTrainer if name in ranking.__all__ else MatchTrainer
        rule = {"optimizer_fn": torch.optim.SGD, "optimizer_params": {"lr": 0.05}}
        trainer = kind(model, n_epoch=1, model_path=str(tmp_path), **rule, **options)
        if name == "SASRec":  # The trainer's own loss does not take its scores, even locally.
            trainer.criterion = lambda positive, negative: -(positive - negative).sigmoid().log().mean()
        trainer.fit(list(batches()))
        outcomes.append((trainer.train_one_epoch(list(batches())), torch.load(tmp_path / "model.pth")))
    close(outcomes[1], outcomes[0])
    assert client.step == 8 and max(client.table(table).steps() for table in client.tables()) == 8


@pytest.mark.filterwarnings("ignore:weight_decay does not apply")
def test_the_trainers_defaults_and_early_stopping_work(client, tmp_path):
    model = offload(MODELS["DeepFM"][0](), client, optimizer=pserver.Adam(), drop_in=True)
    trainer = CTRTrainer(model, n_epoch=20, earlystop_patience=1, model_path=str(tmp_path))
    trainer.fit(list(batches()), [(inputs, 1 - labels) for inputs, labels in batches()])
    close(dict(model.state_dict()), trainer.early_stopper.best_weights, 0)
    assert 4 < client.step < 80
