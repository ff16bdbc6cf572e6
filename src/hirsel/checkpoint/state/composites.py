"""These values are saved as their parts: masked arrays, tensors that are not dense, PyTorch's small types."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from hirsel.checkpoint.state import tensors, torch_internals

_BY_ROW, _BY_COLUMN = ("sparse_csr", "sparse_bsr"), ("sparse_csc", "sparse_bsc")


def taken_apart(value: Any) -> list[Any] | None:
    """Return a value's kind followed by its parts, or `None` if it is no such value."""
    if isinstance(value, np.ndarray):
        masked: Any = value
        return ["masked", masked.data, np.ma.getmaskarray(masked), masked.fill_value]
    if (torch := tensors.imported()) is None:
        return None
    if isinstance(value, torch.Size):
        return ["size", *value]
    if isinstance(value, torch.dtype | torch.device):
        return [type(value).__name__, _short(value)]
    if not isinstance(value, torch.Tensor) or value.is_nested or tensors.is_distributed(value):
        return None
    value, layout, shape = value.detach(), _short(value.layout), list(value.shape)
    if layout == "sparse_coo":  # as it is: coalescing would change the order of later sums
        return [layout, shape, *torch_internals.uncoalesced_parts(value), value.is_coalesced()]
    if layout in _BY_ROW:
        return [layout, shape, value.crow_indices(), value.col_indices(), value.values()]
    if layout in _BY_COLUMN:
        return [layout, shape, value.ccol_indices(), value.row_indices(), value.values()]
    if value.is_mkldnn:
        return ["mkldnn", value.to_dense()]
    if value.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        return None
    if value.qscheme() == torch.per_tensor_affine:
        return ["quantized", value.int_repr(), value.q_scale(), value.q_zero_point()]
    scales, zeros = value.q_per_channel_scales(), value.q_per_channel_zero_points()
    return ["quantized-channels", value.int_repr(), scales, zeros, value.q_per_channel_axis()]


def _short(value: Any) -> str:
    return str(value).removeprefix("torch.")


def put_together(kind: str, parts: list[Any]) -> Any:
    if kind == "masked":
        data, mask, fill_value = parts
        return np.ma.masked_array(data, mask, fill_value=fill_value)
    torch = importlib.import_module("torch")
    match kind, parts:
        case "size", _:
            return torch.Size(parts)
        case "dtype", [name] if isinstance(vars(torch).get(name), torch.dtype):
            return getattr(torch, name)
        case "device", [name]:
            return torch.device(name)
        case "sparse_coo", [shape, indices, values, coalesced]:
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=coalesced, check_invariants=True
            )
        case _, [shape, compressed, plain, values] if kind in _BY_ROW + _BY_COLUMN:
            layout = getattr(torch, kind)
            return torch.sparse_compressed_tensor(
                compressed, plain, values, shape, layout=layout, check_invariants=True
            )
        case "mkldnn", [dense]:
            return dense.to_mkldnn()
        case ("quantized", [_, _, _]) | ("quantized-channels", [_, _, _, _]):
            return torch_internals.quantized(torch, *parts)
    raise ValueError(f"no value is made of {kind[:40]!r} and {len(parts)} parts")


def form_of(value: Any) -> str:
    """Describe what must be unchanged for one such array to be written over another."""
    layout = f"{_short(value.layout)} " if hasattr(value, "layout") else ""
    return f"{layout}{_short(value.dtype)} of shape {tuple(value.shape)}"


def overwrite(target: Any, source: Any) -> None:
    if isinstance(target, np.ndarray):
        masked: Any = target
        np.copyto(masked.data, source.data)
        hard = masked.hardmask
        masked.soften_mask().mask, masked.fill_value = source.mask, source.fill_value
        if hard:
            masked.harden_mask()
        return
    with tensors.imported().no_grad():
        if _short(target.layout) in _BY_ROW + _BY_COLUMN:
            target.resize_as_sparse_(source.to(target.device))
        target.copy_(source)
