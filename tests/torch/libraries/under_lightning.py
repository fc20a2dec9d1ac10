"""A model under Lightning. As a program, it is a run that kills itself."""

import os
import signal
import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import pserver
import pserver.lightning
from pserver.torch import offload

from ..helpers import Recommender, batch


class Module(lightning.LightningModule):
    def __init__(self, rule, die_at):
        super().__init__()
        self.net, self.rule, self.die_at = Recommender(), rule, die_at

    def training_step(self, samples):
        if self.global_step == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return self.net(*samples)

    def configure_optimizers(self):
        optimizer = self.rule(self.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 3, 6 / (step + 1)))
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def fit(
    client=None,
    *,
    rule="SGD",
    folder=None,
    resume=None,
    die_at=None,
    weight_limit=2**20,
    saving=None,
    wait=False,
    callbacks=(),
    **options,
):
    """Four epochs of three steps. It returns the weights."""
    torch.manual_seed(0)
    model = Module(getattr(torch.optim, rule), die_at)
    if client:
        optimizer = getattr(pserver, rule)(lr=0.05)
        model = offload(model, client, optimizer=optimizer, drop_in=True, weight_limit=weight_limit)
    callbacks = list(callbacks)
    if folder:
        callbacks += [
            ModelCheckpoint(folder, **saving or {"save_last": True}),
            pserver.lightning.TableCheckpoints(wait=wait),
        ]
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=4,
        accumulate_grad_batches=2,
        callbacks=callbacks,
        enable_checkpointing=bool(folder),
        logger=False,
        enable_progress_bar=False,
        **options,
    )
    samples = torch.utils.data.TensorDataset(*batch(0, size=48 * options.get("devices", 1)))
    trainer.fit(model, torch.utils.data.DataLoader(samples, batch_size=8), ckpt_path=resume)
    return pserver.torch.onload(model).state_dict()


if __name__ == "__main__":
    with pserver.connect(sys.argv[1], mode=sys.argv[2]) as client:
        fit(client, rule="Adagrad", folder=sys.argv[3], die_at=8, weight_limit=500, gradient_clip_val=0.5)
