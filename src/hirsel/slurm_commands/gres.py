"""This module reads Slurm's ways of asking for GPUs, and says what a GPU's type means in a pool."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import SlurmError
from hirsel.slurm_commands.units import parse_count

_SIZE_OR_FRACTION = re.compile(r"[0-9]+(\.[0-9]+)?(mb|mib|g|gb|gib)|0?\.[0-9]+")
_PROFILE = re.compile(r"(?:(.+?)[-_])??((?:[0-9]c\.)?[0-9]g\.[0-9]+gb(?:[-+][a-z.]+)?)")


class Gpus(NamedTuple):
    """These are the counts that a job's flags give. Each is `None` where no flag does."""

    type: str | None = None
    per_node: int | None = None
    per_task: int | None = None
    total: int | None = None


class GpuKind(NamedTuple):
    """This is one GPU of a type, as the values of `--gpu` and `--gpu-model`."""

    gpu: str = "1"
    model: str | None = None


def read_gpus(options: Mapping[str, str | None]) -> Gpus:
    asked = {name: options.get(name) for name in ("gpus-per-node", "gpus-per-task", "gpus")}
    parsed = {name: _typed_count(text, f"--{name}") for name, text in asked.items() if text}
    if (gres := _gpu_in_gres(options.get("gres") or "")) is not None:
        parsed["gres"] = _typed_count(gres, "--gres")
    counts = {name: count for name, (_, count) in parsed.items()}
    if len(types := {type for type, _ in parsed.values() if type}) > 1:
        raise SlurmError(f"GPUs of several types in one job are not supported: {', '.join(sorted(types))}")
    if len(per_node := {counts[name] for name in ("gres", "gpus-per-node") if name in counts}) > 1:
        raise SlurmError("--gres and --gpus-per-node ask for different numbers of GPUs; choose one")
    return Gpus(min(types, default=None), min(per_node, default=None), *map(counts.get, list(asked)[1:]))


def _gpu_in_gres(text: str) -> str | None:
    """Return what follows `gpu:`, or `None` if the list asks for nothing."""
    found = []
    for entry in filter(None, text.split(",")) if text.lower() != "none" else ():
        name, _, rest = re.sub(r"^gres[:/]", "", entry.strip()).partition(":")
        if name.lower() != "gpu":
            raise SlurmError(
                f"Invalid generic resource (gres) specification: {quoted(name)} is not supported, only gpu; "
                "for a part of a card, write --gres=gpu:10GB"
            )
        found.append(rest or "1")
    if len(found) > 1:
        raise SlurmError(f"--gres={text}: GPUs of several types in one job are not supported")
    return found[0] if found else None


def _typed_count(text: str, flag: str) -> tuple[str | None, int]:
    """Read `2`, `a100` or `a100:2`."""
    type, colon, count = text.strip().lower().rpartition(":")
    if not colon and not re.fullmatch(r"[-+]?[0-9]*", count):
        type, count = count, "1"
    if ":" in type or "," in type:
        raise SlurmError(f"Invalid {flag} specification {quoted(text)}; write [TYPE:]COUNT, for one type")
    return type or None, parse_count(count, flag, 0)


def kind_of(type: str | None, offerings: Callable[[], Collection[str]]) -> GpuKind:
    """Read a type as a size, a fraction, a MIG profile (perhaps after a model), an offering, or a model."""
    if type is None:
        return GpuKind()
    if type == "auto" or _SIZE_OR_FRACTION.fullmatch(type):
        return GpuKind(type)
    if match := _PROFILE.fullmatch(type):
        return GpuKind(match[2], match[1])
    return GpuKind(type) if type[0].isalpha() and type in offerings() else GpuKind(model=type)
