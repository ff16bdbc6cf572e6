"""This module works out what gives a rank its own cards, and hides every other vendor's. It does no I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from hirsel.devices import nvidia
from hirsel.model.gpus.cards import Card, cuda_uuid
from hirsel.model.gpus.memory_caps import Caps, caps_for
from hirsel.model.gpus.vendors import Binding, Vendor
from hirsel.model.messages import Start
from hirsel.model.records import DeviceAssignment

_UNKNOWN = Binding(Vendor("unknown", device_type="cuda"))


class RankDevices:
    """This class gives cards to the ranks that one order starts on this node.

    Ranks of one vendor see each other's cards, with every rank's first card first, so that a local rank
    names its own. `vendors` are those of the node's monitors, including any whose cards are not offered.
    """

    def __init__(self, start: Start, cards: Mapping[str, Card], vendors: Iterable[Vendor]) -> None:
        self._cards = cards
        self._gang = start.world_size > 1 or len(start.hosts or ()) > 1
        held = [x.leases for x in start.places.values() if x.leases and x.leases[0].kind != "mig"]
        in_order = [own[0] for own in held] + [each for own in held for each in own]
        self._shared = list({each.uuid: each for each in in_order}.values())
        known = nvidia.NVIDIA, *vendors, *(card.binding.vendor for card in cards.values() if card.binding)
        self._hidden = {name: vendor.none_visible for vendor in known for name in vendor.variables}

    def variables(self, own: Sequence[DeviceAssignment]) -> dict[str, str]:
        """Return the variables that outrank the submitter's, for a rank that holds these slices."""
        variables = self._hidden | {
            "HIRSEL_DEVICE": "cpu",
            "HIRSEL_GPU_UUIDS": ",".join(each.uuid for each in own),
            "HIRSEL_GPU_MEMORY": ",".join(str(each.memory_bytes) for each in own),
        }
        if not own:
            return variables
        vendor, visible = self._vendor(own[0]), self._visible(own)
        uuids = [each.uuid for each in visible]
        if not own[0].simulated:
            variables["HIRSEL_DEVICE"] = vendor.device(uuids.index(own[0].uuid))
        if caps := self._caps(own):
            variables |= {"HIRSEL_GPU_CAP": str(caps.size), "HIRSEL_GPU_CAP_FRACTION": str(caps.fraction)}
        if vendor is nvidia.NVIDIA:
            return variables | nvidia.rank_variables(uuids, self._cards)
        return variables | vendor.showing(
            [(self._binding(x) or _UNKNOWN).id_of(x.uuid, x.kind) for x in visible]
        )

    def files(self, own: Sequence[DeviceAssignment]) -> tuple[str, ...]:
        """Return the device files of the cards that such a rank sees."""
        bindings = filter(None, map(self._binding, self._visible(own)))
        return tuple(dict.fromkeys(path for binding in bindings for path in binding.device_files))

    def framework_caps(
        self, own: Sequence[DeviceAssignment], submitted: Mapping[bytes, bytes]
    ) -> tuple[float | None, dict[str, str]]:
        """Return the fraction for PyTorch, and the defaults for other frameworks. Only CUDA's are known."""
        if (caps := self._caps(own)) and self._vendor(own[0]) is nvidia.NVIDIA:
            return caps.fraction, nvidia.cap_variables(caps, submitted)
        return None, {}

    def _caps(self, own: Sequence[DeviceAssignment]) -> Caps | None:
        shares = [x for x in own if x.kind == "share" and x.card_uuid in self._cards]
        gang = self._gang or len(shares) > 1
        caps = [caps_for(x.memory_bytes, self._cards[x.card_uuid].total_bytes, gang) for x in shares]
        # One cap holds for every card that a framework sees.
        return Caps(min(x.size for x in caps), min(x.fraction for x in caps)) if caps else None

    def _visible(self, own: Sequence[DeviceAssignment]) -> Sequence[DeviceAssignment]:
        if not own or own[0].kind == "mig":  # a CUDA process can use only one MIG instance
            return own
        return [each for each in self._shared if self._vendor(each).name == self._vendor(own[0]).name]

    def _vendor(self, assignment: DeviceAssignment) -> Vendor:
        return binding.vendor if (binding := self._binding(assignment)) else nvidia.NVIDIA

    def _binding(self, assignment: DeviceAssignment) -> Binding | None:
        """Return `None` for NVIDIA's. A card that has left the survey can be told only by its UUID."""
        if card := self._cards.get(assignment.card_uuid):
            return card.binding
        return None if nvidia.is_nvidia_uuid(cuda_uuid(assignment.card_uuid)) else _UNKNOWN
