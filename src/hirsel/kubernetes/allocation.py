"""This module says what a list of ids gives a container, from the ids alone: no pod is ever guessed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from hirsel.config.kubernetes import KubernetesSettings
from hirsel.devices import nvidia
from hirsel.kubernetes.inventory import Inventory
from hirsel.kubernetes.slots import Slice, Slot
from hirsel.model.errors import BadRequest, Conflict
from hirsel.model.gpus.memory_caps import caps_for
from hirsel.model.text import quoted
from hirsel.model.units import MIB, format_size

MARK = "HIRSEL_ALLOCATION"
"""This variable names a container's resource and one of its ids, to tell its processes on a card by."""


def slots_of(inventory: Inventory, resource: str, ids: Sequence[str]) -> dict[Slot, int]:
    """Count how many of these ids lie in each slot."""
    if not ids:
        raise BadRequest(f"the list of ids of {resource} is empty")
    if len(set(ids)) < len(ids):
        raise BadRequest(f"the id {quoted(Counter(ids).most_common(1)[0][0])} of {resource} is repeated")
    try:
        counts = Counter(map(inventory.by_id(resource).__getitem__, ids))
    except KeyError as error:
        raise BadRequest(f"{quoted(error.args[0])} is not an id of {resource}") from None
    return {inventory.slots[name]: counts[name] for name in sorted(counts)}


def prefer(
    inventory: Inventory, resource: str, available: list[str], required: list[str], size: int
) -> list[str]:
    """Choose ids that are all on one card if they can be, and then on the fullest that holds them."""
    free: Counter[str] = Counter()
    for slot, count in slots_of(inventory, resource, available).items():
        free[slot.slices[0].card_uuid] += count
    begun = (
        {slot.slices[0].card_uuid for slot in slots_of(inventory, resource, required)} if required else set()
    )
    chosen, taken, by_id = list(required), set(required), inventory.by_id(resource)
    cards = sorted(free, key=lambda c: (c not in begun, free[c] < size, abs(free[c] - size), c))
    for card in cards:
        names = {name for name, slot in inventory.slots.items() if slot.slices[0].card_uuid == card}
        there = (id for id in available if by_id[id] in names and id not in taken)
        chosen += islice(there, max(0, size - len(chosen)))
    if len(chosen) != size or size < 1:
        raise BadRequest(f"{size} ids of {resource} cannot be chosen from those given")
    return chosen


def check_usable(inventory: Inventory, slots: Sequence[Slot], replied: bool = False) -> None:
    """Raise unless the slots can be given. `replied` is for a container about to start on the last reply."""
    for slot in slots:
        if problem := slot.problem if replied else inventory.why_withheld(slot):
            raise Conflict(f"this node cannot give {slot.resource} now: {problem}")
        if inventory.has_changed(slot) if replied else inventory.is_stale(slot):
            raise Conflict(
                f"the MIG instance behind {slot.resource} was made again, as after a reboot, "
                "and has a new UUID; delete the pod that holds it, and create it again"
            )


def check_one_card(counts: dict[Slot, int]) -> None:
    if len(counts) > 1 and (unit := max(slot.unit for slot in counts)):
        resource, asked = next(iter(counts)).resource, sum(counts.values())
        raise Conflict(
            f"no one card that this pod can use has {asked} units ({format_size(asked * unit * MIB)}) "
            f"of {resource} free, though several do together; ask for {max(counts.values())} or fewer, "
            "ask for a whole card, or create the pod again when others have ended; "
            "an init container chooses the card, so it should ask for as much as the largest container"
        )


def slices_of(counts: dict[Slot, int]) -> list[Slice]:
    """Return one slice for each device. Shares of the same card add up."""
    slices: dict[str, Slice] = {}
    for slot, count in counts.items():
        for each in slot.slices:
            if slot.unit:
                each = replace(each, kind="share", memory_bytes=count * slot.unit * MIB)
            earlier = slices[each.uuid].memory_bytes if each.uuid in slices else 0
            slices[each.uuid] = replace(each, memory_bytes=earlier + each.memory_bytes)
    return list(slices.values())


def container_response(
    resource: str, ids: Sequence[str], slices: list[Slice], settings: KubernetesSettings
) -> dict[str, list[dict[str, str]]]:
    """Return the variables, device files and CDI names that give a container these slices."""
    vendor = slices[0].binding.vendor if slices[0].binding else nvidia.NVIDIA
    # An image may ask for all of NVIDIA's cards, so they are hidden from a container that has none.
    variables = nvidia.NVIDIA.showing(())
    names = {x.uuid: f"{x.cdi_kind or settings.nodes_cdi_kind}={x.uuid}" for x in slices if x.binding is None}
    if names:
        shares = [
            caps_for(x.memory_bytes, x.card_bytes) for x in slices if x.kind == "share" and x.card_bytes
        ]
        caps = min(shares, key=lambda each: each.fraction, default=None)  # one cap holds for every card
        # NVIDIA's runtime takes a bare UUID to be of its default kind.
        visible = ",".join(names.values() if settings.cdi_kind else names)
        variables = nvidia.container_variables(visible, caps, settings.torch_cap)
    bound = [(x.binding, x.binding.id_of(x.uuid, x.kind)) for x in slices if x.binding]
    for binding, _ in bound:
        variables |= binding.vendor.showing([id for other, id in bound if other.vendor == binding.vendor])
    variables |= {
        "HIRSEL_GPU_UUIDS": ",".join(each.uuid for each in slices),
        "HIRSEL_GPU_MEMORY": ",".join(str(each.memory_bytes) for each in slices),
        "HIRSEL_DEVICE": "cpu" if slices[0].simulated else vendor.device(0),
        MARK: f"{resource} {min(ids)}",
    }
    files = dict.fromkeys(path for binding, _ in bound for path in binding.device_files)
    return {
        "envs": [{"key": key, "value": value} for key, value in variables.items()],
        "devices": [{"container_path": path, "host_path": path, "permissions": "rw"} for path in files],
        "cdi_devices": [{"name": name} for name in names.values() if settings.cdi],
    }
