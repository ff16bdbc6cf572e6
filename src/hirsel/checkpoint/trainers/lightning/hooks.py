"""This module saves and restores what callbacks, modules and plugins add to a checkpoint of Lightning's."""

from __future__ import annotations

import importlib
import inspect
from typing import Any

from hirsel.checkpoint.trainers.position import Values

_BASES = ("Callback", "CheckpointHooks")


def package_of(trainer: Any) -> str:
    """Return `lightning.pytorch` or `pytorch_lightning`."""
    modules = (kind.__module__ for kind in type(trainer).__mro__)
    return next(name for name in modules if name.endswith(".trainer.trainer")).removesuffix(
        ".trainer.trainer"
    )


def collect(trainer: Any) -> Values:
    call, added = _call(trainer), {}
    values = {
        "callbacks": _without_schedulers_functions(call._call_callbacks_state_dict(trainer)),
        "datamodule": trainer.datamodule.state_dict() if trainer.datamodule is not None else {},
        "precision": trainer.precision_plugin.state_dict(),
    }
    if _is_overridden(trainer, "on_save_checkpoint"):
        given = _checkpoint(trainer, values)
        checkpoint = dict(given)
        call._call_callbacks_on_save_checkpoint(trainer, checkpoint)
        call._call_lightning_module_hook(trainer, "on_save_checkpoint", checkpoint)
        added = {key: item for key, item in checkpoint.items() if key not in given or item is not given[key]}
    return values | {"added": added}


def _without_schedulers_functions(state: Any) -> Any:
    """Drop the functions that older PyTorch keeps in a scheduler's state. A fresh one has them too."""
    if type(state) is not dict:
        return state
    return {
        key: _without_schedulers_functions(item)
        for key, item in state.items()
        if not (inspect.isroutine(item) and "last_epoch" in state)
    }


def put_back(trainer: Any, saved: Values) -> None:
    call, checkpoint = _call(trainer), {"callbacks": saved["callbacks"]}
    if _is_overridden(trainer, "on_load_checkpoint"):
        checkpoint = _checkpoint(trainer, saved) | saved["added"]
        call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        call._call_callbacks_on_load_checkpoint(trainer, checkpoint)
    call._call_callbacks_load_state_dict(trainer, checkpoint)
    if saved["datamodule"] and trainer.datamodule is not None:
        trainer.datamodule.load_state_dict(saved["datamodule"])
    if saved["precision"]:
        trainer.precision_plugin.load_state_dict(saved["precision"])


def _checkpoint(trainer: Any, values: Values) -> Values:
    """Return a checkpoint as the hooks expect it. It refers to the live tensors, and copies none."""
    module = trainer.lightning_module
    return {
        "epoch": trainer.current_epoch,
        "global_step": trainer.global_step,
        "pytorch-lightning_version": importlib.import_module(package_of(trainer)).__version__,
        "state_dict": module.state_dict(),
        "loops": trainer._checkpoint_connector._get_loops_state_dict(),
        "callbacks": values["callbacks"],
        "optimizer_states": [getattr(each, "optim", each).state_dict() for each in trainer.optimizers],
        "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
        module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams),
    }


def _is_overridden(trainer: Any, hook: str) -> bool:
    owners = (trainer.lightning_module, *trainer.callbacks)
    names = (getattr(getattr(owner, hook), "__qualname__", "") for owner in owners)
    return any(name.partition(".")[0] not in _BASES for name in names)


def _call(trainer: Any) -> Any:
    return importlib.import_module(f"{package_of(trainer)}.trainer.call")
