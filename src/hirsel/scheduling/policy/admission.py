"""Admission refuses a job that could never start in this pool, and says why in plain words."""

from __future__ import annotations

import re
from collections.abc import Sequence
from operator import itemgetter

from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.gpus.monitor_settings import HIDDEN_BY_VARIABLE
from hirsel.model.gpus.partitions import MigInstance
from hirsel.model.images import HOW_TO_GET_A_RUNTIME
from hirsel.model.jobs.spec import GpuRequest, ResourceRequest
from hirsel.model.mpi import how_to_get_prrte
from hirsel.model.text import counted, first_of, quoted
from hirsel.model.units import format_apart, format_cpus, format_size
from hirsel.scheduling.placement.fit import only_gpu, place, without_gpu
from hirsel.scheduling.resources.capacity import (
    Capacity,
    CardCapacity,
    allows,
    is_model,
    model_words,
    most_of_one_vendor,
)
from hirsel.scheduling.resources.feasibility import is_wanted
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolState


def refuse_the_impossible(state: PoolState, needs: ResourceRequest) -> None:
    """Raise unless the job would fit in this pool with every node up and every card free."""
    _check_cap(state, needs)
    if state.term.paused or (not needs.container and state.packer.admits_ever(needs)):
        return
    members = state.members()
    nodes = [node for node in members if is_wanted(node, needs)]
    _check_nodes(needs, members, nodes)
    try:
        _check_fit(needs, nodes)
    except BadRequest as refusal:
        if (hidden := hidden_cards(nodes)) and _lacks_cards(needs, nodes):
            raise BadRequest(f"{refusal}\n{hidden}") from None
        if needs.exclude:
            raise BadRequest(f"{refusal}\nThat is without the nodes of --exclude.") from None
        raise


def _lacks_cards(needs: ResourceRequest, nodes: list[NodeLedger]) -> bool:
    required = needs.gpu is not None and not needs.gpu_optional
    return required and place(only_gpu(needs), [node.total() for node in nodes]) is None


def hidden_cards(nodes: list[NodeLedger]) -> str | None:
    """Say which cards CUDA_VISIBLE_DEVICES hid from these nodes when they started, if it hid any."""
    notes = []
    for node in nodes:
        reasons = [each.text.partition(HIDDEN_BY_VARIABLE) for each in node.findings]
        if values := [value for _, found, value in reasons if found]:
            hid = counted(len(values), "card")
            notes.append(f"on {node.name} with CUDA_VISIBLE_DEVICES={values[0]}, which hides {hid}")
    if not notes:
        return None
    return (
        f"Hirsel was started {first_of(notes, 3)}. "
        "To offer every card, unset it and run `hirsel down --keep-jobs && hirsel up` there."
    )


def _check_fit(needs: ResourceRequest, nodes: list[NodeLedger]) -> None:
    if needs.each_node:
        nodes = [node for node in nodes if node.in_service] or nodes
    capacities = [node.total() for node in nodes]
    if place(needs, capacities) is not None:
        if lack := lack_of_prrte(needs, nodes) or lack_of_runtime(needs, nodes):
            raise BadRequest(lack)
        return
    if needs.gpu_optional:
        needs = without_gpu(needs)
    short = [capacity.info.name for capacity in capacities if not capacity.ranks_that_fit(needs)]
    if needs.each_node and len(short) < len(capacities):
        raise BadRequest(
            f"--each-node cannot be met: {short[0]} can never hold {one_rank(needs)}\n"
            "Choose nodes with --on, or let ranks do without a GPU with --device-policy cuda-preferred."
        )
    if needs.gpu:
        _check_gpu(needs, needs.gpu, nodes, capacities)
    largest = max(capacities, key=lambda capacity: capacity.millicpus)
    if needs.millicpus > largest.millicpus:
        raise BadRequest(
            f"no node can ever hold {format_cpus(needs.millicpus)}; "
            f"the largest has {format_cpus(largest.millicpus)} ({largest.info.name})"
        )
    largest = max(capacities, key=lambda capacity: capacity.memory_bytes)
    if needs.memory_bytes > largest.memory_bytes:
        asked, most = format_apart(needs.memory_bytes, largest.memory_bytes)
        raise BadRequest(
            f"no node can ever hold {asked} of RAM; the largest has {most} ({largest.info.name})"
        )
    if needs.nodes and needs.nodes > len(capacities):
        choice = counted(len(capacities), "node")
        raise BadRequest(f"--nodes {needs.nodes} can never be met; it has only {choice} to choose from")
    if not any(capacity.ranks_that_fit(needs) for capacity in capacities):
        raise BadRequest(f"no one node can ever hold {one_rank(needs)}")
    sharing = needs.gpu and not needs.gpu.whole and not needs.share_cards
    raise BadRequest(
        f"the pool can never hold {gang_in_words(needs)}; "
        f"it has room for {most_ranks(needs, capacities)} at most"
        + ("\nEach rank gets a card of its own, unless you pass --share-cards." if sharing else "")
    )


def _check_cap(state: PoolState, needs: ResourceRequest) -> None:
    offering = state.offerings.get(needs.gpu.offering or "") if needs.gpu else None
    if offering and offering.cap is not None and needs.ranks > offering.cap and not needs.gpu_optional:
        raise BadRequest(
            f"the offering {offering.name} has a cap of {offering.cap}, "
            f"so it can never serve {counted(needs.ranks, 'rank')}"
        )


def lack_of_prrte(needs: ResourceRequest, nodes: list[NodeLedger]) -> str | None:
    lacking = [node.record.info for node in nodes if not node.record.info.prrte]
    if not needs.needs_dvm or not lacking:
        return None
    able = [node.total() for node in nodes if node.record.info.prrte]
    if not needs.each_node and place(needs, able) is not None:
        return None
    names = first_of([info.name for info in lacking], 5)
    where = f"on {lacking[0].name}, and likewise on the others, " if len(lacking) > 1 else ""
    advice = how_to_get_prrte(lacking[0].installs_prrte)
    return f"--mpi needs PRRTE, which is missing on {names}; {where}{advice}"


def lack_of_runtime(needs: ResourceRequest, nodes: list[NodeLedger]) -> str | None:
    if not needs.container:
        return None
    lacking = [node.name for node in nodes if not node.record.info.container_runtime]
    able = [node.total() for node in nodes if node.record.info.container_runtime]
    if not lacking or (not needs.each_node and place(needs, able) is not None):
        return None
    names = first_of(lacking, 5)
    return f"--image needs a container runtime, which is missing on {names}; {HOW_TO_GET_A_RUNTIME}"


def _check_nodes(needs: ResourceRequest, members: list[NodeLedger], allowed: list[NodeLedger]) -> None:
    if needs.on:
        _check_terms("--on", needs.on, members)
    if not allowed:
        if needs.exclude:
            raise BadRequest(f"{_choice(needs)} leaves no node")
        raise BadRequest(f"no node matches all of {_choice(needs)}" if needs.on else "the pool has no nodes")


def refuse_unknown_exclusions(state: PoolState, needs: ResourceRequest) -> None:
    """Raise if `--exclude` is misspelt. A node that has been removed may still be named."""
    if needs.exclude and not state.term.paused:
        _check_terms("--exclude", needs.exclude, list(state.nodes.values()))


def _check_terms(flag: str, terms: tuple[str, ...], nodes: list[NodeLedger]) -> None:
    infos = [node.record.info for node in nodes]
    known = {i.name for i in infos} | {f"{key}={value}" for i in infos for key, value in i.labels.items()}
    for term in terms:
        if term not in known:
            raise BadRequest(f"{flag} {quoted(term)} matches no node{did_you_mean(term, sorted(known))}")


def _choice(needs: ResourceRequest) -> str:
    flags = {"--on": needs.on, "--exclude": needs.exclude}
    return " ".join(f"{flag} {','.join(terms)}" for flag, terms in flags.items() if terms)


def _check_gpu(
    needs: ResourceRequest, gpu: GpuRequest, nodes: list[NodeLedger], capacities: list[Capacity]
) -> None:
    cards = [(card, capacity) for capacity in capacities for card in capacity.kinds()]
    if not cards:
        where = f"no node that matches {_choice(needs)} has a" if _choice(needs) else "this pool has no"
        others = {
            "MIG mode" if c.for_guests is None else "guests' use" for n in nodes for c in n.record.cards
        }
        outside = f" outside {' and '.join(sorted(others))}" if others else ""
        raise BadRequest(
            f"the job needs a GPU, but {where} GPU{outside}\n"
            "`hirsel doctor` says why. To fall back to the CPU, pass --device-policy cuda-preferred."
        )
    models = sorted({card.card.model for card, _ in cards})
    cards = [(card, capacity) for card, capacity in cards if is_model(card.card.model, needs.models)]
    if not cards:
        near = did_you_mean(needs.models[0], {word for model in models for word in model_words(model)})
        raise BadRequest(
            f"no card is of the model {quoted(','.join(needs.models))}{near if '?' in near else ''}\n"
            f"There are: {', '.join(models)}."
        )
    if not (cards := [(card, capacity) for card, capacity in cards if allows(needs, card.card)]):
        raise BadRequest(
            f"the offering {gpu.offering} allows only {', '.join(gpu.models)}, and there is none for the job"
        )
    if not (able := [(card, capacity) for card, capacity in cards if card.could_serve(gpu)]):
        raise BadRequest(_in_the_way(gpu, nodes) or _wrong_kind(gpu, [card for card, _ in cards]))
    card, capacity = max(able, key=lambda pair: pair[0].memory_bytes)
    if gpu.memory_bytes and gpu.memory_bytes > card.memory_bytes:
        several = -(-gpu.memory_bytes // card.memory_bytes)
        advice = "For a whole card, ask for --gpu 1."
        if gpu.memory_bytes > card.card.total_bytes * 1.1 and several <= most_of_one_vendor(
            capacity.matching(needs)
        ):
            advice = f"For several cards, ask for --gpu {several}."
        asked = format_size(gpu.memory_bytes).replace(" ", "").replace("i", "")
        _, most = format_apart(gpu.memory_bytes, card.memory_bytes)
        raise BadRequest(
            f"no card can ever hold --gpu {asked}; "
            f"the largest is {most} ({card.card.model} on {capacity.info.name})\n{advice}"
        )
    counts = [
        (most_of_one_vendor(capacity.usable(needs, gpu)), capacity.info.name) for capacity in capacities
    ]
    most_cards, name = max(counts, key=itemgetter(0))
    if gpu.cards > most_cards and gpu.offering:
        raise BadRequest(f"no node can ever hold {gpu.describe()}, as the offering {gpu.offering} asks")
    if gpu.cards > most_cards:
        raise BadRequest(
            f"no node can ever hold --gpu {gpu.cards}; the largest has "
            f"{counted(most_cards, 'card')} ({name})\n"
            f"A bare number counts cards. For a share of one, add a unit, as in --gpu {gpu.cards}GB."
        )


def _in_the_way(gpu: GpuRequest, nodes: list[NodeLedger]) -> str | None:
    for node in nodes:
        for card in node.record.cards:
            possible = (MigInstance("", each.name, each.memory_bytes) for each in card.mig_profiles)
            if any(map(gpu.is_met_by, possible)) and not all(cut.ours for cut in card.cuts):
                return (
                    f"card {card.index} on {node.name} could hold {gpu.describe()}, but for instances that "
                    "Hirsel did not make\nTo let it rearrange them, name the card in [node] hand_over."
                )
    return None


def _wrong_kind(gpu: GpuRequest, cards: list[CardCapacity]) -> str:
    sizes = {card.instance.profile: card.memory_bytes for card in cards if card.instance}
    there = ", ".join(f"{name} ({format_size(sizes[name])})" for name in sorted(sizes, key=sizes.__getitem__))
    if not gpu.only_mig:
        return (
            f"the job needs {gpu.describe()}, but there are only MIG instances: {there}\n"
            f"Ask for one by its size or its profile, as in --gpu {max(sizes, key=sizes.__getitem__)}."
        )
    if sizes:
        return f"no node has {gpu.describe()}; there are: {there}{why_not_cut(gpu.profile or '')}"
    if gpu.profile is None:
        return (
            "--isolated needs a card in MIG mode, and there is none; a whole card, --gpu 1, is isolated too"
        )
    size = re.findall(r"[0-9]+gb", gpu.profile)[0].upper()
    return f"no node has a MIG instance; for a share of a card, ask for --gpu {size}"


def why_not_cut(profile: str) -> str:
    """Return a further line for a refusal, if the profile is that of a compute instance."""
    if not (match := re.fullmatch(r"[0-9]+c\.([0-9]+g\..+)", profile)):
        return ""
    return (
        f"\nHirsel makes no compute instances, since those of one {match[1]} share its memory. "
        f"Ask for {match[1]}, or make them with `nvidia-smi mig -cci`."
    )


def one_rank(needs: ResourceRequest) -> str:
    parts = [needs.gpu.describe()] if needs.gpu else []
    parts.append(format_cpus(needs.millicpus))
    if needs.memory_bytes:
        parts.append(f"{format_size(needs.memory_bytes)} of RAM")
    return " and ".join(parts)


def gang_in_words(needs: ResourceRequest) -> str:
    over = f" over {counted(needs.nodes, 'node')}" if needs.nodes else ""
    return f"{needs.ranks:,} ranks{over}, each with {one_rank(needs)}"


def most_ranks(needs: ResourceRequest, capacities: Sequence[Capacity]) -> int:
    counts = sorted((capacity.ranks_that_fit(needs) for capacity in capacities), reverse=True)
    if not needs.nodes:
        return sum(counts)
    each, extra = divmod(needs.ranks, needs.nodes)
    return sum(min(count, each + (at < extra)) for at, count in enumerate(counts[: needs.nodes]))
