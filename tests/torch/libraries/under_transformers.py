"""A tiny BERT under `transformers.Trainer`. As a program, it is a run that kills itself."""

import os
import signal
import sys

import torch
import transformers

import pserver
import pserver.transformers
from pserver.torch import offload

CONFIG = {
    "vocab_size": 60,
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}


class Dies(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 8:
            os.kill(os.getpid(), signal.SIGKILL)


def bert(kind=transformers.BertForSequenceClassification):
    torch.manual_seed(0)
    return kind(transformers.BertConfig(max_position_embeddings=6, initializer_range=0.3, **CONFIG))


def samples():
    ids = torch.randint(60, (64, 6), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row[0] % 2} for row in ids]


def fit(
    folder,
    client=None,
    *,
    rule="SGD",
    saves=False,
    resume=None,
    dies=False,
    weight_limit=2**20,
    wait=False,
    callbacks=(),
    **options,
):
    """Twelve steps. It returns the weights."""
    model = bert()
    if client:
        optimizer = getattr(pserver, rule)(lr=0.05)
        model = offload(model, client, optimizer=optimizer, drop_in=True, weight_limit=weight_limit)
    arguments = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        max_steps=12,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        optim=rule.lower(),
        learning_rate=0.05,
        warmup_steps=3,
        save_strategy="steps" if saves else "no",
        save_steps=3,
        **{"max_grad_norm": 0.5, "save_total_limit": 2} | options,
    )
    callbacks = [*callbacks] + [pserver.transformers.TableCheckpoints(wait=wait)] * saves + [Dies()] * dies
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=samples(),
        eval_dataset=samples()[:8],
        callbacks=callbacks,
        compute_metrics=lambda _: {"first": -trainer.state.global_step},
    )
    trainer.train(resume_from_checkpoint=resume)
    return pserver.torch.onload(model).state_dict()


if __name__ == "__main__":
    with pserver.connect(sys.argv[1], mode=sys.argv[2]) as client:
        fit(sys.argv[3], client, rule="Adagrad", saves=True, dies=True, wait=True, weight_limit=500)
