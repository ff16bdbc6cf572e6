"""These functions decide from a node's status what the self-test may ask for. They do no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from hirsel.model.jobs.spec import MILLION, WHOLE_CARD_OFFERING
from hirsel.model.units import MIB, format_size
from hirsel.scheduling.resources.capacity import is_model
from hirsel.selftest.results import View

CPUS_PER_RANK = 0.001
"""The least that a rank can ask for, so that the self-test fits on a busy node."""
IDLE_DRIFT = 64 * MIB
"""The memory in use on an idle card, as by a desktop, may rise by this much while it stays idle."""
_MOST_INSTANCES = 7
"""This many MIG instances of one profile are checked, which is as many as one card holds."""


class SharePlan(NamedTuple):
    """A plan steers a share to a free card. Both sizes are in bytes.

    The pool packs a small share onto the fullest card that has room, which may be someone else's. So an idle
    job first leases `filler`, which only a free card has room for, and the share then fits beside it exactly.
    The filler also keeps other jobs off the memory that an overrun takes.
    """

    filler: int
    share: int


def why_no_job_starts(node: View, ranks: int = 1) -> str | None:
    if node["reason"]:
        return f"node {node['name']} takes no job, as {node['reason']}"
    if round((node["cpus"] - node["leased_cpus"]) / CPUS_PER_RANK) < ranks:
        return f"every CPU of node {node['name']} is leased"
    return None


def real_cards(node: View) -> list[View]:
    """Return the cards that CUDA can use."""
    return [card for card in node["gpus"] if not card["simulated"] and not card["for_guests"]]


def may_cut(node: View) -> bool:
    """Say whether the node's agent can make MIG instances. Only such an agent knows where they start."""
    return any(
        any(instance["start"] is not None for instance in card["mig_instances"])
        or (not card["mig_instances"] and card["free_bytes"] > 0)
        for card in real_cards(node)
        if card["mig_mode"]
    )


def existing_devices(node: View) -> list[str]:
    """Return the UUIDs of the node's MIG instances, and of its cards that are not in MIG mode."""
    return [
        device["uuid"]
        for card in real_cards(node)
        for device in (card["mig_instances"] if card["mig_mode"] else [card])
    ]


def free_count(status: View, node: View, offering: str) -> int:
    """Return how many slices of an offering the node could give out now."""
    return sum(
        each["max"] - each["used"]
        for view in status["offerings"]
        if view["name"] == offering
        for each in view["nodes"]
        if each["name"] == node["name"]
    )


def free_requests(status: View, node: View, with_instances: bool) -> list[str]:
    """Return one value of `--gpu` for each free card, and for each free MIG instance that exists."""
    cards = real_cards(node)
    whole = sum(not card["mig_mode"] for card in cards)
    requests = ["1"] * min(whole, free_count(status, node, WHOLE_CARD_OFFERING))
    profiles = Counter(each["profile"] for card in cards for each in card["mig_instances"] if with_instances)
    for profile, count in profiles.items():
        requests += [profile] * min(count, free_count(status, node, profile), _MOST_INSTANCES)
    return requests


def why_unused(card: View, may_cut: bool) -> str:
    """Say why the self-test ran no job on this card."""
    if card["simulated"]:
        return "it is simulated, so jobs on it run on the CPU"
    if card["for_guests"]:
        return "it serves guests, and runs no CUDA on this machine"
    if card["problem"]:
        return f"it is unhealthy: {card['problem']}"
    if card["mig_mode"] and not card["mig_instances"]:
        return "it is in MIG mode with no instance, and the self-test makes none"
    if card["mig_mode"] and may_cut:
        return (
            "the running pool might make a new MIG instance for a job, which the self-test must not cause; "
            "with --config, it checks the existing instances in a temporary pool"
        )
    if card["leased_bytes"]:
        return f"it is not free: {format_size(card['leased_bytes'])} of it is leased"
    if used := card["foreign_bytes"] + card["excess_bytes"]:
        return f"it is not free: {format_size(used)} of it is used outside this pool's leases"
    return "the pool did not give it out"


def plan_share(node: View, card: View, free: Collection[str], wanted: int, least: int) -> SharePlan | None:
    """Plan a share of `least` to `wanted` bytes on `card` or a card like it, whose UUID is among `free`."""
    rivals = (
        other["free_bytes"]
        for other in _cards_like(node, card)
        if other["uuid"] not in free and not other["mig_mode"]
    )
    available = card["free_bytes"] - (IDLE_DRIFT if card["foreign_bytes"] else 0)
    filler = max(available - wanted, max(rivals, default=0) + MIB)
    return SharePlan(filler, available - filler) if available - filler >= least else None


def share_request(node: View, card: View, size: int) -> dict[str, str]:
    """Return the job options for a share of about `size` bytes on `card` or a card like it.

    The pool may meet a size with a MIG instance, and even make one. It never meets a fraction so, but a
    fraction is less exact, and so is used only where such a card is in MIG mode.
    """
    gpu = f"{size // MIB}MiB"
    if any(other["mig_mode"] for other in _cards_like(node, card)):
        gpu = f"{min(max(size * MILLION // card['memory_bytes'], 1000), MILLION - 1) / MILLION:.6f}"
    return {"gpu": gpu, "gpu_model": card["model"]}


def _cards_like(node: View, card: View) -> list[View]:
    """Return the cards that `--gpu-model` admits when it is given this card's model."""
    return [other for other in node["gpus"] if is_model(other["model"], (card["model"],))]
