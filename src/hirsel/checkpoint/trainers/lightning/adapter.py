"""This module follows Lightning's loop, and saves just before it fetches the first batch of a step.

Lightning is never told that it restarts, since it would then skip or repeat schedulers' steps and
validations, in ways that differ between its releases. It begins the saved epoch as any other. Before the
first batch, its counters and its iterator are moved on to the saved place.
"""

from __future__ import annotations

import functools
import importlib
import operator
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hirsel.checkpoint.trainers import loaders
from hirsel.checkpoint.trainers.attributes import data_sets
from hirsel.checkpoint.trainers.lightning import counters, hooks
from hirsel.checkpoint.trainers.lightning.metrics import Metrics
from hirsel.checkpoint.trainers.options import Options, warn_if_older
from hirsel.checkpoint.trainers.patches import Patches, is_users
from hirsel.checkpoint.trainers.position import Position, Values, fitted
from hirsel.checkpoint.trainers.run import Run
from hirsel.model.errors import BadRequest

Method = Callable[..., Any]


def check(trainer: Any) -> None:
    warn_if_older(importlib.import_module(hooks.package_of(trainer)), (2, 4))
    warn_if_older(torch, (2, 4))
    kinds = {kind.__name__ for kind in type(trainer.strategy).__mro__}
    if not kinds & {"SingleDeviceStrategy", "DDPStrategy"} or kinds & {
        "DeepSpeedStrategy",
        "XLAStrategy",
        "SingleDeviceXLAStrategy",
    }:
        kind = type(trainer.strategy).__name__
        raise BadRequest(f"resumable() works on one device or with DDP, and this Trainer uses {kind}")
    if "DDPStrategy" not in kinds and (ranks := os.environ.get("WORLD_SIZE", "1")) != "1":
        raise BadRequest(
            f"WORLD_SIZE is {ranks}, but this Trainer has one device, so each rank would train alone; "
            "give it LOCAL_WORLD_SIZE as devices, and GROUP_WORLD_SIZE as num_nodes"
        )


def attach(trainer: Any, options: Options) -> None:
    """Wrap the trainer's methods, in a form that `ddp_spawn` can pickle with the whole trainer."""
    trainer.fit = functools.partial(_fit, trainer, options)
    trainer._run = functools.partial(_run, trainer, options)


def _fit(trainer: Any, options: Options, /, *more: Any, **named: Any) -> Any:
    is_tuning = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
    result = type(trainer).fit(trainer, *more, **named)
    if not is_tuning:
        options.count_finished()
    return result


def _run(trainer: Any, options: Options, /, *more: Any, **named: Any) -> Any:
    """Run the trainer, noting the first iterator, which `estimated_stepping_batches` may make early."""
    early: list[Position] = []

    def make_first_iterator(method: Method) -> None:
        method()
        early[:] = [_new_position(trainer)]

    with Patches() as patches, Patches() as until_the_loop:
        until_the_loop.wrap(trainer.fit_loop, "_load_combined_loader_states", make_first_iterator)

        def run_stage() -> Any:
            until_the_loop.close()
            return _run_stage(trainer, options, early.pop() if early else Position([]))

        patches.set(trainer, "_run_stage", run_stage)
        return type(trainer)._run(trainer, *more, **named)


def _new_position(trainer: Any) -> Position:
    return Position(trainer.fit_loop._combined_loader.flattened, operator.itemgetter(0))


def _run_stage(trainer: Any, options: Options, position: Position) -> Any:
    with Patches() as patches:
        if trainer.training and not trainer.fast_dev_run:
            # Lightning's handler stops the ranks at different steps, with no save and with status 0.
            original = trainer._signal_connector._original_handlers.get(signal.SIGTERM)
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, original or signal.SIG_DFL)
            patches.wrap(trainer.fit_loop, "run", _Loop(trainer, options, patches, position).run)
        return type(trainer)._run_stage(trainer)


class _Loop:
    """This is one run of the fit loop."""

    def __init__(self, trainer: Any, options: Options, patches: Patches, position: Position) -> None:
        self._trainer, self._options, self._patches = trainer, options, patches
        self._fit, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._metrics = Metrics(trainer, patches)
        self._position = position
        self._restored: Values | None = None
        """This holds the checkpoint's values until the loop has come to their place."""
        self._is_in_epoch = False

    def run(self, method: Method) -> None:
        trainer, patches = self._trainer, self._patches
        # DDP's first step leaves this method on the module itself, which would pass for a change of state.
        patches.set(trainer.lightning_module, "forward", trainer.lightning_module.forward)
        self._run = Run(patches, self._options, self._objects, self._values, trainer.callbacks, self._others)
        self._restored = restored = self._run.resume()
        if restored:
            self._put_back(restored)
            counters.begin_epoch(trainer, restored["counters"], self._is_within_epoch(restored))
        patches.wrap(self._fit, "_load_combined_loader_states", self._make_first_iterator)
        patches.wrap(self._fit, "on_advance_start", self._begin_epoch)
        patches.wrap(self._epoch, "on_run_start", self._make_iterator)
        patches.wrap(self._epoch, "advance", self._advance)
        method()
        if self._restored:
            self._rejoin()
        self._is_in_epoch = not (self._has_steps_left() or self._epoch._num_ready_batches_reached())
        self._run.finish(trainer.global_step)

    def _objects(self) -> Values:
        """Return the objects to save, without weight averaging's scheduler, which its callback saves."""
        trainer = self._trainer
        swapped = {id(getattr(callback, "_swa_scheduler", None)) for callback in trainer.callbacks}
        schedulers = enumerate(config.scheduler for config in trainer.lr_scheduler_configs)
        return (
            {"model": trainer.strategy.model}
            | {f"optimizer{number or ''}": each for number, each in enumerate(trainer.optimizers)}
            | {f"scheduler{number or ''}": each for number, each in schedulers if id(each) not in swapped}
        )

    def _others(self) -> list[Any]:
        combined = self._fit._combined_loader
        return [
            self._trainer,
            self._trainer.datamodule,
            *data_sets(() if combined is None else combined.flattened),
        ]

    def _is_within_epoch(self, saved: Values) -> bool:
        """Say whether to resume in mid-epoch, as a run that `max_steps` ended does once it has more."""
        has_ended = counters.epoch_has_ended(saved["counters"])
        return saved["in_epoch"] and (self._has_steps_left() or not has_ended)

    def _has_steps_left(self) -> bool:
        return not 0 <= self._trainer.max_steps <= self._trainer.global_step

    def _make_first_iterator(self, method: Method) -> None:
        """Begin a new position, since Lightning makes an iterator right after this method."""
        method()
        self._position = _new_position(self._trainer)

    def _begin_epoch(self, method: Method) -> None:
        if self._restored and not self._restored["in_epoch"]:
            position = self._restored["position"]
            self._position.set_generators(position)
            self._rejoin()
        self._metrics.begin_epoch()
        method()

    def _make_iterator(self, method: Method, fetcher: Any) -> None:
        position, earlier = _new_position(self._trainer), fetcher.combined_loader._iterator
        method(fetcher)
        if fetcher.combined_loader._iterator is not earlier:
            self._position = position
        fetcher.iterator = self._position.follow(fetcher.combined_loader)

    def _advance(self, method: Method, fetcher: Any) -> None:
        trainer = self._trainer
        if saved := self._restored:
            place = fitted(saved["position"], self._length(), trainer.accumulate_grad_batches)
            self._position.replay(place, functools.partial(self._restart, fetcher))
            self._rejoin()
            counters.enter_epoch(trainer, saved["counters"], place["taken"] - saved["position"]["taken"])
            self._metrics.put_back(saved["metrics"])
        if self._epoch._accumulated_batches_reached():
            self._is_in_epoch = True
            self._run.reached(trainer.global_step)
        method(fetcher)

    def _restart(self, fetcher: Any) -> Iterator[Any]:
        iter(fetcher)
        fetcher.iterator = self._position.follow(fetcher.combined_loader)
        reads_ahead = getattr(fetcher, "batches", None)  # it does if the data has no length
        return fetcher if reads_ahead else self._position

    def _rejoin(self) -> None:
        assert self._restored
        trainer = self._trainer
        for loader, running in zip(self._validation_loaders(), self._restored["validated"], strict=False):
            loaders.keep_workers(loader, running)  # starting them draws a seed
        owners = (trainer.lightning_module, *trainer.callbacks)
        hooked = any(is_users(each, "on_train_start", "on_train_epoch_start") for each in owners)
        if again := self._run.rejoin(hooked):
            hooks.put_back(trainer, again["hooks"])
        self._restored = None

    def _validation_loaders(self) -> list[Any]:
        combined = self._epoch.val_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def _length(self) -> int | None:
        length = self._fit.max_batches
        return None if length == float("inf") else int(length)

    def _values(self) -> Values:
        return {
            "in_epoch": self._is_in_epoch,
            "position": self._position.values(self._length()),
            "counters": counters.collect(self._trainer),
            "hooks": hooks.collect(self._trainer),
            "metrics": self._metrics.collect(),
            "validated": [loaders.has_kept_workers(loader) for loader in self._validation_loaders()],
        }

    def _put_back(self, saved: Values) -> None:
        counters.put_back(self._trainer, saved["counters"])
        hooks.put_back(self._trainer, saved["hooks"])
        self._metrics.put_back(saved["metrics"])
