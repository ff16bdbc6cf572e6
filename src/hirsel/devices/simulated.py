"""The `simulated` monitor: cards that do not exist, with the memory of real ones. It runs only if named."""

from __future__ import annotations

from msgspec import Struct

from hirsel.devices.monitor import Monitor, Scan
from hirsel.model.cards import Card, Finding
from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.text import counted, quoted
from hirsel.model.units import MIB, parse_integer

MAX_CARDS = 256


class Model(Struct, frozen=True):
    total_mib: int
    reserved_mib: int
    """What the driver keeps for itself. It varies a little between drivers."""


MODELS = {
    "t4": Model(15_360, 448),
    "v100-32gb": Model(32_768, 267),
    "a30": Model(24_576, 411),
    "a100-40gb": Model(40_960, 518),
    "a100-80gb": Model(81_920, 869),
    "h100-80gb": Model(81_559, 480),
}


class SimulatedOptions(Struct, frozen=True):
    cards: str = ""
    """`MODEL[:COUNT],...`"""


class SimulatedMonitor(Monitor):
    options_type = SimulatedOptions
    automatic = False

    def __init__(self, options: SimulatedOptions, seed: str) -> None:
        super().__init__(options, seed)
        self._models = parse_cards(options.cards)
        self._cards: dict[str, Card] = {}

    def scan(self) -> Scan:
        if not self._cards:
            self._cards = {str(at): _card(model, at, self.seed) for at, model in enumerate(self._models)}
        text = f"{counted(len(self._cards), 'simulated card')}; jobs on them run on the CPU"
        return Scan(tuple(self._cards), (Finding("note", "simulated", text),))

    def read(self, key: str) -> Card:
        return self._cards[key]


def parse_cards(spec: str) -> list[str]:
    """The model of each card in `a100-80gb:2,t4`."""
    if not spec.strip():
        raise BadRequest("no simulated cards are named; write them like a100-80gb:2,t4")
    models: list[str] = []
    for entry in spec.split(","):
        named, colon, count = entry.partition(":")
        model, plus, mode = (part.strip() for part in named.lower().partition("+"))
        if not model:
            raise BadRequest(f"simulated cards {quoted(spec)} lack a model; write them like a100-80gb:2,t4")
        if model not in MODELS:
            raise BadRequest(f"there is no simulated model {quoted(model)}{_near(model)}")
        if plus:
            known = mode in ("mig", "vgpu")
            why = "is not supported yet" if known else "is unknown"
            raise BadRequest(f"simulated {quoted('+' + mode)} {why}; ask for plain {model}")
        models += [model] * (parse_integer(count, f"the count of {model}", 1, MAX_CARDS) if colon else 1)
        if len(models) > MAX_CARDS:
            raise BadRequest(f"simulated cards {quoted(spec)} exceed the limit of {MAX_CARDS} on one node")
    return models


def _near(model: str) -> str:
    # By spelling alone, `a100` is nearest to `a30`.
    sizes = [name for name in MODELS if name.startswith(model + "-")]
    return f"; did you mean {' or '.join(sizes)}?" if sizes else did_you_mean(model, MODELS)


def _card(model: str, position: int, seed: str) -> Card:
    import uuid  # loads OpenSSL, which a node with real cards need not hold

    size = MODELS[model]
    return Card(
        uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'hirsel/{seed}/{position}/{model}')}",
        model=model.upper(),
        memory_bytes=(size.total_mib - size.reserved_mib) * MIB,
        total_bytes=size.total_mib * MIB,
        used_bytes=0,
        utilization=0,
        simulated=True,
    )
