"""This module says which offerings go to Kubernetes, and under which names. It does no I/O."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hirsel.config.kubernetes import KubernetesSettings
from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.jobs.options import parse_gpu
from hirsel.model.jobs.spec import WHOLE_CARD_OFFERING
from hirsel.model.text import quoted
from hirsel.model.units import GIB, MIB

MEMORY = "gpu-memory"
_LABEL = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_NAME = re.compile(rf"(?P<domain>{_LABEL}(\.{_LABEL})*)/[A-Za-z0-9]([-A-Za-z0-9_.]{{0,61}}[A-Za-z0-9])?")
_UNITS = (2, 4, 8, 16, 32, 64, 100, 256, 512, 1024, 4096)


@dataclass(frozen=True)
class Resource:
    """A resource is one offering under the name that pods ask for it by."""

    name: str
    offering: str
    count: int | None
    """This is how many leases of the offering to take, or `None` for all that can be had."""
    unit: int = 0
    """If each lease is a card that is handed out in parts, this is the MiB in one."""

    @property
    def key(self) -> str:
        """Return a key that changes with anything that would make a pod's ids mean something else."""
        return f"{zlib.crc32(f'{self.name} {self.offering}'.encode()):08x}/{self.unit}"


def resources_of(settings: KubernetesSettings) -> list[Resource]:
    names = {_spelled(key)[1]: name for key, name in settings.names.items()}
    resources: dict[str, Resource] = {}
    for asked, count in settings.offer.items():
        offering, short = _spelled(asked)
        name = names.get(short, f"hirsel/{short}")
        _check_name(name, asked)
        if name in resources:
            raise BadRequest(f"two offerings would both be the resource {name}")
        resources[name] = Resource(name, offering, count, settings.memory_unit // MIB * (short == MEMORY))
    return list(resources.values())


def check_renamed(settings: KubernetesSettings, renamed: Iterable[str]) -> None:
    offered = {_spelled(asked)[1] for asked in settings.offer}
    for name in renamed:
        if offered and _spelled(name.lower())[1] not in offered:
            raise BadRequest(
                f"--resource names {quoted(name)}, which is not offered{did_you_mean(name, offered)}"
            )


def _spelled(asked: str) -> tuple[str, str]:
    """Return the offering as the pool knows it, and its resource's name after the slash, given either."""
    text = asked.removeprefix("hirsel/").replace("gpu_memory", MEMORY)
    if text in (MEMORY, WHOLE_CARD_OFFERING):
        return WHOLE_CARD_OFFERING, text
    text = re.sub(r"^(mig|share)-(?=[0-9])", "", text)
    try:
        gpu = parse_gpu(text)
    except BadRequest:
        gpu = None
    if gpu is None or (gpu.whole and not gpu.offering):
        raise BadRequest(f"{quoted(asked)} is no offering; write gpu=2, 10GB=4, 1g.10gb=7 or the like")
    if gpu.memory_bytes:
        if gpu.memory_bytes % MIB:
            raise BadRequest(f"the share {quoted(asked)} must be a whole number of MiB")
        size = f"{gpu.memory_bytes // MIB}mb" if gpu.memory_bytes % GIB else f"{gpu.memory_bytes // GIB}gb"
        return size, f"share-{size}"
    return text, f"mig-{text}" if gpu.profile else f"share-{text}" if gpu.millionths else text


def _check_name(name: str, asked: str) -> None:
    """Refuse a name that breaks Kubernetes' rules for an extended resource."""
    match = _NAME.fullmatch(name)
    if (
        not match
        or len(name) > 244
        or match["domain"].endswith("kubernetes.io")
        or name.startswith("requests.")
    ):
        raise BadRequest(
            f"{quoted(name)} is not a legal resource name, which is a domain other than kubernetes.io, "
            "a slash, and up to 63 letters, digits or - _ . that begin and end with a letter or digit\n"
            f"Give the offering another with --resource {quoted(asked + '=hirsel/NAME')}."
        )


def check_unit(unit: int, cards: Sequence[int], limit: int) -> None:
    """Refuse a unit, in MiB, whose list of ids for cards of these sizes would not fit in one message."""

    def fits(each: int) -> bool:
        # An id, as `slots` makes them, and the word Unhealthy, each with its framing.
        counts = [size // (each * MIB) for size in cards]
        return sum(count * (len(f"01234567-{each}m-{count}") + 15) for count in counts) <= limit

    if cards and unit * MIB > max(cards):
        raise BadRequest(f"a memory unit of {unit} MiB is more than any card holds")
    if not fits(unit):
        better = next((each for each in _UNITS if fits(each)), _UNITS[-1])
        raise BadRequest(
            f"in units of {unit} MiB, the list of {MEMORY} would overflow the kubelet's limit of "
            f"{limit // MIB} MiB; --memory-unit {better}MiB fits"
        )
