"""This module holds the entry point, `resumable`."""

from __future__ import annotations

import importlib
import os
from collections.abc import MutableMapping
from datetime import timedelta
from typing import Any, TypeVar

from hirsel.checkpoint.arguments import Path
from hirsel.checkpoint.errors import warn
from hirsel.model.errors import BadRequest

T = TypeVar("T")
_ADAPTERS = {
    "transformers": "huggingface",
    "lightning": "lightning.adapter",
    "pytorch_lightning": "lightning.adapter",
}


def resumable(
    trainer: T,
    path: Path | None = None,
    every: str | int | timedelta | None = "5m",
    keep: int = 3,
    *,
    state: MutableMapping[Any, Any] | None = None,
    copies: int = 2,
    timeout: str | float = "30m",
) -> T:
    """Make a `Trainer` of Hugging Face or Lightning save and resume by itself, and return it.

        trainer = resumable(Trainer(...))
        trainer.train()  # or trainer.fit(model, loader)

    Args:
        trainer: A `Trainer` from `transformers`, `lightning` or `pytorch_lightning`, or of a subclass.
        path: The folder; by default `HIRSEL_CHECKPOINT_DIR`. With neither, it warns and saves nothing.
        every: A duration such as `"5m"`, a number of steps, or `None` to save only on SIGTERM and at the end.
        keep: How many checkpoints to keep.
        state: What else to save, that the trainer does not know of, as in a `Checkpointer`'s state.
        copies: On how many disks each shard is kept, where the ranks have several.
        timeout: How long to wait for another rank, or for a disk that has stalled.
    """
    from hirsel.checkpoint.trainers.options import Options  # only a program with a trainer pays for this

    adapter = importlib.import_module(f"{__package__}.{_ADAPTERS[_framework(trainer)]}")
    options = Options(path, every, keep, state, copies, timeout)
    if "_hirsel_options" in vars(trainer):
        raise BadRequest("this trainer is resumable already; call resumable() once for each")
    adapter.check(trainer)
    if options.folder is None:
        if os.environ.get("RANK", "0") == "0":
            warn("resumable() has no folder outside a job, so nothing will be saved; give it a path")
        return trainer
    vars(trainer)["_hirsel_options"] = options
    adapter.attach(trainer, options)
    return trainer


def _framework(trainer: object) -> str:
    for kind in type(trainer).__mro__:
        if kind.__name__ == "Trainer" and (package := kind.__module__.partition(".")[0]) in _ADAPTERS:
            return package
    given = f"the class {trainer.__name__}" if isinstance(trainer, type) else type(trainer).__name__
    raise BadRequest(
        f"resumable() takes a Trainer object of transformers or Lightning, not {given}; "
        "for a loop of your own, use Checkpointer"
    )
