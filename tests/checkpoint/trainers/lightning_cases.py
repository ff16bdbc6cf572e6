"""lightning_cases.py PACKAGE [CASE...]: checks `resumable` with either of Lightning's packages."""

import importlib
import os
import pickle
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import torch
import torchmetrics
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
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, random_split

from hirsel.checkpoint import resumable

pl = importlib.import_module(sys.argv[1])


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.history = network(), []
        self.sums = torchmetrics.MetricCollection({"mean": torchmetrics.MeanMetric()})

    def loss(self, batch):
        return (self.network(batch["inputs"])[:, 0] - batch["labels"]).square().mean()

    def training_step(self, batch, index):
        loss = self.loss(batch)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        self.sums.update(loss.detach())
        self.history.append(f"batch {index} of epoch {self.current_epoch}")
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def on_train_epoch_end(self):
        logged = {name: float(value) for name, value in sorted(self.trainer.callback_metrics.items())}
        mean = float(self.sums.compute()["mean"])
        self.history.append([mean, logged, self.optimizers().param_groups[0]["lr"]])
        self.sums.reset()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["history"] = self.history

    def on_load_checkpoint(self, checkpoint):
        self.history = list(checkpoint["history"])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0, factor=0.9)
        return [optimizer], [
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"},
            {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.8)},
            {"scheduler": plateau, "monitor": "loss_epoch"},
        ]


def shuffled(data=Points, batch_size=4, **options):
    return DataLoader(data(), batch_size, shuffle=True, **options)


def fit(wrap, loader=shuffled, model=Model, callbacks=list, validation=(), start=None, **arguments):
    pl.seed_everything(0, verbose=False)
    usual = {"max_epochs": 3, "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks, model = callbacks(), model()
    saves = any(isinstance(each, pl.callbacks.ModelCheckpoint) for each in callbacks)
    trainer = pl.Trainer(
        accelerator="cpu", callbacks=callbacks, enable_checkpointing=saves, **usual | arguments
    )
    validation = DataLoader(Points(8, seed=1), 4, **dict(validation))
    wrap(trainer).fit(model, loader(), validation, ckpt_path=start)
    files = sorted(path.name for path in Path("output").glob("*.ckpt"))
    return weights(model), trainer.global_step, trainer.current_epoch, model.history, files


@case
def shuffling_and_dropout():
    """The stops are within an epoch, at its end and at the last step. A finished run trains no more."""
    best = partial(pl.callbacks.ModelCheckpoint, "output", monitor="val_loss", save_top_k=2)
    last = resumes_exactly(partial(fit, callbacks=lambda: [best()], val_check_interval=3), 2, 1, 3, 1, 11)
    assert last.steps == 0 and len(last.result[4]) == 2


@case
def accumulation_and_noise_in_the_main_process():
    def loader():
        noisy = partial(Points, 26, ("torch", "numpy", "python", "own"))
        return shuffled(noisy, generator=torch.Generator().manual_seed(3))

    resumes_exactly(partial(fit, loader=loader, accumulate_grad_batches=3), 1, 2, 2)


@case
def three_ranks_killed_and_stopped():
    training = partial(fit, loader=partial(shuffled, partial(Points, 40, ("torch",))))
    stopped(training, 2, 3)
    assert attempt(training, 3, (signal.SIGKILL, 4), every=1).statuses[2] == -signal.SIGKILL
    last = finished(training, 3)
    assert last.result == (expected := unbroken(training, 3).result), (last, expected)
    assert last.steps in (7, 8) and not last.warnings, last


class HoldsItsLoader(Model):
    def __init__(self):
        super().__init__()
        self.loader = shuffled(generator=torch.Generator().manual_seed(3))

    def train_dataloader(self):
        return self.loader


@case
def a_loader_that_the_model_holds():
    def training(wrap):
        pl.seed_everything(0, verbose=False)
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=3,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        wrap(trainer).fit(model := HoldsItsLoader())
        return weights(model)

    resumes_exactly(training, 2, 4, 2)


class Curriculum(pl.LightningDataModule):
    def setup(self, stage):
        self.data, self.batches = Fading(), 0

    def train_dataloader(self):
        return DataLoader(torch.utils.data.Subset(self.data, range(20)), 4)

    def on_before_batch_transfer(self, batch, index):
        self.batches += 1
        self.data.scale *= 0.9
        return batch


@case
def attributes_of_a_data_module_and_of_a_data_set_are_named():
    def training(wrap):
        trainer = pl.Trainer(
            accelerator="cpu",
            max_epochs=2,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        wrap(trainer).fit(Model(), datamodule=Curriculum())

    stopped(training, 2)
    last = stopped(training, 1)
    assert last.warnings[-1].startswith("Curriculum.batches, Fading.scale changed in training"), last.output


class CountsItsSteps(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


@case
def a_loader_that_is_made_before_the_loop():
    resumes_exactly(partial(fit, model=CountsItsSteps, max_epochs=2), 2)


@case
def a_stream():
    resumes_exactly(partial(fit, loader=lambda: DataLoader(Stream(), 4)), 1, 2, 1, 2)


@case
def workers():
    noisy = partial(shuffled, partial(Points, noise=("torch", "numpy")), num_workers=2)
    resumes_exactly(partial(fit, loader=noisy, max_epochs=2), 3, 5)


@case
def persistent_workers():
    kept = {"num_workers": 1, "persistent_workers": True}
    training = partial(fit, loader=partial(shuffled, **kept), validation=kept, num_sanity_val_steps=0)
    resumes_exactly(training, 2, 6)


@case
def batches_are_skipped_unloaded():
    training = partial(fit, loader=partial(shuffled, partial(Counted, 150), 1), max_epochs=1)
    stopped(training, 140)
    Counted.take_count()
    assert finished(training).result == unbroken(training).result
    assert Counted.take_count() < 80


class Counting:
    """This loader's order depends on a count that only its own methods show."""

    def __init__(self):
        self.passes, self.batches = 0, list(DataLoader(Points(), 4))

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.passes += 1
        return iter(self.batches[self.passes :] + self.batches[: self.passes])

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


@case
def a_loader_with_a_state():
    resumes_exactly(partial(fit, loader=Counting), 14)


class Adversarial(Model):
    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization = network(), False

    def train_dataloader(self):
        return [DataLoader(part, 2, shuffle=True) for part in random_split(Points(), [16, 6])]

    def training_step(self, batches):
        for batch, part, optimizer in zip(
            batches, (self.network, self.critic), self.optimizers(), strict=True
        ):
            optimizer.zero_grad()
            self.manual_backward(part(batch["inputs"]).square().mean())
            optimizer.step()

    def on_train_epoch_start(self):
        with torch.no_grad():
            self.critic[0].weight.mul_(torch.rand(()))

    def on_train_epoch_end(self):
        pass

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), 0.01, 0.9) for part in (self.network, self.critic)]


@case
def manual_optimization_with_two_loaders_and_a_hook_that_changes_weights():
    resumes_exactly(partial(fit, model=Adversarial, loader=lambda: None), 8, 8, 14)


class Plain(Model):
    on_save_checkpoint = pl.LightningModule.on_save_checkpoint
    on_load_checkpoint = pl.LightningModule.on_load_checkpoint
    on_train_epoch_end = pl.LightningModule.on_train_epoch_end

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([each for each in self.parameters() if each.requires_grad], lr=0.01)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, 0.8)]


class Unfreezing(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, model):
        self.freeze(model.network[0])

    def finetune_function(self, model, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(model.network[0], optimizer)


@case
def a_layer_that_is_unfrozen_later():
    class Constant(Plain):
        def configure_optimizers(self):
            return super().configure_optimizers()[0]

    resumes_exactly(partial(fit, model=Constant, callbacks=lambda: [Unfreezing()]), 8, 6)


@case
def averaged_weights():
    averaging = pl.callbacks.StochasticWeightAveraging
    resumes_exactly(partial(fit, model=Plain, callbacks=lambda: [averaging(0.01, 2)], max_epochs=4), 6, 8, 6)
    if averaging := getattr(pl.callbacks, "EMAWeightAveraging", None):
        shutil.rmtree("checkpoints")
        resumes_exactly(partial(fit, model=Plain, callbacks=lambda: [averaging(decay=0.5)]), 8)


@case
def the_default_logger_and_progress_bar_with_mixed_precision():
    def training(wrap):
        monitors = [pl.callbacks.LearningRateMonitor(), pl.callbacks.GradientAccumulationScheduler({1: 2})]
        shown = {"logger": True, "enable_progress_bar": True, "log_every_n_steps": 2}
        return fit(wrap, model=Plain, callbacks=lambda: monitors, precision="bf16-mixed", **shown)

    resumes_exactly(training, 7)


@case
def early_stopping():
    training = partial(fit, callbacks=lambda: [pl.callbacks.EarlyStopping("val_loss", 9, 2)], max_epochs=9)
    last = resumes_exactly(training, 14)
    again = finished(training)
    assert last.result[2] == 3 and again.steps == 0 and again.result == last.result


@case
def a_finished_run_can_be_lengthened():
    finished(partial(fit, max_epochs=1))
    finished(partial(fit, max_steps=8))
    last = finished(fit)
    assert last.steps == 10 and last.result[:3] == unbroken(fit).result[:3]


@case
def lightnings_own_checkpoint_is_only_a_start():
    finished(
        partial(fit, callbacks=lambda: [pl.callbacks.ModelCheckpoint("output", "a")], max_epochs=1),
        stock=True,
    )
    training = partial(fit, start="output/a.ckpt")
    expected = finished(training, stock=True)
    stopped(training, 3)
    assert finished(training).result == expected.result


@case
def further_state():
    def training(wrap):
        seen = {"steps": 0}

        def count(*_):
            seen["steps"] += 1

        counter = pl.callbacks.LambdaCallback(on_train_batch_end=count)
        fit(lambda trainer: resumable(trainer, "own", state=seen), callbacks=lambda: [counter])
        return seen["steps"]

    stopped(training, 5)
    assert finished(training).result == 18 and not Path("checkpoints").exists()


class Averaging(pl.Callback):
    def on_train_start(self, trainer, model):
        self.model, self.average = model, torch.zeros(1)

    def on_train_batch_end(self, trainer, model, *_):
        self.average.data.lerp_(model.network[3].bias.data, 0.1)


@case
def what_cannot_be_exact_is_said():
    stopped(averaged := partial(fit, callbacks=lambda: [Averaging()]), 1)
    assert stopped(averaged, 1).warnings[0].startswith("Averaging.average changed in training and could not")
    stopped(fit, 1)
    changed = stopped(partial(fit, loader=partial(shuffled, partial(Points, seed=5))), 1)
    assert "training data is not what it was" in changed.warnings[0]
    more = finished(fit, 2)
    assert "the checkpoint is of 1 rank and the run has 2" in more.warnings[0] and more.steps == 1 + 3 + 3


@case
def an_optimizer_that_was_replaced_is_named():
    def replace(trainer, model):
        trainer.strategy.setup_optimizers(trainer)

    training = partial(
        fit, model=Plain, callbacks=lambda: [pl.callbacks.LambdaCallback(on_train_epoch_end=replace)]
    )
    stopped(training, 8)
    assert finished(training).warnings[0].startswith("optimizer, scheduler had been replaced in training")


@case
def a_trainer_survives_pickling_as_in_ddp_spawn():
    def copied(trainer):
        return pickle.loads(pickle.dumps(resumable(trainer)))

    stopped(lambda _: fit(copied), 4)


@case
def ranks_that_would_train_alone_are_refused():
    def alone(wrap):
        os.environ["WORLD_SIZE"] = "2"
        fit(wrap, devices=1)

    assert "each rank would train alone" in attempt(alone).output


if __name__ == "__main__":
    fit(lambda trainer: trainer, max_epochs=1)  # it imports the rest, before the forks
    main(sys.argv[2:])
