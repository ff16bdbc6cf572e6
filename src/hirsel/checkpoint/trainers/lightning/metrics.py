"""This module saves and restores Lightning's metrics, on which schedulers and early stopping depend."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from hirsel.checkpoint.trainers.patches import Patches
from hirsel.checkpoint.trainers.position import Values


class Metrics:
    """These are the latest logged values, the sums that `self.log` keeps for an epoch, and torchmetrics'."""

    def __init__(self, trainer: Any, patches: Patches) -> None:
        self._trainer, self._results = trainer, trainer.fit_loop.epoch_loop._results
        self._waiting: Values = {}
        """Lightning makes a sum when its name is first logged, so each saved one waits for that."""
        patches.wrap(self._results, "update_metrics", self._update)

    def _update(self, method: Callable[..., None], key: str, *more: Any, **named: Any) -> None:
        if self._waiting and key in self._waiting:
            _set_state(self._results[key], self._waiting.pop(key), self._results[key].value.device)
        method(key, *more, **named)

    def begin_epoch(self) -> None:
        self._waiting = {}

    def collect(self) -> Values:
        sums = {
            key: _state(result)
            for key, result in self._results.items()
            if result.is_tensor and result.meta.on_epoch and not result.has_reset
        }
        return {
            "latest": dict(self._trainer._logger_connector._callback_metrics),
            "sums": self._waiting | sums,
            "modules": {name: _state(metric) for name, metric in self._modules()},
        }

    def put_back(self, saved: Values) -> None:
        self._trainer._logger_connector._callback_metrics.update(saved["latest"])
        self._waiting = dict(saved["sums"])
        for name, metric in self._modules():
            if name in saved["modules"]:
                _set_state(metric, saved["modules"][name], metric.device)

    def _modules(self) -> Iterator[tuple[str, Any]]:
        """Yield the module's metrics from torchmetrics, which keep their states out of `state_dict()`."""
        modules = self._trainer.lightning_module.named_modules()
        found = ((name, each) for name, each in modules if hasattr(type(each), "metric_state"))
        # A `MetricCollection` only shows the states of its metrics, which are modules too.
        return ((name, each) for name, each in found if hasattr(each, "_update_count"))


def _state(metric: Any) -> Values:
    return dict(metric.metric_state) | {"_update_count": metric._update_count}


def _set_state(metric: Any, state: Values, device: Any) -> None:
    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value

    for name, value in state.items():
        setattr(metric, name, moved(value))
