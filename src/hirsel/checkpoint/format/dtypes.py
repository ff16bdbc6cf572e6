"""This module names element types. NumPy and PyTorch share a name wherever they share a type."""

from __future__ import annotations

import ast
import functools
import math
import warnings
from typing import Any

import numpy as np

_NUMPY = "numpy:"
_MAX_NAME = 10_000
# Each with its size in bytes, and its name in safetensors where it has one.
KNOWN: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    **{f"int{bits}": (bits // 8, f"I{bits}") for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": (bits // 8, f"U{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": (bits // 8, f"F{bits}") for bits in (16, 32, 64)},
    "bfloat16": (2, "BF16"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float8_e4m3fnuz": (1, None),
    "float8_e5m2fnuz": (1, None),
    "float8_e8m0fnu": (1, None),
    "float4_e2m1fn_x2": (1, None),
    "complex32": (4, None),
    "complex64": (8, "C64"),
    "complex128": (16, None),
}


@functools.lru_cache(maxsize=256)
def name_of(dtype: np.dtype[Any]) -> str | None:
    """Return a type's name, or `None` if it holds Python objects or its name would not bring it back."""
    if dtype.hasobject:
        return None
    if dtype.name in KNOWN and dtype.isnative:
        return dtype.name
    try:
        name = _NUMPY + repr(dtype.descr if dtype.names else dtype.str)
        return name if numpy_type(name) == dtype else None
    except ValueError:
        return None


@functools.lru_cache(maxsize=256)
def numpy_type(name: str) -> np.dtype[Any]:
    """Return the named type. Raise `ValueError` if NumPy lacks it, or if it would hold pointers."""
    dtype: np.dtype[Any] | None = None
    try:
        if name in KNOWN:
            dtype = np.dtype(name)
        elif name.startswith(_NUMPY) and len(name) <= _MAX_NAME:
            with warnings.catch_warnings(action="ignore"):
                dtype = np.lib.format.descr_to_dtype(ast.literal_eval(name.removeprefix(_NUMPY)))
    except (TypeError, ValueError, SyntaxError, LookupError, OverflowError, RecursionError, MemoryError):
        pass
    if dtype is None or dtype.hasobject or dtype.subdtype or not dtype.itemsize:
        raise ValueError(f"NumPy has no type {name[:80]!r} that can be stored")
    return dtype


def itemsize(name: str) -> int:
    return KNOWN[name][0] if name in KNOWN else numpy_type(name).itemsize


def bytes_in(name: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * itemsize(name)


def alignment(name: str) -> int:
    """Return the largest power of two, up to 16, that divides an element's size."""
    size = itemsize(name)
    return min(size & -size, 16)


def in_safetensors(name: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Return the type and shape to store. A type that safetensors lacks becomes bytes, with one more axis."""
    code = KNOWN[name][1] if name in KNOWN else None
    return (code, shape) if code else ("U8", (*shape, itemsize(name)))
