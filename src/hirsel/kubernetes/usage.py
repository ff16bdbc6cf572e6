"""This module finds the processes of each pod on its cards, and adds up the memory that they use."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from hirsel.kubernetes import allocation
from hirsel.kubernetes.inventory import Inventory
from hirsel.kubernetes.pods import Holder
from hirsel.model.gpus.cards import Card, GpuProcess
from hirsel.model.gpus.memory_caps import limit_bytes
from hirsel.model.pods import PodUse


def marked_processes(cards: Sequence[Card]) -> dict[tuple[str, str, str], list[GpuProcess]]:
    """Group pods' processes by the resource and id that their container was marked with, and by card."""
    found: dict[tuple[str, str, str], list[GpuProcess]] = {}
    start = f"{allocation.MARK}=".encode()
    for card in cards:
        for process in card.processes:
            with contextlib.suppress(OSError), open(f"/proc/{process.pid}/environ", "rb") as file:
                marks = [entry for entry in file.read().split(b"\0") if entry.startswith(start)]
                for mark in marks[:1]:
                    resource, _, id = mark[len(start) :].decode(errors="replace").partition(" ")
                    found.setdefault((resource, id, card.uuid), []).append(process)
    return found


def uses(
    inventory: Inventory, holders: Sequence[Holder], marked: dict[tuple[str, str, str], list[GpuProcess]]
) -> Iterator[PodUse]:
    for holder in holders:
        if not (ids := list(holder.ids & inventory.by_id(holder.resource).keys())):
            continue
        counts = allocation.slots_of(inventory, holder.resource, ids)
        slices = allocation.slices_of(counts)
        for card in dict.fromkeys(each.card_uuid for each in slices):
            processes = marked.get((holder.resource, min(holder.ids), card), [])
            sizes = [process.memory_bytes for process in processes if process.memory_bytes is not None]
            shares = [x for x in slices if x.card_uuid == card and x.kind == "share"]
            limits = [limit_bytes(x.memory_bytes, x.card_bytes) for x in shares if x.card_bytes]
            yield PodUse(
                namespace=holder.namespace,
                name=holder.name,
                container=holder.container,
                resource=holder.resource,
                card_uuid=card,
                leases=tuple(slot.lease for slot in counts if any(x.card_uuid == card for x in slot.slices)),
                memory_bytes=sum(each.memory_bytes for each in slices if each.card_uuid == card),
                used_bytes=sum(sizes) if sizes else None,
                pids=tuple(process.pid for process in processes),
                limit_bytes=sum(limits) or None,
            )
