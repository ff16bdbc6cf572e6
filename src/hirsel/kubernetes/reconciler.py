"""This module keeps the inventory in step with the node, the pool and the kubelet. Any may be away."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from hirsel.client.http import ask
from hirsel.client.launch import own_endpoint
from hirsel.client.pool import Pool
from hirsel.home.layout import Home
from hirsel.kubernetes.cdi import CdiFiles
from hirsel.kubernetes.inventory_store import InventoryStore
from hirsel.kubernetes.pods import Holder, PodWatch, recorded_ids
from hirsel.kubernetes.protocol import MAX_MESSAGE_BYTES
from hirsel.kubernetes.resources import Resource, check_unit
from hirsel.kubernetes.slots import Slot, as_found, slot_of, token_for
from hirsel.kubernetes.usage import marked_processes, uses
from hirsel.model.errors import BadRequest, Conflict, HirselError, NotFound, did_you_mean
from hirsel.model.limits import MAX_LOANS
from hirsel.model.pods import OwnNode, PodUse
from hirsel.model.text import quoted

Tell = Callable[[str, str | None], None]
"""This takes a topic, and what is wrong with it or `None`. A text is printed only when it changes."""

_REQUEST_TIMEOUT = 5.0


class InventoryReconciler:
    """The reconciler leases slots from the pool, follows their health, and gives back the surplus."""

    def __init__(
        self, home: Home, pool: Pool, store: InventoryStore, pods: PodWatch, cdi: CdiFiles | None, tell: Tell
    ) -> None:
        self._home, self._pool, self._store, self._pods, self._tell = home, pool, store, pods, tell
        self._cdi = cdi
        self._resources = list(store.inventory.resources.values())
        self._node: OwnNode | None = None
        self._holders: list[Holder] = []
        self._overrunning: set[str] = set()

    def check(self) -> None:
        """Refuse what can never work on this node, before anything is leased."""
        self.refresh_node()
        if (node := self._node) is None:
            return
        sizes = sorted((card.memory_bytes for card in node.cards if card.undivided), reverse=True)
        for resource in self._resources:
            if resource.unit:
                check_unit(resource.unit, sizes[: resource.count], MAX_MESSAGE_BYTES)
        try:
            offerings = self._offerings()
        except HirselError:
            return
        all_healthy = all(card.healthy for card in node.cards)
        for resource in self._resources:
            name = resource.offering
            by_amount = name[0].isdigit() and "g." not in name
            if name not in offerings and not by_amount and resource.count and all_healthy:
                raise NotFound(f"there is no offering {quoted(name)}{did_you_mean(name, offerings)}")
            if name in offerings and offerings[name]["for_guests"]:
                raise BadRequest(f"{name} is {offerings[name]['gives']}, which only a guest can use")
        # Whole cards first, and then large before small, since a small slice can shut out a large one.
        self._resources.sort(
            key=lambda r: (
                r.count is None,
                offerings.get(r.offering, {}).get("kind") != "whole",
                -(offerings.get(r.offering, {}).get("memory_bytes") or 0),
            )
        )

    def _offerings(self) -> dict[str, dict[str, Any]]:
        listed = self._pool.request("GET", "/v1/offerings", None, _REQUEST_TIMEOUT)["offerings"]
        return {each["name"]: each for each in listed}

    def _note_caps(self) -> None:
        """Learn which offerings have a cap now. That matters only while a slot is sick."""
        inventory = self._store.inventory
        if any(slot.problem for slot in inventory.slots.values()):
            capped = {name for name, each in self._offerings().items() if each.get("cap") is not None}
            with self._store.changed:
                inventory.capped = {each.key for each in self._resources if each.offering in capped}

    def round(self) -> None:
        self.refresh_node()
        self._refresh_pods()
        if self._node is None:
            return
        try:
            self._sync_leases(self._node, self._use())
        except HirselError as error:
            self._tell("pool", f"{str(error).splitlines()[0]}; what is leased is still served")
        else:
            self._tell("pool", None)

    def refresh_node(self, timeout: float = _REQUEST_TIMEOUT) -> None:
        try:
            answer = ask(own_endpoint(self._home), "GET", "/v1/own-node", None, timeout)
        except HirselError:
            self._tell("agent", "this node's agent does not answer, so the cards' health is as last seen")
            return
        self._node = msgspec.convert(answer, OwnNode)
        self._tell("agent", None)
        self._set_slots(list(self._store.inventory.slots.values()))

    def _refresh_pods(self) -> None:
        asked_at = time.monotonic()
        try:
            self._holders, complete = self._pods.holders(self._store.inventory.names())
        except HirselError as error:
            self._tell("pods", str(error))
            return
        self._tell("pods", None)
        listed = ((each.resource, id) for each in self._holders for id in each.ids)
        recorded = recorded_ids(self._pods.plugin_dir)
        with self._store.changing() as inventory:
            inventory.note_holders(listed, recorded or (), complete or recorded is not None, asked_at)

    def _use(self) -> list[PodUse]:
        marked = marked_processes(self._node.cards if self._node else ())
        with self._store.changed:
            found = list(uses(self._store.inventory, self._holders, marked))
        over = {use.pod: use.overrun for use in found if use.overrun}
        for pod in self._overrunning ^ over.keys():
            self._tell(f"pod {pod}", f"pod {pod} {over[pod]}" if pod in over else None)
        self._overrunning = set(over)
        return found

    def _sync_leases(self, node: OwnNode, use: list[PodUse]) -> None:
        body = {"pods": msgspec.to_builtins(use)}
        answer = self._pool.request("POST", f"/v1/nodes/{node.name}/pods", body, _REQUEST_TIMEOUT)
        self._note_drain(answer.get("drained"))
        self._note_caps()
        every = [(slot, lease["state"]) for lease in answer["leases"] if (slot := slot_of(lease))]
        slots = [slot for slot, state in every if state == "held"]
        self._set_slots(slots)
        with self._store.changing() as inventory:
            unused = inventory.take_back(time.monotonic())
        for slot in unused:
            self._pool.release(slot.lease, force=True)
            self._tell(slot.lease, f"gave {slot.stem} of {slot.resource} back to the pool")
        known = [slot for slot, _ in every if slot.lease not in {each.lease for each in unused}]
        for resource in () if inventory.drained else self._resources:
            self._top_up(node, resource, known)

    def _note_drain(self, drained: str | None) -> None:
        with self._store.changing() as inventory:
            before, inventory.drained = inventory.drained, drained
        if drained or before:
            self._tell("drain", f"{drained}, so no new pod gets a slot" if drained else "the drain has ended")

    def _top_up(self, node: OwnNode, resource: Resource, known: Sequence[Slot]) -> None:
        """Lease what the resource lacks. A sick slot becomes surplus once its replacement is there."""
        with self._store.changed:
            inventory = self._store.inventory
            going = {slot.lease for slot in inventory.slots.values() if inventory.needs_replacing(slot)}
        have = sum(slot.key == resource.key and slot.lease not in going for slot in known)
        taken = {slot.number for slot in known if slot.resource == resource.name}
        for number in (number for number in itertools.count() if number not in taken):
            if resource.count is not None and have >= resource.count:
                self._tell(resource.name, None)
                return
            token = token_for(node.id, resource, number)
            asked = {"holder": resource.name, "kind": "kubernetes", "node": node.name, "token": token}
            try:
                lease = self._pool.lease(resource.offering, wanted=resource.count or MAX_LOANS, **asked)
            except (Conflict, NotFound) as error:
                short = (
                    f"{resource.name} has {have} of {resource.count or 'all'}, and waits for more: {error}"
                )
                self._tell(resource.name, short if resource.count or not have else None)
                return
            have += 1
            if slot := slot_of(lease):
                self.refresh_node()  # which knows the new instance
                self._set_slots([*self._store.inventory.slots.values(), slot], fresh=slot.lease)

    def _set_slots(self, slots: list[Slot], fresh: str = "") -> None:
        assert self._node is not None
        found = [as_found(slot, self._node.cards) for slot in slots]
        if self._cdi:
            found = self._cdi.described(found)
            self._tell("cdi", next((f"{x.resource} waits: {x.unlisted}" for x in found if x.unlisted), None))
        with self._store.changing() as inventory:
            inventory.set_slots(found, {fresh}, time.monotonic())
