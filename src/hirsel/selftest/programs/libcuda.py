"""This is a ctypes binding of the few calls of the CUDA driver API that the self-test makes.

`cuda.h` renames many functions with macros. A plain name in the library keeps its first signature, which for
`cuMemAlloc` has 32-bit sizes, so the versioned names are spelled out here.
"""

from __future__ import annotations

import ctypes
import uuid
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

_LIBRARY = "libcuda.so.1"
_Uuid = ctypes.c_ubyte * 16
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetUuid": (POINTER(_Uuid), c_int),
    "cuDeviceGetUuid_v2": (POINTER(_Uuid), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxSetCurrent": (c_void_p,),
    "cuCtxCreate_v2": (POINTER(c_void_p), c_uint, c_int),
    "cuMemAlloc_v2": (POINTER(c_ulonglong), c_size_t),
}
_HINTS = {
    2: "the card is out of memory",
    34: "this libcuda is the toolkit's stub, so take its `stubs` folder out of LD_LIBRARY_PATH",
    46: "the card is unavailable, as when its compute mode allows no further process",
    100: "CUDA finds no device",
    802: "the system is not ready, as when an NVSwitch machine runs no Fabric Manager",
    803: "libcuda and the kernel's driver are of different versions",
    804: "this libcuda is a forward-compatibility package that the card does not support",
}
"""These explain the values of `CUresult` that a machine's setup most often causes."""


class CudaError(Exception):
    """The library cannot be loaded, lacks a function, or returned an error."""


class Driver:
    """This is the CUDA driver, loaded and initialised."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(_LIBRARY)
        except OSError as error:
            raise CudaError(f"the job cannot load {_LIBRARY}: {error}") from None
        self._call("cuInit", 0)

    @property
    def mig_aware(self) -> bool:
        """From CUDA 11.4 the driver can give a MIG instance's own UUID, and before that only its card's."""
        return self._has("cuDeviceGetUuid_v2")

    def count(self) -> int | None:
        if not self._has("cuDeviceGetCount"):
            return None
        self._call("cuDeviceGetCount", byref(count := c_int()))
        return count.value

    def device(self, ordinal: int) -> int:
        self._call("cuDeviceGet", byref(device := c_int()), ordinal)
        return device.value

    def uuid(self, device: int) -> str | None:
        """Return the device's UUID, without the prefix that NVML gives it."""
        if not self._has(name := "cuDeviceGetUuid_v2" if self.mig_aware else "cuDeviceGetUuid"):
            return None
        self._call(name, byref(value := _Uuid()), device)
        return str(uuid.UUID(bytes=bytes(value)))

    def open_context(self, device: int) -> None:
        """Make a context current: the primary one, which frameworks use, if the library has it."""
        context = c_void_p()
        if self._has("cuDevicePrimaryCtxRetain") and self._has("cuCtxSetCurrent"):
            self._call("cuDevicePrimaryCtxRetain", byref(context), device)
            self._call("cuCtxSetCurrent", context)
        else:
            self._call("cuCtxCreate_v2", byref(context), 0, device)

    def allocate(self, size: int) -> None:
        """Take device memory until the process exits."""
        self._call("cuMemAlloc_v2", byref(c_ulonglong()), size)

    def _has(self, name: str) -> bool:
        return hasattr(self._library, name)

    def _result(self, name: str, *arguments: object) -> int:
        if not self._has(name):
            raise CudaError(f"this {_LIBRARY} has no {name}")
        function = getattr(self._library, name)
        function.argtypes, function.restype = _SIGNATURES[name], c_int
        return int(function(*arguments))

    def _call(self, name: str, *arguments: object) -> None:
        if code := self._result(name, *arguments):
            hint = f": {_HINTS[code]}" if code in _HINTS else ""
            raise CudaError(f"{name} returned {self._spelled(code)}{hint}")

    def _spelled(self, code: int) -> str:
        text = c_char_p()
        if (
            self._has("cuGetErrorName")
            and not self._result("cuGetErrorName", code, byref(text))
            and text.value
        ):
            return f"{text.value.decode(errors='replace')} ({code})"
        return f"error {code}"
