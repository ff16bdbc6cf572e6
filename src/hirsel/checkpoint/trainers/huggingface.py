"""This module makes Hugging Face's `Trainer` resumable, and holds every use of its private names.

The `Trainer` works out the epoch and batch at which its loop starts from a `trainer_state.json`, before its
optimizer exists. So it is given a temporary one that leads to the saved place, and is kept from loading
anything else. The real state is restored when the loop is about to begin.
"""

from __future__ import annotations

import functools
import importlib
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hirsel.checkpoint.errors import warn
from hirsel.checkpoint.state.wrappers import is_stateful
from hirsel.checkpoint.trainers import loaders
from hirsel.checkpoint.trainers.attributes import data_sets
from hirsel.checkpoint.trainers.callbacks import by_name
from hirsel.checkpoint.trainers.options import Options, warn_if_older
from hirsel.checkpoint.trainers.patches import Patches, is_users
from hirsel.checkpoint.trainers.position import Position, Values, fitted
from hirsel.checkpoint.trainers.run import Run, newest_values
from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted_path

Method = Callable[..., Any]
_transformers: Any = importlib.import_module("transformers")
_ExportableState = importlib.import_module("transformers.trainer_callback").ExportableState
_OWN_LOADING = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_rng_state",
    "_load_callback_state",
)
_PROGRESS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
"""These fields of `TrainerState` are saved. The others follow from the arguments and the rank."""


def check(trainer: Any) -> None:
    warn_if_older(_transformers, (4, 57))
    warn_if_older(torch, (2, 4))
    kind = trainer.accelerator.distributed_type.value
    if kind != "NO" and not kind.startswith("MULTI_"):
        raise BadRequest(f"resumable() works on one device or with DDP, and this Trainer uses {kind}")


def attach(trainer: Any, options: Options) -> None:
    method = trainer.train

    @functools.wraps(method)
    def train(resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **named: Any) -> Any:
        if trial is not None:
            raise BadRequest("resumable() cannot resume a hyperparameter search; make each trial a job")
        with Patches() as patches:
            start = _Training(trainer, options, patches).folder or resume_from_checkpoint
            output = method(start, None, *more, **named)
        options.count_finished()
        return output

    trainer.train = train


class _OtherCheckpoint(Exception):
    """The checkpoint that was restored is not the one that the loop was set up for."""


class _Training:
    """This is one call of `train`, in which the `Trainer` may set its loop up more than once."""

    def __init__(self, trainer: Any, options: Options, patches: Patches) -> None:
        self._trainer, self._options, self._patches = trainer, options, patches
        self._expected = newest_values(options)
        self.folder: str | None = None
        """On a resume, this stands for a checkpoint of the `Trainer`'s own."""
        if self._expected:
            self._stand_in()
        loop = trainer._inner_training_loop
        # With `auto_find_batch_size`, accelerate looks for the batch size among the parameters.
        patches.set(
            trainer, "_inner_training_loop", lambda batch_size, **named: self._run(loop, batch_size, named)
        )

    def _stand_in(self) -> None:
        assert self._expected
        self.folder = self._patches.enter_context(tempfile.TemporaryDirectory(prefix="hirsel-"))
        found = self._expected["batch_size"] if self._trainer.args.auto_find_batch_size else None
        _write_state(self.folder, _transformers.TrainerState(train_batch_size=found))
        for name in _OWN_LOADING:
            self._patches.set(self._trainer, name, lambda *_, **__: None)

    def _run(self, method: Method, batch_size: int, named: Values) -> Any:
        while True:
            with Patches() as patches:
                loop = _Loop(self._trainer, self._options, patches, self._expected, self.folder)
                try:
                    start = {"resume_from_checkpoint": self.folder} if self.folder else {}
                    return method(batch_size=batch_size, **named | start)
                except _OtherCheckpoint:  # as when the newest one's weights are damaged
                    self._expected = loop.restored
            self._stand_in()


class _Loop:
    """This follows the `Trainer`'s loop, and saves between one step's evaluation and the next one's fetch."""

    def __init__(
        self, trainer: Any, options: Options, patches: Patches, expected: Values | None, folder: str | None
    ) -> None:
        self._trainer, self._options, self._patches = trainer, options, patches
        self._expected, self._folder = expected, folder
        self.restored: Values | None = None
        """This holds the checkpoint's values until the loop has come to their place."""
        self._run: Run | None = None
        self._loader: Any = None
        self._length: int | None = None
        self._position = Position([])
        self._epoch, self._is_following = -1, False
        self._place: Values | None = None
        """This is the place within the first epoch, unless the run resumes after the end of one."""
        self._loss: Any = 0.0
        """This is the sum of the losses since the last log."""
        self._earlier_loss = 0.0
        handler = trainer.callback_handler
        patches.wrap(trainer, "set_initial_training_values", self._set_up)
        patches.wrap(handler, "on_train_begin", self._begin)
        patches.wrap(handler, "on_epoch_begin", self._begin_epoch)
        patches.wrap(trainer, "get_batch_samples", self._fetch)
        patches.wrap(trainer, "_maybe_log_save_evaluate", self._log)
        patches.wrap(trainer, "_load_best_model", self._end)
        patches.wrap(handler, "on_train_end", self._end)

    def _set_up(self, method: Method, args: Any, loader: Any, *more: Any, **named: Any) -> Any:
        trainer, found = self._trainer, method(args, loader, *more, **named)
        epochs, steps_per_epoch, max_steps = found[0], found[1], found[-1]
        self._loader, self._steps_per_epoch = loader, steps_per_epoch
        self._length = len(loader) if _transformers.trainer_utils.has_length(loader) else None
        if not (saved := self._expected):
            return found
        epoch, steps, place = saved["epoch"], 0, saved["position"]
        if saved["step"] >= max_steps or saved["stopped_early"]:
            epoch = epochs
        elif place["taken"] == place["length"]:
            epoch += 1
        elif args.ignore_data_skip:
            warn("ignore_data_skip begins the epoch again, so the run will differ from an unbroken one")
        else:
            self._place = fitted(place, self._length, args.gradient_accumulation_steps)
            steps = math.ceil(self._place["taken"] / args.gradient_accumulation_steps)
        callbacks = [*trainer.callback_handler.callbacks, trainer.control]
        state = _transformers.TrainerState(
            global_step=epoch * steps_per_epoch + steps,
            train_batch_size=trainer._train_batch_size,
            stateful_callbacks=[each for each in callbacks if isinstance(each, _ExportableState)],
        )
        state.compute_steps(args, max_steps)
        assert self._folder
        _write_state(self._folder, state)
        return found

    def _begin(self, method: Method, args: Any, state: Any, *more: Any, **named: Any) -> Any:
        trainer = self._trainer
        self._epoch = state.global_step // self._steps_per_epoch - 1
        self._run = Run(
            self._patches,
            self._options,
            self._objects,
            self._values,
            trainer.callback_handler.callbacks,
            lambda: [trainer, *data_sets([self._loader])],
        )
        self.restored = restored = self._run.resume()
        if restored and not (self._expected and _place_of(restored) == _place_of(self._expected)):
            raise _OtherCheckpoint
        if restored:
            self._put_back(restored)
            self._patches.set(trainer, "_evaluate", self._evaluate_later(trainer._evaluate))
        elif self._expected:
            raise BadRequest(f"the checkpoints in {quoted_path(self._options.path)} have just been removed")
        return method(args, state, *more, **named)

    def _objects(self) -> Values:
        trainer = self._trainer
        objects = {
            "model": trainer.model_wrapped,
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),  # within accelerate's
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        return {name: each for name, each in objects.items() if each is not None}

    def _evaluate_later(self, method: Method) -> Method:
        """Leave out `eval_on_start`, which an unbroken run does not repeat."""
        return lambda *more, **named: None if self.restored else method(*more, **named)

    def _begin_epoch(self, method: Method, *more: Any, **named: Any) -> Any:
        if self.restored and not self._place:
            loaders.keep_workers(self._loader, True)
            Position([self._loader]).set_generators(self.restored["position"])
            self._rejoin()
        control = method(*more, **named)
        self._epoch += 1
        self._position, self._is_following = Position([self._loader]), False
        return control

    def _fetch(self, method: Method, iterator: Iterator[Any], *more: Any, **named: Any) -> Any:
        assert self._run
        if self.restored and self._place:
            self._position.replay(self._place, self._restart)
            self._rejoin()
        elif not self._is_following:
            self._position.follow(iterator)
        self._is_following = True
        if self._position.taken != self._length:  # or the epoch's own evaluation is still to come
            self._run.reached(self._trainer.state.global_step)
        return method(self._position, *more, **named)

    def _restart(self) -> Iterator[Any]:
        loader = self._loader
        for each in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(self._epoch)
        return self._position.follow(iter(loader))

    def _rejoin(self) -> None:
        assert self._run and self.restored
        trainer = self._trainer
        for name in self.restored["evaluated"]:  # starting their workers draws a seed
            loaders.keep_workers(trainer.get_eval_dataloader(None if name == "eval" else name), True)
        callbacks = trainer.callback_handler.callbacks
        hooked = any(is_users(each, "on_train_begin", "on_epoch_begin") for each in callbacks)
        if again := self._run.rejoin(hooked):
            self._put_back(again)
        self.restored = None

    def _log(self, method: Method, loss: Any, *more: Any, **named: Any) -> Any:
        if self._earlier_loss:
            loss += self._earlier_loss
        self._loss, self._earlier_loss = loss, 0.0
        return method(loss, *more, **named)

    def _end(self, method: Method, *more: Any, **named: Any) -> Any:
        if run := self._run:
            if self.restored:
                self._rejoin()
            self._run = None
            run.finish(self._trainer.state.global_step)
        return method(*more, **named)

    def _values(self) -> Values:
        trainer, state = self._trainer, self._trainer.state
        callbacks = {}
        for name, callback in self._callbacks().items():
            if is_stateful(callback):
                callbacks[name] = callback.state_dict()
            elif isinstance(callback, _ExportableState):
                callbacks[name] = callback.state().get("attributes", {})
        return {
            "step": state.global_step,
            "epoch": self._epoch,
            "stopped_early": trainer.control.should_training_stop and state.global_step < state.max_steps,
            "position": self._position.values(self._length),
            "batch_size": trainer._train_batch_size,
            "progress": json.dumps({name: getattr(state, name) for name in _PROGRESS}, default=_plain),
            "callbacks": callbacks,
            "evaluated": list(getattr(trainer, "_eval_dataloaders", ())),
            "loss": float(self._loss) + self._earlier_loss,
            "total_loss": trainer._total_loss_scalar,
            "last_logged": trainer._globalstep_last_logged,
            "flos": trainer.current_flos,
        }

    def _put_back(self, saved: Values) -> None:
        trainer, state = self._trainer, self._trainer.state
        vars(state).update(json.loads(saved["progress"]))
        best = state.best_model_checkpoint
        if best and trainer.args.should_save and not os.path.isdir(best) and self.restored is saved:
            warn(f"the Trainer's best checkpoint so far, {quoted_path(best)}, is not on this node")
        for name, callback in self._callbacks().items():
            if name in saved["callbacks"] and is_stateful(callback):
                callback.load_state_dict(saved["callbacks"][name])
            elif name in saved["callbacks"]:
                vars(callback).update(saved["callbacks"][name])
        self._earlier_loss, trainer.current_flos = saved["loss"], saved["flos"]
        trainer._globalstep_last_logged = saved["last_logged"]
        if hasattr(trainer, "_initial_global_step"):  # then the summary covers only this call's steps
            trainer._initial_global_step = saved["last_logged"]
            trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
        else:
            trainer._total_loss_scalar = saved["total_loss"]

    def _callbacks(self) -> dict[str, Any]:
        return by_name(self._trainer.callback_handler.callbacks)


def _place_of(values: Values) -> tuple[Any, ...]:
    return values["step"], values["epoch"], values["position"]["taken"], values["stopped_early"]


def _write_state(folder: str, state: Any) -> None:
    state.save_to_json(os.path.join(folder, "trainer_state.json"))


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
