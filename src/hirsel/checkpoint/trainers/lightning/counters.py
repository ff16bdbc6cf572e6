"""This module saves and sets the counters of Lightning's loops."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

from hirsel.checkpoint.trainers.position import Values

_TRACKERS = (
    "epoch_progress",
    "epoch_loop.batch_progress",
    "epoch_loop.scheduler_progress",
    "epoch_loop.automatic_optimization.optim_progress",
    "epoch_loop.manual_optimization.optim_step_progress",
    "epoch_loop.val_loop.batch_progress",
)


def collect(trainer: Any) -> Values:
    fit = trainer.fit_loop
    return {name: attrgetter(name)(fit).state_dict() for name in _TRACKERS} | {
        "logger_step": fit.epoch_loop._batches_that_stepped,
        "should_stop": trainer.should_stop,
        "fetched": fit._data_fetcher.fetched if fit._data_fetcher else 0,
        "loaders_epoch": fit._last_train_dl_reload_epoch,
    }


def put_back(trainer: Any, saved: Values) -> None:
    """Set the counters, and take back the restart that the program's own `ckpt_path` may have begun."""
    fit = trainer.fit_loop
    for name in _TRACKERS:
        attrgetter(name)(fit).load_state_dict(saved[name])
    fit.epoch_loop._batches_that_stepped, trainer.should_stop = saved["logger_step"], saved["should_stop"]
    fit._combined_loader_states_to_load = []
    for loop in (fit, fit.epoch_loop, fit.epoch_loop.val_loop):
        loop._restarting = loop._loaded_from_state_dict = loop._resuming_from_checkpoint = False


def epoch_has_ended(saved: Values) -> bool:
    epochs = saved["epoch_progress"]["current"]
    return bool(epochs["completed"] >= epochs["ready"])


def begin_epoch(trainer: Any, saved: Values, again: bool) -> None:
    """If `again`, go back to just before the epoch that had begun last."""
    if again:
        progress = trainer.fit_loop.epoch_progress
        for tracker in (progress.total, progress.current):
            tracker.ready = tracker.started = tracker.processed = tracker.completed = tracker.ready - 1


def enter_epoch(trainer: Any, saved: Values, shift: int) -> None:
    """Set the counters that the start of the epoch has reset. `shift` moves the batch's number."""
    fit = trainer.fit_loop
    for name in _TRACKERS[1:]:
        attrgetter(name)(fit).load_state_dict(saved[name])
    batches = fit.epoch_loop.batch_progress.current
    batches.ready = batches.started = batches.processed = batches.completed = batches.ready + shift
    fit._data_fetcher.fetched = saved["fetched"] + shift
    fit._last_train_dl_reload_epoch = saved["loaders_epoch"]
