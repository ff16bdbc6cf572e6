"""This module parses the offerings that an administrator names, for the config, the command and the API."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from hirsel.model import limits
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.options import check_names, parse_flag, parse_gpu, parse_words, with_isolation
from hirsel.model.jobs.spec import PASSTHROUGH_OFFERING, WHOLE_CARD_OFFERING, GpuRequest
from hirsel.model.text import quoted
from hirsel.model.units import parse_integer

FIELDS = ("gpu", "vgpu", "count", "gpu_model", "isolated", "cap")


class Offering(Struct, frozen=True, omit_defaults=True):
    """An offering is a named kind of slice, which jobs and leases can ask for."""

    name: str
    gpu: GpuRequest
    """This is what one holder gets."""
    cap: int | None = None
    """The most holders at once."""
    configured: bool = False
    """The config defines it, so it is not stored, and no command changes it."""


def parse_offering(name: str, fields: Mapping[str, Any]) -> Offering:
    name = _name(name)
    check_names(fields, FIELDS)
    given = {key: value for key, value in fields.items() if value is not None}
    gpu = with_isolation(_slice(given), parse_flag(given, "isolated"))
    if "count" in given:
        if gpu.cards > 1:
            raise BadRequest(f"gpu = {gpu.cards} is a count of cards already, so it takes no other count")
        gpu = replace(gpu, cards=parse_integer(given["count"], "count", 1, limits.MAX_OFFERING_COUNT))
    models = parse_words(given.get("gpu_model", ()), "gpu_model")
    cap = parse_integer(given["cap"], "cap", 0, 10**9) if "cap" in given else None
    return Offering(name, replace(gpu, offering=name, models=models), cap)


def _name(given: str) -> str:
    name = given.strip().lower()
    if not re.fullmatch(r"[a-z][-a-z0-9_.]{0,62}", name):
        raise BadRequest(
            f"an offering's name begins with a letter, and has up to 63 letters, digits or - _ . ; "
            f"{quoted(given)} does not"
        )
    if name in (WHOLE_CARD_OFFERING, PASSTHROUGH_OFFERING) or re.fullmatch(r"nvidia-[0-9]+", name):
        raise BadRequest(f"the name {name} belongs to an offering that Hirsel finds by itself")
    return name


def _slice(given: Mapping[str, Any]) -> GpuRequest:
    if ("gpu" in given) == ("vgpu" in given):
        raise BadRequest(
            "an offering needs one of gpu (as in 1, 10GB or 1g.10gb) and vgpu (as in nvidia-357)"
        )
    if "vgpu" in given:
        if not re.fullmatch(r"[-a-z0-9_. ]{1,128}", kind := str(given["vgpu"]).strip().lower()):
            raise BadRequest(f"vgpu {quoted(given['vgpu'])} is not a type, such as nvidia-357 or V100D-4Q")
        return GpuRequest(vgpu=f"nvidia-{kind}" if kind.isdecimal() else kind)
    gpu = parse_gpu(given["gpu"])
    if gpu and gpu.offering == PASSTHROUGH_OFFERING:
        return GpuRequest(passthrough=True)
    if gpu is None or gpu.offering:
        raise BadRequest(
            f"gpu {quoted(given['gpu'])} must be cards (2), a fraction (0.5), a size (10GB), a MIG profile "
            f"(1g.10gb) or {PASSTHROUGH_OFFERING}; a vGPU type goes under vgpu"
        )
    return gpu
