"""One pass over the queue, in turn: start what fits, evict for what may, and keep room for the rest."""

from __future__ import annotations

import heapq
import math
from collections import Counter

from msgspec.structs import replace

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Job, Placement
from hirsel.scheduling.dispatch.launch import prefill, start
from hirsel.scheduling.dispatch.mig_setup import prepare, take_prepared
from hirsel.scheduling.dispatch.pool_deadline import too_late
from hirsel.scheduling.placement.fit import without_gpu
from hirsel.scheduling.policy import backfill, preemption
from hirsel.scheduling.policy.offerings import within_cap
from hirsel.scheduling.policy.priority import PreemptionClass, outranks, preemption_class_of, priority_key
from hirsel.scheduling.policy.quotas import is_beyond, least_load, on_larger_cards, over_quota
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.backfill_hold import BackfillHold, limited_capacities
from hirsel.scheduling.state.fair_share import Load, excess, load_of, total
from hirsel.scheduling.state.pool_state import OpenJob, PoolState

_MOST_EVICTIONS = 64
"""Under way at once. The victims' ends bring on the next."""


def dispatch(state: PoolState) -> None:
    earlier, state.reservations = state.reservations, []
    for entry, places in take_prepared(state) if state.preparations else ():
        start(state, entry, places)
    state.capped, state.quota_blocked, state.beyond = set(), {}, set()
    if not state.closing and not state.term.paused:
        _Pass(state, earlier).run()
    state.head_job = state.reservations[0].job if state.reservations else None


class _Pass:
    def __init__(self, state: PoolState, earlier: list[BackfillHold]) -> None:
        self._state, self._earlier = state, earlier
        self._cards_wanted = self._cpus_wanted = False
        self._full: set[ResourceRequest] = set()
        """What has been found to fit nowhere, whatever is kept."""
        self._judged: set[ResourceRequest] = set()
        """What has been given room to wait for, or refused it."""
        self._preemption_classes: dict[int, PreemptionClass] = {}
        """Of the jobs that room is kept for."""
        self._promised: dict[str, Load] = {}
        """What each user is about to get by eviction."""
        self._planned: Counter[int] = Counter()
        """For how many tasks of each job."""
        self._quota_kept: dict[str, Load] = {}
        """For each user's first job that waits for their quota, so that their later ones cannot starve it."""

    def run(self) -> None:
        state = self._state
        for reservation in self._earlier:
            if reservation.evicted:
                self._follow_up(reservation)
        behind = {first: others for first, *others in state.queue.firsts_by_needs(state.head_job)}
        firsts = [state.jobs[first].job for first in behind]
        rivalry = len({job.user for job in firsts}) > 1
        heads = [priority_key(state, job) for job in firsts]
        heapq.heapify(heads)
        while heads:
            turn = heapq.heappop(heads)
            entry = state.jobs[turn[-1]]
            now = priority_key(state, entry.job)
            if now > turn and heads and now > heads[0]:  # its user has had more
                heapq.heappush(heads, now)
                continue
            following = self._serve(entry, now[0], one=rivalry)
            others = behind.pop(entry.job.id, [])
            if following is not None:
                others.append(following)
            elif self._is_hopeless(entry.job.spec.needs):
                continue
            for other in others:
                heapq.heappush(heads, priority_key(state, state.jobs[other].job))

    def _is_hopeless(self, needs: ResourceRequest) -> bool:
        """No time limit, however short, would let a job with these needs start or be given room."""
        return needs in self._full and needs in self._judged and not self._state.preemptible

    def _follow_up(self, reservation: BackfillHold) -> None:
        """Start a job on the places that were emptied for it, or keep them while its victims stop."""
        state, entry = self._state, self._state.jobs.get(reservation.job)
        if entry is None or reservation.job not in state.queue or entry.job.spec.needs != reservation.needs:
            return
        job, nodes = entry.job, [state.nodes[node] for node in reservation.places]
        places = reservation.all_places()
        load = load_of(state.nodes, places)
        if self._unplanned(entry) < 1 or any(node.obstacle for node in nodes) or too_late(state, job.spec):
            return
        if over_quota(state, job, load) or within_cap(state, job.spec.needs) is None:
            return
        if reservation.still_fits(node.free() for node in nodes):
            if not prepare(state, entry, places):
                start(state, entry, places)
        elif any(
            node.freeing or not reservation.leaving.isdisjoint(x for x, _ in node.holdings) for node in nodes
        ):
            reservation.start = state.now
            self._promise(job, priority_key(state, job)[0], reservation, load)

    def _promise(
        self, job: Job, preemption_class: PreemptionClass, reservation: BackfillHold, load: Load
    ) -> None:
        self._promised.setdefault(job.user, Load()).add(load)
        self._planned[job.id] += 1
        self._keep(job, preemption_class, reservation)

    def _unplanned(self, entry: OpenJob) -> int:
        """Its tasks that could start, and have no places coming."""
        tasks = entry.unplaced
        if (limit := entry.job.spec.max_parallel) is not None:
            tasks = min(tasks, limit - len(entry.grants) - entry.preparing)
        return tasks - self._planned[entry.job.id]

    def _serve(self, entry: OpenJob, preemption_class: PreemptionClass, one: bool) -> int | None:
        """Returns the job of its line to try next, if any. With `one`, others get a look after each task."""
        state, job, needs = self._state, entry.job, entry.job.spec.needs
        if too_late(state, job.spec):  # it is lined up again if it, or the allocation, changes
            state.queue.discard(job.id)
            return state.queue.after(job)
        # A gang that waits for its offering's cap is not passed by lone ranks that would keep it full.
        if state.capped and needs.gpu and needs.gpu.offering in state.capped and not needs.gpu_optional:
            return None
        while (
            entry.wants_places and not entry.throttled and (places := self._places_for(job, preemption_class))
        ):
            if self._has_lost_its_class(job, preemption_class, places):
                return job.id
            if not prepare(state, entry, places):
                start(state, entry, places, passing=bool(state.reservations))
            if one and entry.wants_places:
                return job.id
        blocked = entry.wants_places and not entry.throttled
        quota_blocked = not job.spec.preemptible and (job.user, needs) in state.quota_blocked
        # Tasks sent ahead keep their places from whoever is next, so only while nobody is due them.
        if not self._cpus_wanted and not (self._cards_wanted and needs.gpu) and not quota_blocked:
            prefill(state, entry)
            blocked = blocked and (job.spec.array is not None or entry.wants_places)
        if blocked and (quota_blocked or not self._make_way(entry, preemption_class)):
            return None
        return state.queue.after(job)

    def _has_lost_its_class(
        self, job: Job, preemption_class: PreemptionClass, places: list[Placement]
    ) -> bool:
        """It must wait its turn as what it will be once it runs, or it would start only to be evicted."""
        state = self._state
        if not job.spec.preemptible or preemption_class.beyond_quota or not state.quota_of(job.user):
            return False
        if lost := is_beyond(state, job, load_of(state.nodes, places)):
            state.beyond.add((job.user, job.spec.needs))
        return lost

    def _places_for(self, job: Job, preemption_class: PreemptionClass) -> list[Placement] | None:
        state, needs = self._state, within_cap(self._state, job.spec.needs)
        if needs is None or self._is_quota_blocked(job, least_load(needs)) or needs in self._full:
            return None
        ahead = [each for each in state.reservations if self._could_delay(job, preemption_class, each)]
        limited = limited_capacities(state.nodes, ahead)
        while (places := state.packer.place(needs, limited)) and state.quota_of(job.user):
            if not over_quota(
                state, job, load := load_of(state.nodes, places), self._quota_kept.get(job.user)
            ):
                break
            if len(places) > needs.ranks and needs.most_ranks:
                needs = replace(needs, most_ranks=len(places) - 1)
            elif roomier := on_larger_cards(state, needs, places):
                needs = roomier
            elif needs.gpu_optional:
                needs = without_gpu(needs)
            else:
                self._is_quota_blocked(job, load)
                return None
        if not places and not (limited and state.packer.place(needs, {})):
            self._full.add(needs)
        return places

    def _is_quota_blocked(self, job: Job, load: Load) -> bool:
        if self._state.quotas and (
            part := over_quota(self._state, job, load, self._quota_kept.get(job.user))
        ):
            if not excess(self._state.quota_of(job.user), Load(), load):
                self._quota_kept.setdefault(job.user, load)
            self._state.quota_blocked[job.user, job.spec.needs] = part
            return True
        return False

    def _could_delay(
        self, job: Job, preemption_class: PreemptionClass, reservation: BackfillHold, after: float = 0.0
    ) -> bool:
        state, spec = self._state, job.spec
        ends_at = state.now + after + (spec.time_limit or math.inf) + spec.grace
        if reservation.start is not None:
            return ends_at > reservation.start
        # One that waits for the very places of a job ahead of it cannot start before that job does.
        for first in state.reservations[: state.reservations.index(reservation)]:
            if first.start is not None and ends_at <= first.start and first.slices() & reservation.slices():
                return False
        waiter = state.jobs[reservation.job].job
        return not (
            spec.preemptible and outranks(waiter, self._preemption_classes[waiter.id], job, preemption_class)
        )

    def _make_way(self, entry: OpenJob, preemption_class: PreemptionClass) -> bool:
        """For a job that does not fit. Says whether all its tasks have places coming."""
        state, job, needs = self._state, entry.job, entry.job.spec.needs
        if needs.gpu and not needs.gpu_optional and within_cap(state, needs) is None:
            state.capped.add(needs.gpu.offering)
            self._cards_wanted = True
            return False
        victims = preemption.victims_for(state, job, preemption_class) if state.preemptible else {}
        if needs in self._judged and not victims:
            return self._unplanned(entry) < 1
        nodes = state.candidates(needs)
        if victims:
            self._evict(entry, preemption_class, nodes, victims)
        if not self._planned[job.id] and needs not in self._judged:
            self._judged.add(needs)
            self._reserve(job, preemption_class, nodes, set(victims))
        return self._unplanned(entry) < 1

    def _evict(
        self,
        entry: OpenJob,
        preemption_class: PreemptionClass,
        nodes: list[NodeLedger],
        victims: dict[int, preemption.Victim],
    ) -> None:
        state, job, gpu = self._state, entry.job, entry.job.spec.needs.gpu
        left, grace = state.cap_left(gpu), max(victim.job.spec.grace for victim in victims.values())
        while self._unplanned(entry) > 0 and self._planned.total() < _MOST_EVICTIONS:
            ahead = [
                each for each in state.reservations if self._could_delay(job, preemption_class, each, grace)
            ]
            if (eviction := preemption.plan(state, job, nodes, victims, ahead)) is None:
                break
            own = load_of(state.nodes, eviction.places)
            load = total(self._promised.get(job.user, Load()), own)
            capped = gpu and left is not None and load.offerings[gpu.offering or ""] > left
            if capped or over_quota(state, job, load, self._quota_kept.get(job.user)):
                break
            if job.spec.preemptible and not preemption_class.beyond_quota and is_beyond(state, job, load):
                preemption_class = preemption_class_of(job, beyond_quota=True)  # as it would be once it ran
                victims = preemption.victims_for(state, job, preemption_class)
                continue
            self._promise(job, preemption_class, preemption.carry_out(state, job, eviction), own)

    def _reserve(
        self, job: Job, preemption_class: PreemptionClass, nodes: list[NodeLedger], evictable: set[int]
    ) -> None:
        state = self._state
        if backfill.surely_has_rival(state, job.spec.needs, nodes):
            return
        if (reservation := backfill.untimed(state, job, nodes, self._earlier)) is None:
            return
        places = reservation.all_places()
        if state.quotas and self._is_quota_blocked(job, load_of(state.nodes, places)):
            self._judged.discard(job.spec.needs)
        elif backfill.has_rival(state, reservation, nodes):
            self._want(reservation)
        else:
            reservation.leaving = evictable
            self._keep(job, preemption_class, backfill.timed(state, job, nodes, evictable) or reservation)

    def _keep(self, job: Job, preemption_class: PreemptionClass, reservation: BackfillHold) -> None:
        self._state.reservations.append(reservation)
        self._preemption_classes[job.id] = preemption_class
        self._want(reservation)

    def _want(self, reservation: BackfillHold) -> None:
        self._cpus_wanted |= reservation.keeps_cpus
        self._cards_wanted |= reservation.needs.gpu is not None
