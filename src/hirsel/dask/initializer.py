"""This module runs an executor's `initializer` once on each worker, and shows later calls what it has made.

A script's function is pickled with its own copy of the script's globals, so it would not see those that the
initializer sets. An *anchor* is an empty function with the script's globals. Pickled together with a call, it
leads to that call's copy.
"""

from __future__ import annotations

import pickle
import sys
import threading
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import cloudpickle

from hirsel.dask.worker_jobs import WorkerStartError

_lock = threading.Lock()


def anchor_for(initializer: Callable[..., object]) -> FunctionType:
    return FunctionType(
        (lambda: None).__code__, getattr(initializer, "__globals__", vars(sys.modules["__main__"]))
    )


class Initializer:
    """This is made in the caller, with the arguments as they are then, and is used on a worker."""

    def __init__(self, function: Callable[..., object], args: Iterable[Any]) -> None:
        self._packed: bytes = cloudpickle.dumps((function, tuple(args), anchor_for(function)))
        self._globals: dict[str, Any] = {}
        self._error: BaseException | None = None

    def run_once(self) -> None:
        """Call the initializer unless that has been done, and raise if it has failed."""
        with _lock:
            if packed := self._packed:
                self._packed = b""
                try:
                    self._globals = _run(*pickle.loads(packed))
                except BaseException as error:
                    self._error = error
        if self._error:
            raise WorkerStartError(f"the worker's initializer raised {self._error!r}") from self._error

    def share_with(self, anchor: FunctionType) -> None:
        """Give the initializer's globals to the functions that were unpickled with this anchor."""
        anchor.__globals__.update(self._globals)


def _run(function: Callable[..., object], args: tuple[Any, ...], anchor: FunctionType) -> dict[str, Any]:
    """Return the globals that it has set or may have filled. Calls bring their own of the others."""
    before = dict(anchor.__globals__)
    function(*args)
    return {
        name: value
        for name, value in anchor.__globals__.items()
        if not (isinstance(value, FunctionType | str | bytes | int | float) and before.get(name) is value)
    }
