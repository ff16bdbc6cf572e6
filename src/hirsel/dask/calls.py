"""This module packs a call and its outcome as bytes, so that Dask carries them and never looks inside.

Dask would take some arguments for its own, hang on a result that cannot be pickled, and lose a worker to
`sys.exit`.
"""

from __future__ import annotations

import pickle
import sys
import traceback
from collections.abc import Callable
from functools import lru_cache
from types import FunctionType
from typing import Any

import cloudpickle
from distributed import WorkerPlugin

from hirsel.dask.initializer import Initializer
from hirsel.dask.internals import outside_dask

Packed = tuple[bytes, bool]
"""This is a pickled callable, and whether it is a plain function."""


class RemoteTraceback(Exception):
    """This is the cause of an exception from a worker, and shows where it was raised there."""


class Setup(WorkerPlugin):
    """This plugin gives each worker the initializer and the caller's `sys.argv`, before any call."""

    initializer: Initializer | None = None
    """On a worker, this is the initializer of the one executor that the worker serves."""

    def __init__(self, initializer: Initializer | None) -> None:
        self._initializer, self._argv = initializer, list(sys.argv)

    def setup(self, worker: object) -> None:
        Setup.initializer, sys.argv = self._initializer, self._argv


def pack_function(function: Callable[..., Any], anchor: FunctionType | None) -> Packed:
    return cloudpickle.dumps((function, anchor)), isinstance(function, FunctionType)


def pack_arguments(args: tuple[Any, ...], kwargs: dict[str, Any], anchor: FunctionType | None) -> bytes:
    packed: bytes = cloudpickle.dumps(((args, kwargs), anchor))
    return packed


def _load(packed: bytes) -> Any:
    value, anchor = pickle.loads(packed)
    if Setup.initializer:
        Setup.initializer.share_with(anchor)
    return value


_load_once = lru_cache(maxsize=8)(_load)
"""A script's function is pickled with its globals. Keeping it keeps what it has stored in those."""


def run(function: bytes, is_plain: bool, arguments: bytes) -> bytes:
    """Make a call on a worker, and return its outcome."""
    return outside_dask(_run, function, is_plain, arguments)


def _run(function: bytes, is_plain: bool, arguments: bytes) -> bytes:
    try:
        if Setup.initializer:
            Setup.initializer.run_once()
        args, kwargs = _load(arguments)
        result = (_load_once if is_plain else _load)(function)(*args, **kwargs)
        packed: bytes = cloudpickle.dumps((result, None))
    except BaseException as error:
        packed = _pack_error(error)
    return packed


def _pack_error(error: BaseException) -> bytes:
    """Pickle an exception as faithfully as it allows."""
    text = "".join(traceback.format_exception(error))
    summary = "".join(traceback.format_exception_only(error)).strip()
    # Dask has every exception pickled without its `__init__`, which loses such fields as `SystemExit.code`.
    whole = _Reduced(error.__reduce__()) if type(error).__module__ == "builtins" else error
    for form in (whole, _Reduced((_without_attributes, (type(error), error.args)))):
        try:
            pickle.loads(packed := cloudpickle.dumps((form, text)))
        except Exception:
            continue
        return bytes(packed)
    return pickle.dumps((RuntimeError(summary), text))


class _Reduced:
    """This unpickles as whatever the given answer of a `__reduce__` describes."""

    def __init__(self, reduced: str | tuple[Any, ...]) -> None:
        self._reduced = reduced

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._reduced


def _without_attributes(kind: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    return error


def unpack(outcome: bytes) -> Any:
    """Return what a call returned, or raise what it raised."""
    value, text = pickle.loads(outcome)
    if text is None:
        return value
    raise value from RemoteTraceback(f"on the worker:\n{text.rstrip()}")
