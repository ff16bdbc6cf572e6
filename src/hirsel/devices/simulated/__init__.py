"""The `simulated` monitor makes up cards with the memory of real ones. It runs only if it is named."""

from __future__ import annotations

import contextlib
import os

import msgspec
from msgspec import Struct

from hirsel.devices.changes import Change
from hirsel.devices.monitor import Monitor, Scan, Trouble
from hirsel.devices.nvidia import NVIDIA
from hirsel.devices.simulated.models import parse_cards
from hirsel.home.files import write_file
from hirsel.model.errors import HirselError
from hirsel.model.gpus.cards import Card, Finding
from hirsel.model.gpus.partitions import Cut, Vgpu
from hirsel.model.text import counted

_Slices = dict[str, tuple[tuple[Cut, ...], tuple[Vgpu, ...]]]


class SimulatedOptions(Struct, frozen=True):
    cards: str = ""
    """`MODEL[+mig|+vgpu][:COUNT],...`"""


class SimulatedMonitor(Monitor):
    """This monitor holds its cards in memory, and their instances and vGPUs in a file."""

    options_type = SimulatedOptions
    automatic = False
    vendor = NVIDIA

    def __init__(self, options: SimulatedOptions, seed: str) -> None:
        super().__init__(options, seed)
        self._models = parse_cards(options.cards)
        self._cards: dict[str, Card] = {}

    def scan(self) -> Scan:
        # It loads OpenSSL, which a node with real cards need not hold.
        from hirsel.devices.simulated.cards import new_card, with_slices

        if not self._cards:
            saved = self._load()
            for at, (model, mode) in enumerate(self._models):
                card = new_card(model, mode, at, self.seed)
                cuts, vgpus = saved.get(card.uuid, ((), ()))
                self._cards[str(at)] = with_slices(card, cuts * (mode == "mig"), vgpus * (mode == "vgpu"))
        text = f"{counted(len(self._cards), 'simulated card')}; jobs on them run on the CPU"
        return Scan(tuple(self._cards), (Finding("note", "simulated", text),))

    def read(self, key: str) -> Card:
        return self._cards[key]

    def change(self, key: str, change: Change) -> None:
        from hirsel.devices.simulated.cards import changed

        cards = self._cards | {key: changed(self._cards[key], change)}
        if self.folder:  # as on a real card, they outlast the process that made them
            slices: _Slices = {card.uuid: (card.cuts, card.vgpus) for card in cards.values()}
            try:
                write_file(self._path, msgspec.json.encode(slices))
            except HirselError as error:
                raise Trouble(str(error)) from None
        self._cards = cards

    @property
    def _path(self) -> str:
        return os.path.join(self.folder or "", "simulated.json")

    def _load(self) -> _Slices:
        if self.folder:
            with contextlib.suppress(OSError, msgspec.DecodeError), open(self._path, "rb") as file:
                return msgspec.json.decode(file.read(), type=_Slices)
        return {}
