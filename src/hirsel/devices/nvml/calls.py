"""This module tells the errors of NVML that mean "no such reading" from those that mean a sick card."""

from __future__ import annotations

from typing import Any

import pynvml

from hirsel.devices.monitor import RESET_ADVICE, Forbidden, Trouble

_LOG_ADVICE = "Look for NVRM lines in `dmesg`; the node may need a reboot."
_CARD_TROUBLE = {
    pynvml.NVML_ERROR_GPU_IS_LOST: ("the card is lost: the driver cannot reach it", _LOG_ADVICE),
    pynvml.NVML_ERROR_RESET_REQUIRED: ("the card needs a reset", RESET_ADVICE),
    pynvml.NVML_ERROR_INSUFFICIENT_POWER: ("the card lacks power", "Check its power cables."),
}
_DRIVER_TROUBLE = {
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "the NVIDIA library is installed, but the driver is not loaded",
        "If this machine has NVIDIA cards, load the driver with `sudo modprobe nvidia`, or reboot.",
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the NVIDIA library and the loaded driver differ in version, as after an upgrade",
        "Reboot, so that the new driver is loaded.",
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: (
        "this user may not talk to the NVIDIA driver",
        "Give it access to /dev/nvidia*, which often means joining the group `video`.",
    ),
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: ("the NVIDIA driver is too old", "Upgrade the driver."),
}


def optional(function: str, *arguments: object) -> Any:
    """Return a reading, or `None` where the card, the driver or the binding has none.

    A sick card still raises.
    """
    call = getattr(pynvml, function, None)
    try:
        return call(*arguments) if call else None
    except pynvml.NVMLError as error:
        if error.value in _CARD_TROUBLE:
            raise
        return None


def card_trouble(code: int) -> Trouble:
    if code == pynvml.NVML_ERROR_NO_PERMISSION:
        return Forbidden(
            "this process may not use the card",
            "That is normal in a container or a Slurm job. Otherwise check the access to /dev/nvidia*.",
        )
    return Trouble(*_CARD_TROUBLE.get(code, (f"the card cannot be read: {_named(code)}", _LOG_ADVICE)))


def driver_trouble(code: int) -> Trouble:
    return Trouble(*_DRIVER_TROUBLE.get(code, (f"the NVIDIA driver fails: {_named(code)}", _LOG_ADVICE)))


def _named(code: int) -> str:
    return f"{pynvml.NVMLError(code)} (NVML error {code})"
