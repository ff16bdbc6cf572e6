"""This module lists the cards that can be simulated, with the sizes and MIG geometry of the real ones."""

from __future__ import annotations

from typing import NamedTuple

from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.gpus.partitions import MigProfile, VgpuType
from hirsel.model.text import quoted
from hirsel.model.units import GIB, MIB, parse_integer

MAX_CARDS = 256


def _seven_slices(gb: int, eighth: int, quarter: int, half: int, whole: int) -> tuple[MigProfile, ...]:
    """Return the MIG profiles of a card of `gb` nominal gigabytes, given the MiB in each size of part."""
    return (
        MigProfile(f"1g.{gb // 8}gb", eighth * MIB, 1, (0, 1, 2, 3, 4, 5, 6), 7),
        MigProfile(f"1g.{gb // 8}gb+me", eighth * MIB, 1, (0, 1, 2, 3, 4, 5, 6), 1),
        MigProfile(f"1g.{gb // 4}gb", quarter * MIB, 2, (0, 2, 4, 6), 4),
        MigProfile(f"2g.{gb // 4}gb", quarter * MIB, 2, (0, 2, 4), 3),
        MigProfile(f"3g.{gb // 2}gb", half * MIB, 4, (0, 4), 2),
        MigProfile(f"4g.{gb // 2}gb", half * MIB, 4, (0,), 1),
        MigProfile(f"7g.{gb}gb", whole * MIB, 8, (0,), 1),
    )


_FOUR_SLICES = (
    MigProfile("1g.6gb", 5_952 * MIB, 1, (0, 1, 2, 3), 4),
    MigProfile("1g.6gb+me", 5_952 * MIB, 1, (0, 1, 2, 3), 1),
    MigProfile("2g.12gb", 11_968 * MIB, 2, (0, 2), 2),
    MigProfile("4g.24gb", 24_000 * MIB, 4, (0,), 1),
)


def _vgpu_types(family: str, first_id: int, *sizes: int) -> tuple[VgpuType, ...]:
    return tuple(
        VgpuType(
            id=f"nvidia-{first_id + at}",
            name=f"{family}-{gb}Q",
            memory_bytes=gb * GIB,
            heads=4,
            frame_rate_limit=60,
            max_resolution="5120x2880" if gb == 1 else "7680x4320",
            max_instances=sizes[-1] // gb,
        )
        for at, gb in enumerate(sizes)
    )


class Model(NamedTuple):
    total_mib: int
    reserved_mib: int
    """What the driver keeps for itself. It varies a little between drivers."""
    vgpu_types: tuple[VgpuType, ...]
    mig_profiles: tuple[MigProfile, ...] = ()


MODELS = {
    "t4": Model(15_360, 448, _vgpu_types("T4", 9100, 1, 2, 4, 8, 16)),
    "v100-32gb": Model(32_768, 267, _vgpu_types("V100D", 355, 1, 2, 4, 8, 16, 32)),
    "a30": Model(24_576, 411, _vgpu_types("A30", 9200, 4, 6, 8, 12, 24), _FOUR_SLICES),
    "a100-40gb": Model(
        40_960, 518, _vgpu_types("A100", 9300, 5, 10, 20, 40), _seven_slices(40, 4_864, 9_984, 20_096, 40_448)
    ),
    "a100-80gb": Model(
        81_920,
        869,
        _vgpu_types("A100D", 9400, 10, 20, 40, 80),
        _seven_slices(80, 9_728, 19_968, 40_192, 80_896),
    ),
    "h100-80gb": Model(
        81_559,
        480,
        _vgpu_types("H100", 9500, 10, 20, 40, 80),
        _seven_slices(80, 9_984, 20_096, 40_448, 81_152),
    ),
}


def parse_cards(spec: str) -> list[tuple[str, str]]:
    """Return the model of each card in `a100-80gb:2,a30+mig`, and its mode, which may be empty."""
    if not spec.strip():
        raise BadRequest("no simulated cards are named; write them like a100-80gb:2,t4")
    cards: list[tuple[str, str]] = []
    for entry in spec.split(","):
        named, colon, count = entry.partition(":")
        model, plus, mode = (part.strip() for part in named.lower().partition("+"))
        if not model:
            raise BadRequest(f"simulated cards {quoted(spec)} lack a model; write them like a100-80gb:2,t4")
        if model not in MODELS:
            raise BadRequest(f"there is no simulated model {quoted(model)}{_near(model)}")
        if plus and mode not in ("mig", "vgpu"):
            raise BadRequest(f"simulated {quoted('+' + mode)} is unknown; choose from +mig and +vgpu")
        if mode == "mig" and not MODELS[model].mig_profiles:
            able = ", ".join(name for name, each in MODELS.items() if each.mig_profiles)
            raise BadRequest(f"a {model} has no MIG; these have: {able}")
        cards += [(model, mode)] * (
            parse_integer(count, f"the count of {model}", 1, MAX_CARDS) if colon else 1
        )
        if len(cards) > MAX_CARDS:
            raise BadRequest(f"simulated cards {quoted(spec)} exceed the limit of {MAX_CARDS} on one node")
    return cards


def _near(model: str) -> str:
    # By spelling alone, `a100` is nearest to `a30`.
    sizes = [name for name in MODELS if name.startswith(model + "-")]
    return f"; did you mean {' or '.join(sizes)}?" if sizes else did_you_mean(model, MODELS)
