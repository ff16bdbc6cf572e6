"""huggingface_cases.py [CASE...]: checks `resumable` with Hugging Face's Trainer."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import tokenizers
import torch
import transformers
from checkpoint.trainers.attempts import (
    attempt,
    case,
    finished,
    main,
    resumes_exactly,
    stopped,
    unbroken,
    weights,
)
from checkpoint.trainers.samples import Counted, Fading, Points, Stream, network
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments

from hirsel.checkpoint import resumable


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = network()

    def forward(self, inputs, labels):
        return {"loss": (self.network(inputs)[:, 0] - labels).square().mean()}


def train(wrap, data=Points, callbacks=list, start=None, kind=Trainer, **arguments):
    transformers.set_seed(0)
    usual = {"num_train_epochs": 3, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    usual |= {"save_strategy": "no", "logging_steps": 4, "disable_tqdm": True, "report_to": []}
    trainer = kind(
        Model(),
        TrainingArguments("output", use_cpu=True, **usual | arguments),
        train_dataset=data(),
        eval_dataset=Points(8, seed=1),
        callbacks=callbacks(),
    )
    wrap(trainer).train(start)
    logs = [
        (log["step"], log["epoch"], round(log.get("loss", log.get("eval_loss")), 3))
        for log in trainer.state.log_history
        if "train_loss" not in log
    ]
    files = sorted(path.name for path in Path("output").glob("checkpoint-*"))
    return weights(trainer.model), trainer.state.global_step, logs, files


@case
def shuffling_and_dropout():
    """The stops are within an epoch, at its end and at the last step. A finished run trains no more."""
    training = partial(train, save_strategy="steps", save_steps=5, eval_strategy="epoch", eval_on_start=True)
    last = resumes_exactly(training, 2, 3, 1, 1, 11)
    assert last.steps == 0 and len(last.result[3]) == 4


@case
def accumulation_and_noise_in_the_main_process():
    noisy = partial(Points, 26, ("torch", "numpy", "python", "own"))
    resumes_exactly(partial(train, data=noisy, gradient_accumulation_steps=3), 1, 1, 1, 2)


@case
def two_ranks_killed_and_stopped():
    training = partial(train, data=partial(Points, 40, ("torch",)), gradient_accumulation_steps=2)
    stopped(training, 2, 2)
    assert attempt(training, 2, (signal.SIGKILL, 3), every=1).statuses[1] == -signal.SIGKILL
    last = finished(training, 2)
    assert last.result == (expected := unbroken(training, 2).result), (last, expected)
    assert last.steps in (5, 6) and not last.warnings, last


@case
def a_masked_language_model():
    """The collator draws each batch's masks while the batch before it is fetched."""
    tokens = {token: index for index, token in enumerate(["[PAD]", "[UNK]", "[MASK]", *"abcdefgh"])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(tokens, "[UNK]")),
        pad_token="[PAD]",
        mask_token="[MASK]",
    )
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    make = partial(transformers.BertForMaskedLM, transformers.BertConfig(vocab_size=11, **shape))

    def training(wrap):
        trainer = Trainer(
            args=TrainingArguments("output", num_train_epochs=2, use_cpu=True, bf16=True, report_to=[]),
            model_init=lambda: make(),
            train_dataset=[{"input_ids": [3 + (n * at) % 8 for at in range(6 + n % 3)]} for n in range(40)],
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5),
        )
        wrap(trainer).train()
        return weights(trainer.model)

    resumes_exactly(training, 3, 4)


@case
def a_stream_of_several_passes():
    resumes_exactly(partial(train, data=Stream, max_steps=11), 2, 2, 2)


@case
def workers_that_draw_numbers_load_the_epoch_again():
    noisy = partial(Points, 100, ("torch", "numpy"))
    arguments = {"per_device_train_batch_size": 1, "dataloader_num_workers": 2, "num_train_epochs": 1}
    resumes_exactly(partial(train, data=noisy, **arguments), 90)


@case
def other_data_is_skipped_unloaded():
    training = partial(train, data=partial(Counted, 150), per_device_train_batch_size=1, num_train_epochs=1)
    stopped(training, 140)
    Counted.take_count()
    assert finished(training).result == unbroken(training).result
    assert Counted.take_count() < 80


@case
def persistent_workers():
    arguments = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "eval_strategy": "epoch"}
    resumes_exactly(partial(train, **arguments), 8)


@case
def early_stopping_and_the_best_model():
    arguments = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    arguments |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    training = partial(train, callbacks=lambda: [EarlyStoppingCallback(3)], **arguments)
    last = resumes_exactly(training, 5)
    again = finished(training)
    assert last.result[1] == 8 and again.steps == 0 and again.result == last.result


class Shrinking(TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **_):
        with torch.no_grad():
            model.network[0].weight.mul_(torch.rand(()))


class Counting(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.steps, self.pid = 0, os.getpid()

    def on_step_end(self, *_, **__):
        self.steps += 1


class SavedCounting(Counting):
    def on_train_end(self, args, state, control, **_):
        assert self.steps == state.global_step

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@case
def callbacks_keep_their_states_and_act_once():
    resumes_exactly(partial(train, callbacks=lambda: [Shrinking(), SavedCounting()]), 3, 3)


@case
def damaged_weights_lead_to_the_checkpoint_before():
    stopped(train, 4)
    stopped(train, 4)
    shard = max(Path("checkpoints").glob("0*/*.safetensors"))
    data = bytearray(shard.read_bytes())
    data[8 + int.from_bytes(data[:8], "little") + 1] ^= 1
    shard.write_bytes(data)
    last = finished(train)
    assert last.result == unbroken(train).result and last.steps == 14, last.output
    assert any("is damaged" in each for each in last.warnings)


@case
def a_finished_run_can_be_lengthened():
    training = partial(train, lr_scheduler_type="constant")
    for steps in (4, 6):
        finished(partial(training, max_steps=steps))
    last = finished(longer := partial(training, max_steps=9))
    assert last.steps == 3 and last.result == unbroken(longer).result


@case
def the_trainers_own_checkpoint_is_only_a_start():
    saving = partial(train, save_strategy="steps", save_steps=6, save_only_model=True)
    finished(saving, stock=True)
    training = partial(train, start="output/checkpoint-6")
    expected = finished(training, stock=True)
    stopped(training, 3)
    assert finished(training).result == expected.result


@case
def what_cannot_be_exact_is_said():
    stopped(partial(train, callbacks=lambda: [Counting()]), 2)
    changed = stopped(partial(train, callbacks=lambda: [Counting()], data=partial(Points, seed=5)), 1)
    assert changed.warnings[1].startswith("Counting.steps changed in training and could not be restored")
    assert "training data is not what it was" in changed.warnings[0]
    assert (
        "an epoch had 6 batches and now has 3"
        in (stopped(partial(train, per_device_train_batch_size=8), 1).warnings[0])
    )
    assert "the checkpoint is of 1 rank and the run has 2" in finished(train, 2).warnings[0]


class Annealing(Trainer):
    def compute_loss(self, *more, **named):
        assert self.current_flos >= 0 and self._globalstep_last_logged >= 0
        self.step = getattr(self, "step", 0) + 1
        self.train_dataset.scale *= 0.9
        return super().compute_loss(*more, **named) / self.step


@case
def attributes_of_a_subclass_and_of_a_data_set_are_named():
    training = partial(train, kind=Annealing, data=Fading)
    stopped(training, 7)
    last = stopped(training, 1)
    assert last.warnings[-1].startswith("Annealing.step, Fading.scale changed in training"), last.output


@case
def each_training_of_a_program_has_its_own_folder():
    resumes_exactly(lambda wrap: [train(wrap, max_steps=4), train(wrap, max_steps=5, seed=1)], 2, 4)
    assert Path("checkpoints/training-2").is_dir()


@case
def wrong_uses():
    assert "resumable already" in attempt(lambda wrap: train(lambda trainer: wrap(wrap(trainer)))).output
    assert "every is a duration" in attempt(train, every=1.5).output

    def outside_a_job(trainer):
        del os.environ["HIRSEL_CHECKPOINT_DIR"]
        return resumable(trainer)

    assert "nothing will be saved" in finished(lambda _: train(outside_a_job, max_steps=1)).warnings[0]


if __name__ == "__main__":
    train(lambda trainer: trainer, max_steps=1)  # it imports the rest, before the forks
    main(sys.argv[1:])
