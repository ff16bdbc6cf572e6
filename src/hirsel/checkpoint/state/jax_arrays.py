"""This module converts JAX's arrays and keys to NumPy's arrays and back. They are never filled in place."""

from __future__ import annotations

import importlib
import sys
from typing import Any

import numpy as np

from hirsel.checkpoint.errors import Unstorable

ARRAY, KEY = "jax", "jax-key"


def is_jax(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def _is_key(value: Any) -> bool:
    jax = sys.modules["jax"]
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def taken_apart(value: Any) -> list[Any]:
    jax = sys.modules["jax"]
    if value.is_deleted():
        raise Unstorable("it is a JAX array that was deleted or donated; put each new one into the state")
    if not (value.is_fully_addressable or value.is_fully_replicated):
        raise Unstorable("it is a JAX array that spans several processes; wrap this one's part in Sharded")
    if _is_key(value):
        return [KEY, np.asarray(jax.random.key_data(value)), str(jax.random.key_impl(value))]
    return [ARRAY, np.asarray(value), bool(value.weak_type)]


def library() -> Any:
    """Import JAX, which also gives NumPy the types that it lacks, such as bfloat16."""
    return importlib.import_module("jax")


def put_together(kind: str, data: Any, detail: Any, like: Any) -> Any:
    """Build an array or a key, on the devices of `like` if that is one."""
    jax = library()
    value = jax.numpy.asarray(data)
    if value.dtype != data.dtype:
        raise ValueError(f"it was saved as {data.dtype}, which needs jax_enable_x64")
    if kind == KEY:
        value = jax.random.wrap_key_data(value, impl=detail)
    elif detail:  # a weak type decides the type of every result that the array goes into
        value = jax.numpy.full(data.shape, data.dtype.type(0).item()).at[...].set(value)
    if not is_jax(like) or not like.size:
        return value
    if like.shape != value.shape:  # but not the type, which Optax's own updates may change
        raise ValueError(f"it has the shape {like.shape}, but was saved with {value.shape}")
    return jax.device_put(value, like.sharding) if like.committed else value
