"""This module reads, makes and destroys a MIG card's GPU instances. All of that needs privilege."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

import pynvml

from hirsel.devices.monitor import Trouble
from hirsel.devices.nvml.calls import optional
from hirsel.model.gpus.partitions import Cut, MigProfile
from hirsel.model.units import MIB

_MOST = 64
"""This is more profiles, placements or instances than any card has."""
_REFUSALS = {
    pynvml.NVML_ERROR_NO_PERMISSION: "the agent lacks the privilege, which root has",
    pynvml.NVML_ERROR_IN_USE: "a process still uses it",
    pynvml.NVML_ERROR_INSUFFICIENT_RESOURCES: "the driver has no room for it",
}


class Placed(NamedTuple):
    id: int
    cut: Cut
    handle: Any


class Geometry:
    """This holds one card's profiles, by the id that later calls want. Without privilege it has none."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.profiles: dict[int, MigProfile] = {}
        try:
            for info in _counted(lambda index: pynvml.nvmlDeviceGetGpuInstanceProfileInfo(handle, index)):
                if profile := self._profile(info):
                    self.profiles[info.id] = profile
        except pynvml.NVMLError as error:
            if error.value not in (pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
                raise
            self.profiles = {}

    def _profile(self, info: Any) -> MigProfile | None:
        ask = pynvml.nvmlDeviceGetGpuInstancePossiblePlacements
        if not (placements := _listed(ask, self._handle, info.id, pynvml.c_nvmlGpuInstancePlacement_t)):
            return None
        starts = tuple(sorted(placement.start for placement in placements))
        name = info.name.decode() if isinstance(info.name, bytes) else info.name
        name = name.removeprefix("MIG ").lower()
        return MigProfile(name, info.memorySizeMB * MIB, placements[0].size, starts, info.instanceCount)

    def placed(self) -> list[Placed] | None:
        """Return the GPU instances, or `None` if this process may not list them."""
        found = []
        for number, profile in self.profiles.items():
            handles, count = (pynvml.c_nvmlGpuInstance_t * _MOST)(), ctypes.c_uint(_MOST)
            if (
                optional("nvmlDeviceGetGpuInstances", self._handle, number, handles, ctypes.byref(count))
                is None
            ):
                return None
            for handle in handles[: count.value]:
                if (info := optional("nvmlGpuInstanceGetInfo", handle)) is not None:  # or it has just gone
                    found.append(Placed(info.id, profile.at(info.placement.start), handle))
        return sorted(found, key=lambda each: each.cut.start) if self.profiles else None

    def make(self, cut: Cut) -> None:
        number = next((number for number, each in self.profiles.items() if each.name == cut.profile), None)
        if number is None:
            raise Trouble(f"cannot make a {cut.profile}: the card has no such profile")
        with _explained(f"cannot make a {cut.profile} at slice {cut.start}"):
            # Left to choose, the driver can strand slices.
            placement = pynvml.c_nvmlGpuInstancePlacement_t(cut.start, cut.size)
            made = pynvml.nvmlDeviceCreateGpuInstanceWithPlacement(
                self._handle, number, ctypes.byref(placement)
            )
            try:
                # A 1g with double memory has two profiles of one slice, and only one has all its SMs.
                largest = max(_compute_profiles(made), key=attrgetter("sliceCount", "multiprocessorCount"))
                pynvml.nvmlGpuInstanceCreateComputeInstance(made, largest.id)
            except pynvml.NVMLError:
                optional("nvmlGpuInstanceDestroy", made)
                raise

    def remove(self, cut: Cut) -> None:
        with _explained(f"cannot destroy the {cut.profile} at slice {cut.start}"):
            for placed in self.placed() or ():
                if (placed.cut.profile, placed.cut.start) != (cut.profile, cut.start):
                    continue
                for info in _compute_profiles(placed.handle):
                    ask = pynvml.nvmlGpuInstanceGetComputeInstances
                    for handle in _listed(ask, placed.handle, info.id, pynvml.c_nvmlComputeInstance_t):
                        pynvml.nvmlComputeInstanceDestroy(handle)
                pynvml.nvmlGpuInstanceDestroy(placed.handle)


def _listed(ask: Callable[..., Any], handle: Any, profile: int, item_type: Any) -> list[Any]:
    """Make a call that fills in an array and its length."""
    items, count = (item_type * _MOST)(), ctypes.c_uint(_MOST)
    ask(handle, profile, items, ctypes.byref(count))
    return list(items[: count.value])


def _compute_profiles(instance: Any) -> list[Any]:
    shared = pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
    return list(
        _counted(lambda at: pynvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(instance, at, shared))
    )


def _counted(ask: Callable[[int], Any]) -> Iterator[Any]:
    """Yield every profile. There are gaps in their numbering, and each driver knows where they end."""
    for index in range(_MOST):
        try:
            yield ask(index)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_INVALID_ARGUMENT:
                return
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                raise


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise Trouble(f"{what}: {_REFUSALS.get(error.value, error)}") from None
