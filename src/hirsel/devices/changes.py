"""This module lists what a monitor can be asked to do to a card."""

from __future__ import annotations

from msgspec import Struct

from hirsel.model.gpus.partitions import Cut, Vgpu


class MakeInstance(Struct, frozen=True, tag="MakeInstance"):
    """Make a GPU instance on free slices, with one compute instance that fills it."""

    cut: Cut


class RemoveInstance(Struct, frozen=True, tag="RemoveInstance"):
    cut: Cut


class MakeVgpu(Struct, frozen=True, tag="MakeVgpu"):
    vgpu: Vgpu


class RemoveVgpu(Struct, frozen=True, tag="RemoveVgpu"):
    vgpu: Vgpu


Change = MakeInstance | RemoveInstance | MakeVgpu | RemoveVgpu
