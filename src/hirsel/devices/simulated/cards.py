"""This module makes and changes a simulated card, under the rules of the real ones. It does no I/O."""

from __future__ import annotations

import uuid

from msgspec.structs import replace

from hirsel.devices.changes import Change, MakeInstance, MakeVgpu, RemoveInstance
from hirsel.devices.monitor import Trouble
from hirsel.devices.simulated.models import MODELS
from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.partitions import Cut, MigInstance, Vgpu
from hirsel.model.units import MIB


def new_card(model: str, mode: str, position: int, seed: str) -> Card:
    facts = MODELS[model]
    card = Card(
        uuid=f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'hirsel/{seed}/{position}/{model}')}",
        model=model.upper(),
        memory_bytes=(facts.total_mib - facts.reserved_mib) * MIB,
        total_bytes=facts.total_mib * MIB,
        used_bytes=0,
        utilization=0,
        simulated=True,
    )
    if mode == "mig":  # its largest instance may hold what the driver otherwise keeps
        largest = max(card.memory_bytes, *(profile.memory_bytes for profile in facts.mig_profiles))
        return replace(card, mig_mode=True, mig_profiles=facts.mig_profiles, memory_bytes=largest)
    if mode == "vgpu":
        card = replace(card, for_guests="mdev", vgpu_types=facts.vgpu_types)
        return with_slices(replace(card, memory_bytes=facts.vgpu_types[-1].memory_bytes or 0), (), ())
    return card


def with_slices(card: Card, cuts: tuple[Cut, ...], vgpus: tuple[Vgpu, ...]) -> Card:
    instances = tuple(
        MigInstance(
            f"MIG-{uuid.uuid5(uuid.NAMESPACE_OID, f'{card.uuid}/{cut.profile}/{cut.start}')}",
            cut.profile,
            profile.memory_bytes,
            cut.start,
        )
        for cut in cuts
        if (profile := card.profile(cut.profile))
    )
    types = tuple(
        replace(
            kind, available=((kind.max_instances or 0) - len(vgpus)) * all(v.type == kind.id for v in vgpus)
        )
        for kind in card.vgpu_types
    )
    return replace(card, cuts=cuts, instances=instances, vgpus=vgpus, vgpu_types=types)


def changed(card: Card, change: Change) -> Card:
    cuts, vgpus = card.cuts, card.vgpus
    if isinstance(change, MakeInstance):
        cut, profile = change.cut, card.profile(change.cut.profile)
        if profile is None or cut.start not in profile.starts or any(map(cut.clashes, cuts)):
            raise Trouble(f"cannot make a {cut.profile} at slice {cut.start}: the card has no room for it")
        cuts = tuple(sorted((*cuts, profile.at(cut.start)), key=lambda each: each.start))
    elif isinstance(change, RemoveInstance):
        cuts = tuple(cut for cut in cuts if cut.start != change.cut.start)
    elif isinstance(change, MakeVgpu):
        if (kind := card.vgpu_type(change.vgpu.type)) is None or not kind.available:
            raise Trouble(f"cannot make a vGPU of {change.vgpu.type}: the card is full")
        vgpus = (*vgpus, change.vgpu)
    else:
        vgpus = tuple(vgpu for vgpu in vgpus if vgpu.device != change.vgpu.device)
    return with_slices(card, cuts, vgpus)
