"""The ranks compare their states, and keep one plan for as long as it fits.

What is not marked as sharded or per rank should be the same everywhere. Where it is not, nothing is lost:
rank 0's value is the checkpoint's, and each other rank keeps its own beside it.
"""

from __future__ import annotations

import msgspec
import numpy as np

from hirsel.checkpoint.errors import Unstorable, some, warn
from hirsel.checkpoint.format import tree
from hirsel.checkpoint.format.boxes import Box
from hirsel.checkpoint.format.shard import as_vote, checksum
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.saving.plan import Share, assign, disagreement
from hirsel.checkpoint.state import arrays
from hirsel.checkpoint.state.capture import Capture, Slot


class Agreement:
    """This is the write plan that the ranks have agreed on. It is made again only when arrays change."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._slots: list[Slot] | None = None
        self._named: set[str] = set()
        self._differing_names: set[str] = set()
        self.shares: list[Share] = []
        """These are the pieces of the shared arrays that this rank writes."""
        self.arrays = msgspec.Raw(b"{}")
        """On rank 0, this is the manifest's table of arrays."""
        self.differing: list[int] = []
        """These slots have differed between ranks. They stay listed, or each save would need a new plan."""
        self.own_tree = False
        """This says whether this rank's plain values differ from rank 0's."""
        self.unmarked: list[str] = []
        """These keys differ now, and are not modules' buffers."""

    def reach(self, capture: Capture, encoded_tree: bytes, step: int) -> None:
        channel, hidden = self._channel, {slot.name for slot in capture.hidden_arrays.slots}
        is_shared = self._place_hidden(capture)
        slots = capture.shared.slots
        digest = as_vote(checksum(encoded_tree))
        changed, high, low, last, first = channel.vote(
            "comparing the ranks' states", slots != self._slots, digest, -digest, step, -step
        )
        if last != -first:
            raise Unstorable(f"the ranks are saving different steps, from {-first:,} to {last:,}")
        if changed:
            self._slots = None  # until the new plan is whole
            self._check_slots(slots)
        names = self._compare_arrays(capture) if channel.size > 1 else []
        self._differing_names.update(names)
        differing = [index for index, slot in enumerate(slots) if slot.name in self._differing_names]
        if changed or differing != self.differing:
            self._slots, self.differing = None, differing
            self._plan(slots, differing)
            self._slots = slots
        self.own_tree = False
        self.unmarked = sorted(set(names) - capture.buffers()) if names else []
        if high != -low:
            self.unmarked += self._compare_trees(capture, encoded_tree)
        if not is_shared:
            self.unmarked += sorted(hidden)
        self._name_differences(hidden)

    def check(self, capture: Capture) -> None:
        """Raise `Unstorable` if the ranks' arrays do not fit together. This reads none of their data."""
        slots = capture.shared.slots
        self._check_slots(slots)
        if any(slot.role == "boxes" for slot in slots):
            self._slots = None
            self._plan(slots, [])

    def _place_hidden(self, capture: Capture) -> bool:
        """Share the hidden arrays, such as gradients, if every rank has the same slots. Say whether so."""
        slots = [(slot.name, slot.dtype, slot.shape, slot.role) for slot in capture.hidden_arrays.slots]
        digest = as_vote(checksum(msgspec.json.encode(slots)))
        high, low = self._channel.vote("comparing the ranks' hidden state", digest, -digest)
        capture.place_hidden(is_shared := high == -low)
        return is_shared

    def _check_slots(self, slots: list[Slot]) -> None:
        if self._channel.size == 1:
            return
        first = self._channel.broadcast(msgspec.json.encode(slots))
        with self._channel.together("comparing the ranks' arrays"):
            if problem := disagreement(slots, msgspec.json.decode(first, type=list[Slot])):
                raise Unstorable(problem)

    def _compare_arrays(self, capture: Capture) -> list[str]:
        shared = capture.shared
        whole = [index for index, slot in enumerate(shared.slots) if slot.role == "whole"]
        with self._channel.together("hashing the replicated arrays"):
            prints = arrays.fingerprints([shared.locals[index] for index in whole])
        return [shared.slots[whole[index]].name for index in np.flatnonzero(~self._channel.alike(prints))]

    def _compare_trees(self, capture: Capture, encoded_tree: bytes) -> list[str]:
        first = self._channel.broadcast(encoded_tree)
        self.own_tree = first != encoded_tree
        keys = []
        if self.own_tree:
            keys = sorted(
                tree.differences(tree.decode(capture.tree), tree.decode(msgspec.json.decode(first)))
            )
        said = msgspec.json.encode([key.encode(errors="backslashreplace").decode() for key in keys])
        heard = self._channel.first("naming the values that differ", said if keys else None)
        return msgspec.json.decode(heard[1], type=list[str]) if heard else []

    def _plan(self, slots: list[Slot], differing: list[int]) -> None:
        channel, shares = self._channel, list[list[Share]]()
        gathered = channel.gather(msgspec.json.encode([slot.box for slot in slots]))
        with channel.together("planning the save"):
            if channel.rank == 0:
                boxes = [msgspec.json.decode(each, type=list[Box | None]) for each in gathered]
                entries, shares = assign(slots, boxes, set(differing))
                self.arrays = msgspec.Raw(msgspec.json.encode(entries))
        ours = channel.scatter([msgspec.json.encode(each) for each in shares])
        self.shares = msgspec.json.decode(ours, type=list[Share])

    def _name_differences(self, hidden: set[str]) -> None:
        new = [name for name in self.unmarked if name not in self._named and name not in hidden]
        self._named.update(new)
        if new and self._channel.rank == 0:
            warn(
                f"the ranks differ in {some(list(map(tree.shown, new)))}. Each gets its own value back at "
                f"{self._channel.size} ranks, and rank 0's at any other count; if they are meant to differ, "
                "use PerRank or Sharded"
            )
