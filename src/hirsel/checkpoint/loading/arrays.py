"""This module copies saved arrays into the program's own, or into new ones."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from hirsel.checkpoint.errors import Damaged, Mismatch
from hirsel.checkpoint.format import dtypes
from hirsel.checkpoint.format.boxes import Box, strides_of, whole_of
from hirsel.checkpoint.format.manifest import Entry
from hirsel.checkpoint.format.tree import ArrayRef, shown
from hirsel.checkpoint.loading.changes import Make
from hirsel.checkpoint.loading.reads import Part, Reads
from hirsel.checkpoint.marks import Sharded
from hirsel.checkpoint.state import arrays, tensors, torch_internals
from hirsel.checkpoint.state.local import Local
from hirsel.checkpoint.storage.memory import copy_all


class ArrayFiller:
    """This copies verified bytes from the read buffer into arrays."""

    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.targets: list[tuple[Local, Box, list[Part]]] = []
        """These are the program's own arrays, which are filled last."""

    def fill(self, targets: list[tuple[Local, Box, list[Part]]]) -> None:
        reads, moves = self.reads, []
        for local, box, parts in targets:
            for part in parts:
                if not local.address or part.strides or part.box.shape[1:] != box.shape[1:]:
                    source = arrays.over(reads.bytes_of(part), local, part.box.shape, part.strides)
                    arrays.copy(local.value[(*part.box.slices_in(box), ...)], source)
                    continue
                to, start = local.address, reads.buffer.address + reads.place_of(part)
                if part.box is not box and box.shape:
                    to += (part.box.start[0] - box.start[0]) * (local.nbytes // box.shape[0])
                moves.append((to, start, part.size))
        copy_all(moves, (reads, targets))


class SavedArrays:
    """This plans how each array that one tree refers to is restored: in place, or as a new array."""

    def __init__(self, entries: Mapping[str, Entry], filler: ArrayFiller) -> None:
        self._entries, self._filler = entries, filler
        self._filled: dict[Hashable, tuple[str, Any]] = {}
        self._made: dict[tuple[str, Box], Make] = {}

    def entry(self, reference: ArrayRef) -> Entry:
        if reference.name not in self._entries:
            raise Damaged(f"the tree refers to an array {shown(reference.name)} that is not listed")
        return self._entries[reference.name]

    def box_for(self, entry: Entry, local: Local, name: str) -> Box:
        """Return the part of a saved array that goes into a live one."""
        is_local = entry.role == "local" and local.box is not None
        shape = local.box.shape if local.box and is_local else local.shape
        if shape != entry.shape:
            raise Mismatch(f"{shown(name)} has the shape {shape}, but was saved with {entry.shape}")
        if local.dtype != entry.dtype:
            raise Mismatch(f"{shown(name)} has the type {local.dtype}, but was saved as {entry.dtype}")
        return local.box if local.box and not is_local else whole_of(shape)

    def fill(self, reference: ArrayRef, local: Local, live: Any, name: str) -> str | None:
        """Arrange to fill a live array in place, or else say why that cannot be."""
        entry = self.entry(reference)
        box = self.box_for(entry, local, name)
        if not local.nbytes:
            return None
        if earlier := self._filled.get(local.identity):
            return None if earlier[0] == reference.name else f"is tied to {shown(earlier[0])}, and was not"
        if not arrays.is_writable(local):
            return "cannot be written in place"
        self._filled[local.identity] = (reference.name, live)  # holding it keeps its identity its own
        self._filler.targets.append((local, box, self._filler.reads.want(entry, box)))
        return None

    def new(self, reference: ArrayRef, like: Any, name: str, loosely: bool = False) -> Make:
        """Plan a new array, placed and distributed as `like` is. `loosely` allows another shape and type."""
        entry, lazy = self.entry(reference), not hasattr(like, "dtype") and not isinstance(like, Sharded)
        template = None if lazy else template_of(like, name)
        if template is None or (template.box is None and (loosely or not template.nbytes)):
            return self._plain(reference, whole_of(entry.shape), like if template else None, name)
        if not loosely:
            box = self.box_for(entry, template, name)
        elif entry.shape == template.shape and entry.role != "local":
            box = template.box or whole_of(entry.shape)
        elif entry.role == "boxes":
            return self._spread(reference, like, name)
        elif entry.role == "whole" or not template.box or entry.shape != template.box.shape:
            return self._plain(reference, whole_of(entry.shape), template.value, name)
        else:
            box = whole_of(entry.shape)
        make = self._plain(reference, box, template.value, name)
        if isinstance(like, Sharded):
            return lambda: Sharded(make(), like.global_shape, like.offset)
        if tensors.is_distributed(like):
            return lambda: _distributed(make(), like.device_mesh, like.placements, template.shape, like)
        return make

    def _spread(self, reference: ArrayRef, like: Any, name: str) -> Make:
        """Shard state with a shape of its own, such as Adafactor's, where the parameter's axes survive."""
        shape, replicate = self.entry(reference).shape, torch_internals.dtensor_package().Replicate
        placements = tuple(
            each
            if hasattr(each, "dim") and len(shape) == like.ndim and shape[each.dim] == like.shape[each.dim]
            else replicate()
            for each in like.placements
        )
        make = self._plain(reference, tensors.box_of(shape, like.device_mesh, placements), like, name)
        return lambda: _distributed(make(), like.device_mesh, placements, shape, None)

    def _plain(self, reference: ArrayRef, box: Box, like: Any, name: str) -> Make:
        """Plan an array that is made only once, so that what was tied stays tied."""
        if (reference.name, box) not in self._made:
            entry = self.entry(reference)
            parts = self._filler.reads.want(entry, box)

            @functools.cache
            def make() -> Any:
                value = _empty(entry, box.shape, like)
                if local := arrays.describe(value, name):
                    self._filler.fill([(local, box, parts)])
                return value

            self._made[reference.name, box] = make
        return self._made[reference.name, box]


def template_of(live: Any, name: str) -> Local | None:
    """Describe a live array. Return `None` if it does not say what to build, as a lazy parameter does not."""
    if tensors.is_lazy(live):
        return None
    try:
        return arrays.describe(live, name)
    except ValueError as error:
        raise Mismatch(str(error).replace("cannot save", "cannot restore", 1)) from None


def _empty(entry: Entry, shape: tuple[int, ...], like: Any) -> Any:
    if isinstance(like, np.ndarray) or (like is None and entry.library == "numpy"):
        return np.empty(shape, dtypes.numpy_type(entry.dtype))
    torch = importlib.import_module("torch")
    if like is not None:
        device = like.device
    else:
        card = tensors.usual_card() if entry.library == "cuda" else None
        device = "cpu" if card is None else f"cuda:{card}"
    dtype = getattr(torch, entry.dtype)
    if like is not None and tuple(like.shape) == shape and not tensors.is_distributed(like):
        return torch.empty_like(like, dtype=dtype)  # kernels, and so their rounding, depend on the strides
    return torch.empty(shape, dtype=dtype, device=device)


def _distributed(part: Any, mesh: Any, placements: Any, shape: tuple[int, ...], like: Any) -> Any:
    module, torch = torch_internals.dtensor_package(), tensors.imported()
    if not part.numel():  # an empty shard keeps the lengths of its other axes
        part = part.new_empty(torch_internals.shard_geometry(shape, mesh, placements)[0])
    stride = strides_of(shape) if like is None else like.stride()
    return module.DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=stride)
