"""This module lays a step's tasks out on the ranks of its job, beside the steps that already run."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hirsel.model.errors import BadRequest
from hirsel.model.records import Placement
from hirsel.model.steps import StepPart, StepRequest
from hirsel.model.text import counted


@dataclass(slots=True)
class _Free:
    """This is what no step has taken of one rank."""

    place: Placement
    cpus: int
    memory_bytes: int
    cards: list[int]


def lay_out(
    request: StepRequest, places: Sequence[Placement], taken: Iterable[StepPart]
) -> list[StepPart] | None:
    """Return the step's parts, or `None` if it must wait for others. Raise if the job can never hold it."""
    free = [_Free(place, _cpus(place), place.memory_bytes, [*range(len(place.leases))]) for place in places]
    if _fit(request, free) is None:
        raise BadRequest(_why_never(request, places))
    for part in () if request.overlap else taken:
        left = free[part.rank]
        left.cpus -= part.cpus
        left.memory_bytes -= part.memory_bytes
        left.cards = [card for card in left.cards if card not in part.cards]
    return _fit(request, free)


def _cpus(place: Placement) -> int:
    return max(1, place.millicpus // 1000)


def _fit(request: StepRequest, free: Sequence[_Free]) -> list[StepPart] | None:
    excluded, required = set(request.excluded), set(request.required)
    room = {rank: _room(request, left) for rank, left in enumerate(free) if rank not in excluded}
    even = -(-request.tasks // request.ranks)
    usable = (rank for rank in room if room[rank])
    best = sorted(usable, key=lambda rank: (rank not in required, -min(room[rank], even), rank))
    chosen = sorted(best[: request.ranks])
    if len(chosen) < request.ranks or not required.issubset(chosen) or request.tasks < request.ranks:
        return None
    tasks = _deal(request.tasks, [room[rank] for rank in chosen])
    gpus = _gpus(request, [free[rank] for rank in chosen], tasks) if tasks else None
    if tasks is None or gpus is None:
        return None
    parts = []
    for rank, count, cards in zip(chosen, tasks, gpus, strict=True):
        cpus = count * request.cpus_per_task if request.exact else _cpus(free[rank].place)
        memory = request.memory_bytes or cpus * request.memory_per_cpu
        parts.append(StepPart(rank, count, cpus, memory, tuple(free[rank].cards[:cards])))
    return parts


def _room(request: StepRequest, free: _Free) -> int:
    """Count the tasks that a rank can take."""
    counts_gpus = (request.gpus_per_task, request.gpus, request.total_gpus) != (None, None, None)
    least_gpus = request.gpus or int(bool(request.total_gpus)) if counts_gpus else len(free.place.leases)
    if len(free.cards) < least_gpus or not (request.exact or free.cpus == _cpus(free.place)):
        return 0
    limits = [request.tasks_per_rank or request.tasks]
    if request.cpus_per_task:
        limits.append(free.cpus // request.cpus_per_task)
    if request.gpus_per_task:
        limits.append(len(free.cards) // request.gpus_per_task)
    if free.place.memory_bytes:
        if request.memory_bytes > free.memory_bytes:
            return 0
        if request.exact and (each := request.memory_per_cpu * request.cpus_per_task):
            limits.append(free.memory_bytes // each)
    return max(0, min(limits))


def _gpus(request: StepRequest, free: Sequence[_Free], tasks: Sequence[int]) -> list[int] | None:
    if request.gpus_per_task is not None:
        return [count * request.gpus_per_task for count in tasks]
    if request.total_gpus is not None:
        return _deal(request.total_gpus, [len(left.cards) for left in free])
    return [len(left.cards) if request.gpus is None else request.gpus for left in free]


def _deal(total: int, room: Sequence[int]) -> list[int] | None:
    """Spread a count as evenly as the room allows, with any odd ones first."""
    if total > sum(room):
        return None
    counts = [0] * len(room)
    while total:
        for at in [at for at, most in enumerate(room) if counts[at] < most][:total]:
            counts[at] += 1
            total -= 1
    return counts


def _why_never(request: StepRequest, places: Sequence[Placement]) -> str:
    if request.ranks > len(places):
        return f"the step asks for {counted(request.ranks, 'node')}, and the job has {len(places)}"
    wanted = f"{counted(request.tasks, 'task')} on {counted(request.ranks, 'node')}"
    cpus, gpus = max(map(_cpus, places)), max(len(place.leases) for place in places)
    if request.tasks * request.cpus_per_task > cpus * request.ranks:
        return f"More processors requested than permitted: {wanted}, where the job has {cpus} a node"
    asked = max(request.tasks * (request.gpus_per_task or 0), request.ranks * (request.gpus or 0))
    if (asked := max(asked, request.total_gpus or 0)) > gpus * request.ranks:
        return (
            f"Invalid generic resource (gres) specification: {counted(asked, 'GPU')} for {wanted}, "
            f"where the job has {gpus} a node"
        )
    memory = max(request.memory_bytes, request.memory_per_cpu * request.cpus_per_task)
    if 0 < max(place.memory_bytes for place in places) < memory:
        return "Memory specification can not be satisfied: the step asks for more than the job has"
    return f"Requested node configuration is not available: what the job holds cannot take {wanted}"
