"""One pass over the queue: start what fits, and keep room for the first that does not."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from hirsel.model import indices
from hirsel.model.records import Attempt, Exit, Place, Rank, Task
from hirsel.model.spec import Needs
from hirsel.scheduling.ledger import NodeLedger
from hirsel.scheduling.offerings import within_cap
from hirsel.scheduling.orders import order_start
from hirsel.scheduling.placement import only_gpu, place
from hirsel.scheduling.preparation import prepare, take_prepared
from hirsel.scheduling.queue import turn_of
from hirsel.scheduling.reservation import Reservation
from hirsel.scheduling.state import Grant, OpenJob, PoolState
from hirsel.scheduling.term import too_late

AHEAD_SECONDS = 0.06
"""How much work is queued at a keeper, so that short tasks need not wait for the controller."""
MOST_AHEAD = 64


def dispatch(state: PoolState) -> None:
    earlier, state.reservations = state.reservations, []
    for entry, places in take_prepared(state) if state.preparations else ():
        _start(state, entry, places)
    capped = state.capped = set()
    if state.closing or state.term.paused:
        return
    stuck: set[Needs] = set()
    cards_wanted = cpus_wanted = False
    for job_id in state.queue.in_turn(stuck):
        entry = state.jobs[job_id]
        if too_late(state, entry.job.spec):  # it is lined up again if it, or the allocation, changes
            state.queue.discard(job_id)
            continue
        needs = entry.job.spec.needs
        # A gang that waits for its offering's cap is not passed by lone ranks that would keep it full.
        if capped and needs.gpu and needs.gpu.offering in capped and not needs.gpu_optional:
            stuck.add(needs)
            continue
        blocked = _start_what_fits(state, entry)
        # Tasks sent ahead keep their places from whoever is next, so only while nobody is due them.
        if not cpus_wanted and not (cards_wanted and needs.gpu):
            _send_ahead(state, entry)
        if not blocked:
            continue
        stuck.add(needs)
        nodes = state.candidates(needs)
        if needs.gpu and not needs.gpu_optional and within_cap(state, needs) is None:
            capped.add(needs.gpu.offering)
            cards_wanted = True
        elif reservation := _reservation_for(state, entry, nodes, earlier):
            cpus_wanted |= reservation.keeps_cpus
            cards_wanted |= needs.gpu is not None
            rivals = (other for other in state.reservations if _are_rivals(state, other, reservation))
            if not any(node.id in other.places for other in rivals for node in nodes):
                state.reservations.append(reservation)


def _are_rivals(state: PoolState, first: Reservation, second: Reservation) -> bool:
    """A job that waits for other cards, as of another model, must not leave the second to starve."""
    if _kind(first.needs) != _kind(second.needs):
        return False
    if not (gpu := first.needs.gpu) or (
        gpu == second.needs.gpu and first.needs.models == second.needs.models
    ):
        return True
    for node, places in second.places.items():
        usable = {room.card.uuid for room in state.nodes[node].room_ever().usable(first.needs, gpu)}
        if not places[0].leases or any(x.card_uuid in usable for one in places for x in one.leases):
            return True
    return False


def _kind(needs: Needs) -> tuple[bool, bool]:
    """On the nodes that a job may use, room is kept only for the first of its kind: more would idle them.

    Jobs that need several places at once are a kind of their own, or a long sweep that waits for some
    other node would leave them to starve.
    """
    several = needs.ranks > 1 or needs.each_node or (needs.gpu is not None and needs.gpu.cards > 1)
    return _needs_cards(needs), several


def _needs_cards(needs: Needs) -> bool:
    return needs.gpu is not None and not needs.gpu_optional


def _start_what_fits(state: PoolState, entry: OpenJob) -> bool:
    """Start tasks until none is left or allowed, or return True because the next has no room."""
    job = entry.job
    while entry.wants_places and not entry.throttled:
        needs = within_cap(state, job.spec.needs)
        places = needs and state.packer.place(needs, state.limited_rooms(turn_of(job)))
        if not places:
            return True
        if not prepare(state, entry, places):
            _start(state, entry, places)
    return False


def _start(state: PoolState, entry: OpenJob, places: Sequence[Place]) -> None:
    job = entry.job
    grant = Grant(state.last_ticket + 1, places, job.spec.needs)
    state.open_grant(entry, grant)
    job.nodes.update(place.node for place in places)
    order_start(state, job, [_give(state, entry, grant, ahead=False)])
    state.save_job(entry)


def _send_ahead(state: PoolState, entry: OpenJob) -> None:
    spec = entry.job.spec
    # After a crash nobody knows whether a task sent ahead had begun, which --no-requeue cannot bear.
    if entry.pace is None or not spec.requeue or not entry.has_tasks_to_give:
        return
    if spec.max_parallel is not None and len(entry.grants) > spec.max_parallel:
        return
    waiting = entry.job.unfinished - len(entry.live)
    depth = min(MOST_AHEAD, int(AHEAD_SECONDS / max(entry.pace, 1e-4)), waiting // max(1, len(entry.grants)))
    for grant in entry.grants.values():
        if len(grant.tickets) > (depth + 1) // 2 or not _takes_more(state, grant, spec.needs):
            continue
        tasks: list[Task] = []
        while len(grant.tickets) <= depth and entry.has_tasks_to_give:
            tasks.append(_give(state, entry, grant, ahead=True))
        if tasks:
            order_start(state, entry.job, tasks)
            state.save_job(entry)


def _takes_more(state: PoolState, grant: Grant, needs: Needs) -> bool:
    if grant.needs != needs or needs.widest > 1 or needs.each_node:
        return False
    node, leases = state.nodes[grant.places[0].node], grant.places[0].leases
    if node.obstacle or (needs.gpu and not leases):
        return False
    room = node.room_now()
    if room.millicpus < 0 or room.memory_bytes < 0:  # the node has come back with less to offer
        return False
    if not leases:
        return True
    sound = {uuid for account in node.accounts() for uuid in account.sound_slices()}
    return all(lease.uuid in sound for lease in leases)


def _give(state: PoolState, entry: OpenJob, grant: Grant, ahead: bool) -> Task:
    job = entry.job
    if entry.again:
        _, task = entry.again.popitem(0)
    else:
        task = Task(job=job.id, index=job.fresh[0][0])
        indices.remove(job.fresh, task.index)
    state.last_ticket += 1
    attempt = Attempt(
        number=len(task.attempts) + 1,
        ticket=state.last_ticket,
        grant=grant.id,
        ranks=[Rank(place=place, keeper=state.nodes[place.node].keeper or "") for place in grant.places],
        ahead=ahead,
        released=len(grant.places) == 1 or job.spec.launcher,
    )
    for rank in attempt.ranks[1:] if job.spec.launcher else ():
        rank.vacant, rank.exit = True, Exit(at=state.now, code=0)
    task.attempts.append(attempt)
    state.track(entry, task)
    state.save_task(task)
    return task


def _reservation_for(
    state: PoolState, entry: OpenJob, nodes: list[NodeLedger], earlier: list[Reservation]
) -> Reservation | None:
    """`None` if the job waits for something other than the pool's own jobs."""
    job, needs, turn = entry.job, entry.job.spec.needs, turn_of(entry.job)
    drained = [node.room_drained() for node in nodes]
    # Room that moved from pass to pass would never empty.
    reservation = next((r for r in earlier if (r.job, r.turn, r.needs) == (job.id, turn, needs)), None)
    moved = reservation is not None and needs.each_node and len(reservation.places) != len(nodes)
    if reservation is None or moved or not reservation.still_fits(drained):
        if (places := place(replace(needs, most_ranks=None), drained)) is None:
            return None
        by_node: dict[str, list[Place]] = {}
        for one in places:
            by_node.setdefault(one.node, []).append(one)
        reservation = Reservation(job.id, turn, needs, by_node)
    reservation.keeps_cpus = (
        not _needs_cards(needs) or place(only_gpu(needs), state.rooms_for(nodes, turn)) is not None
    )
    return reservation
