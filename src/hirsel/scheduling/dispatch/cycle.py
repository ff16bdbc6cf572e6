"""A pass goes through the queue in order. It starts what fits, preempts where it may, and makes holds."""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Job, Placement
from hirsel.scheduling.dispatch.launch import prefill
from hirsel.scheduling.dispatch.mig_setup import start_or_prepare, start_prepared
from hirsel.scheduling.dispatch.pool_deadline import too_late, why_closed
from hirsel.scheduling.dispatch.quota_holds import QuotaHolds, least_load_of
from hirsel.scheduling.placement.candidates import CandidateCache, Candidates
from hirsel.scheduling.placement.fit import only_gpu, place, without_gpu
from hirsel.scheduling.policy import backfill, preemption, priority
from hirsel.scheduling.policy.offerings import within_cap
from hirsel.scheduling.policy.priority import PreemptionClass, PriorityKey
from hirsel.scheduling.policy.quotas import charges_of, is_beyond, least_load, on_larger_cards, over_quota
from hirsel.scheduling.resources.allocation import JobAllocation, Load
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.resources.restriction import UNRESTRICTED, Restriction
from hirsel.scheduling.state.backfill_hold import cards_of, limited_capacities, still_fits
from hirsel.scheduling.state.calendar import Length, length_of
from hirsel.scheduling.state.fair_share import load_of, total
from hirsel.scheduling.state.plan import Plan
from hirsel.scheduling.state.pool_state import OpenJob, PoolState
from hirsel.scheduling.state.queue import Amounts, Family, Position

_MOST_EVICTIONS = 64
"""At most this many evictions are under way at once. The victims' ends bring on the next."""


_FEW_CLASSES = 8
"""So few classes of a family are quicker to try than to rule out."""
_Limits = tuple[tuple[JobAllocation, ...], Restriction]
"""A job must keep off the holds that it would outlast, and keep to its restriction."""


def dispatch(state: PoolState) -> Plan:
    """Start every job that can start, and return why the others wait."""
    start_prepared(state)
    return Plan() if why_closed(state) else _Pass(state).run()


class _Pass:
    """One pass over the queue. It holds the scratch state that lasts no longer than the pass."""

    def __init__(self, state: PoolState) -> None:
        self._state, self._earlier, self._plan = state, state.plan, Plan()
        self._holds = self._plan.holds
        self._heap: list[tuple[PriorityKey, Family | None]] = []
        """The jobs to try. The latest that was drawn from a family carries that family."""
        self._seen: set[int] = set()
        self._cursors: dict[Family, Position] = {}
        self._not_ruled_out: dict[Family, object] = {}
        """The families that could not be ruled out, each with how far the pass had then got."""
        self._beyond: set[tuple[str, ResourceRequest]] = set()
        """Preemptible requests that were found, once placed, to pass their user's quota."""
        self._cards_wanted = self._cpus_wanted = False
        self._full: set[ResourceRequest] = set()
        """The requests that fit nowhere, even with no holds."""
        self._hold_decided: set[ResourceRequest] = set()
        """The requests that have been given a hold, or refused one."""
        self._shut_out: set[tuple[ResourceRequest, Restriction]] = set()
        """The requests that fit nowhere under a restriction, even with no holds."""
        self._hold_refused: set[tuple[ResourceRequest, Restriction]] = set()
        """The requests that got no hold under a restriction. A shorter job with one of them still may."""
        self._urgencies: dict[int, PreemptionClass] = {}
        """The preemption class of each job that has a hold."""
        self._promised: dict[str, Load] = {}
        """What each user is about to get by eviction."""
        self._planned: Counter[int] = Counter()
        """By job, the number of tasks that evictions will make way for."""
        self._quotas = QuotaHolds(state)
        self._candidates = CandidateCache(state.nodes)
        self._left: dict[object, Mapping[str, Capacity]] = {}
        """What some holds and a restriction leave, for as long as the pass's progress is `_left_at`."""
        self._left_at = self._progress()
        self._lacking_cards: set[ResourceRequest] = set()
        """The requests, without their CPUs and RAM, whose cards are taken or held."""

    def run(self) -> Plan:
        state, queue, heap = self._state, self._state.queue, self._heap
        for hold in self._earlier.holds:
            if hold.evicted:
                self._follow_up(hold)
        for id in (self._earlier.head_job, *queue.running):
            if id is not None and queue.is_first(id):
                self._push(id)
        for each in queue.families.values():
            self._draw(each)
        several_users = len({each.user for each in queue.families}) > 1
        while heap:
            before, family = heapq.heappop(heap)
            entry = state.jobs[before[-1]]
            key = self._key(entry.job)
            if family and not self._stands_for(family, entry.job, key):
                self._draw(family)
                family = None
            if key > before and heap and key > heap[0][0]:  # its user has had more
                heapq.heappush(heap, (key, family))
                continue
            following = self._try_job(entry, key[0], one=several_users)
            if following == entry.job.id:
                heapq.heappush(heap, (self._key(entry.job), None))
            elif following is not None:
                self._push(following)
            if family and (following is not None or not self._must_all_wait(family, entry.job)):
                self._draw(family)
        return self._plan

    def _key(self, job: Job) -> PriorityKey:
        beyond = (job.user, job.spec.needs) in self._beyond
        return priority.priority_key(self._state, job, beyond, is_head=job.id == self._earlier.head_job)

    def _push(self, id: int, family: Family | None = None) -> bool:
        """Add a job to those to try, once. Return whether it now stands for the rest of `family`."""
        if id in self._seen:
            return False
        self._seen.add(id)
        key = self._key(job := self._state.jobs[id].job)
        stands = family is not None and self._stands_for(family, job, key)
        heapq.heappush(self._heap, (key, family if stands else None))
        return stands

    def _stands_for(self, family: Family, job: Job, key: PriorityKey) -> bool:
        """Return whether no later job of the family goes before this one, by being within the quota."""
        return not key[0].beyond_quota or is_beyond(self._state, job, least_load_of(family))

    def _draw(self, family: Family) -> None:
        """Add the first job of the family's next class to those to try."""
        while position := family.first_after(self._cursors.get(family)):
            self._cursors[family] = position
            if self._push(position[-1], family):
                return

    def _must_all_wait(self, family: Family, blocked: Job) -> bool:
        """Return whether no job behind `blocked` in its family could start, evict or get a hold."""
        state, needs = self._state, blocked.spec.needs
        hopeless = needs in self._full and needs in self._hold_decided and not state.ledger.preemptible
        if self._plan.blocker_of(blocked) or (hopeless and family.requests[needs] == len(family.firsts)):
            return True
        progress = self._progress()
        if len(family.firsts) <= _FEW_CLASSES or self._not_ruled_out.get(family) == progress:
            return False
        self._not_ruled_out[family] = progress
        if (needs.ranks > 1 or needs.each_node) and state.cap_left(needs.gpu) is not None:
            return False  # what is left of the cap may yet come to be kept for one of these gangs
        if part := self._quotas.blocks_all(family, blocked):
            self._plan.block(blocked, part)
            return True
        return not self._quotas.may_keep_for(family, blocked) and self._lack_capacity(family, blocked)

    def _progress(self) -> tuple[int, ...]:
        """Return a value that changes whenever the pass starts a job, or keeps anything for one."""
        return (
            self._state.last_ticket,
            self._state.last_preparation,
            len(self._holds),
            len(self._quotas.users),
        )

    def _left_by(self, holds: Sequence[JobAllocation], restriction: Restriction) -> Mapping[str, Capacity]:
        if self._left_at != (progress := self._progress()):
            self._left, self._left_at = {}, progress
        if (key := (restriction, *holds)) not in self._left:
            self._left[key] = limited_capacities(self._state.nodes, holds, restriction)
        return self._left[key]

    def _lack_capacity(self, family: Family, blocked: Job) -> bool:
        """Return whether not even the family's least amounts could start, evict or get a hold."""
        state, urgency = self._state, priority.preemption_class_of(blocked, beyond_quota=False)
        victims = self._planned.total() < _MOST_EVICTIONS and preemption.victims_for(state, blocked, urgency)
        # A preemptible job may pass a hold with no known start, if that hold's job can evict it.
        holds = [hold for hold in self._holds if hold.start is not None or not blocked.spec.preemptible]
        amounts, among = family.least(), self._candidates.of(family.needs)

        def limits_on(each: Amounts) -> _Limits:
            ahead = tuple(x for x in holds if self._outlasts(state.now + each.seconds, x))
            return ahead, self._least_restriction(blocked, [each])

        def could_start(limits: _Limits, some: list[Amounts]) -> bool:
            return any(
                (victims and preemption.plan(state, request, victims, *limits))
                or state.packer.place(request, self._left_by(*limits))
                for request in _with_mig_sizes(family.request_below(some), among)
            )

        alike: defaultdict[_Limits, list[Amounts]] = defaultdict(list)
        for each in amounts:
            alike[limits_on(each)].append(each)
        if any(could_start(limits, some) for limits, some in alike.items()):
            # The least amounts may be different jobs', and a large pool often has a gap that only they fit.
            front = family.pareto_front()
            if front is None or any(could_start(limits_on(each), [each]) for each in front):
                return False
        if backfill.surely_has_rival(self._holds, least := family.request_below(amounts), among):
            return True
        if not backfill.all_have_rivals(self._holds, least, among):
            drained = [node.free_if_drained() for node in among.nodes]
            return not any(
                place(each, restriction.of_all(drained))
                for (_, restriction), some in alike.items()
                for each in _with_mig_sizes(family.request_below(some), among)
            )
        restriction = self._least_restriction(blocked, amounts)
        if least.gpu and backfill.has_its_cards(state, least, self._holds, restriction):
            self._cpus_wanted = True
        return True

    def _least_restriction(self, job: Job, amounts: list[Amounts]) -> Restriction:
        """Return what every job of this one's family must keep off, if it has at least these amounts."""
        limit, grace = min(each.limit for each in amounts), min(each.grace for each in amounts)
        length = Length(limit, grace, job.spec.preemptible, job.spec.needs.reservation)
        return self._state.calendar.restriction(length, self._state.now)

    def _restriction(self, job: Job, after: float = 0.0) -> Restriction:
        """Return what the job must keep off, if it started `after` so many seconds."""
        calendar = self._state.calendar
        if not calendar.has_closures:
            return UNRESTRICTED
        return calendar.restriction(length_of(job.spec), self._state.now + after)

    def _follow_up(self, hold: JobAllocation) -> None:
        """Start a job on the placements that were emptied for it, or hold them while its victims stop."""
        state, entry = self._state, self._state.jobs.get(hold.job)
        if entry is None or entry.job.id not in state.queue or entry.job.spec.needs != hold.needs:
            return
        job, nodes = entry.job, [state.nodes[node] for node in hold.by_node]
        load = load_of(state.nodes, hold.places)
        if self._unplanned(entry) < 1 or any(node.obstacle for node in nodes) or too_late(state, job.spec):
            return
        if over_quota(state, job, load) or within_cap(state, job.spec.needs) is None:
            return
        if not (restriction := self._restriction(job)).allows(hold.places):
            return
        if still_fits(hold, restriction.of_all([node.free() for node in nodes])):
            start_or_prepare(state, entry, hold.places)
        elif any(node.freeing or not hold.leaving.isdisjoint(node.holdings) for node in nodes):
            hold.start = state.now
            self._promise(job, self._key(job)[0], hold, load)

    def _promise(self, job: Job, urgency: PreemptionClass, hold: JobAllocation, load: Load) -> None:
        self._promised.setdefault(job.user, Load()).add(load)
        self._planned[job.id] += 1
        self._add_hold(job, urgency, hold)

    def _unplanned(self, entry: OpenJob) -> int:
        """Count the job's tasks that could start, and have no placement coming."""
        tasks = entry.unplaced
        if entry.next_share and entry.next_share.large_task is not None:
            tasks = min(tasks, 1)
        elif entry.next_share and entry.sweep_runs and entry.job.fresh:
            tasks = int(min(tasks, max(1, entry.next_share.fresh_below - entry.job.fresh[0][0])))
        if (limit := entry.job.spec.max_parallel) is not None:
            tasks = min(tasks, limit - len(entry.grants) - entry.preparing)
        return tasks - self._planned[entry.job.id]

    def _try_job(self, entry: OpenJob, urgency: PreemptionClass, one: bool) -> int | None:
        """Try a job, and return the next of its class to try, if any. With `one`, start at most one task."""
        state, job, needs = self._state, entry.job, entry.job.spec.needs
        if too_late(state, job.spec):  # it is queued again if it, or the pool's deadline, changes
            state.queue.discard(job.id)
            return state.queue.after(job)
        # A gang that waits for its offering's cap is not passed by lone ranks that would keep it full.
        if needs.gpu and not needs.gpu_optional and (first := self._plan.capped.get(needs.gpu.offering)):
            self._plan.block(job, first)
            return None
        while entry.can_start_more and (places := self._places_for(job, urgency)):
            if self._goes_beyond_quota(job, urgency, places):
                return job.id
            start_or_prepare(state, entry, places, backfilled=bool(self._holds))
            if one and entry.wants_places:
                return job.id
        blocked = entry.can_start_more
        quota_blocked = not job.spec.preemptible and (job.user, needs) in self._plan.quota_blocked
        # Prefilled tasks keep their grant from other jobs, so prefill only while no job ahead wants it.
        if not self._cpus_wanted and not (self._cards_wanted and needs.gpu) and not quota_blocked:
            prefill(state, entry)
        if blocked and (quota_blocked or not self._make_way(entry, urgency)):
            return None
        return state.queue.after(job)

    def _goes_beyond_quota(self, job: Job, urgency: PreemptionClass, places: list[Placement]) -> bool:
        """Return whether these placements take the job beyond its quota.

        It must then queue again in that class, or it would start only to be evicted.
        """
        state = self._state
        if not job.spec.preemptible or urgency.beyond_quota or not charges_of(state, job.user):
            return False
        if lost := is_beyond(state, job, load_of(state.nodes, places)):
            self._beyond.add((job.user, job.spec.needs))
        return lost

    def _places_for(self, job: Job, urgency: PreemptionClass) -> list[Placement] | None:
        state, needs = self._state, within_cap(self._state, job.spec.needs)
        if needs is None or self._is_quota_blocked(job, least_load(needs)) or needs in self._full:
            return None
        if (needs, restriction := self._restriction(job)) in self._shut_out:
            return None
        holds = self._holds_against(job, urgency)
        limited = self._left_by(holds, restriction)
        while (places := state.packer.place(needs, limited)) and charges_of(state, job.user):
            if not self._quotas.over(job, load := load_of(state.nodes, places)):
                break
            if len(places) > needs.ranks and needs.most_ranks:
                needs = replace(needs, most_ranks=len(places) - 1)
            elif elsewhere := self._quotas.elsewhere(job, needs, load, limited):
                needs = elsewhere
            elif on_larger := on_larger_cards(state, needs, places):
                needs = on_larger
            elif needs.gpu_optional:
                needs = without_gpu(needs)
            else:
                self._is_quota_blocked(job, load)
                return None
        if not places and not (limited and state.packer.place(needs, {})):
            self._full.add(needs)
        elif not places and not self._fits_but_for(holds, needs, restriction):
            self._shut_out.add((needs, restriction))
        return places

    def _fits_but_for(
        self, holds: list[JobAllocation], needs: ResourceRequest, restriction: Restriction
    ) -> bool:
        """Return whether only the holds keep out a request that fits in the free capacity."""
        if restriction is UNRESTRICTED:
            return True
        return bool(holds and self._state.packer.place(needs, restriction.left_on(self._state.nodes)))

    def _is_quota_blocked(self, job: Job, load: Load) -> bool:
        if part := self._quotas.over(job, load):
            self._quotas.keep(job, load)
            self._plan.quota_blocked[job.user, job.spec.needs] = part
        return part is not None

    def _holds_against(self, job: Job, urgency: PreemptionClass, after: float = 0.0) -> list[JobAllocation]:
        """Return the holds that the job could delay, if it started `after` so many seconds."""
        ends_at = self._state.now + after + (job.spec.time_limit or math.inf) + job.spec.grace

        def can_evict_it(hold: JobAllocation) -> bool:
            evictable = hold.start is None and job.spec.preemptible
            return evictable and priority.outranks(hold.holder, self._urgencies[hold.job], job, urgency)

        return [hold for hold in self._holds if self._outlasts(ends_at, hold) and not can_evict_it(hold)]

    def _outlasts(self, ends_at: float, hold: JobAllocation) -> bool:
        """Return whether the hold's job might be able to start before `ends_at`."""
        if hold.start is not None:
            return ends_at > hold.start
        # A job that waits for the same cards as a job ahead of it cannot start before that job does.
        return not any(
            first.start is not None and ends_at <= first.start and cards_of(first) & cards_of(hold)
            for first in self._holds[: self._holds.index(hold)]
        )

    def _make_way(self, entry: OpenJob, urgency: PreemptionClass) -> bool:
        """Evict or make a hold for a job that does not fit. Return whether all its tasks are provided for."""
        state, job, needs = self._state, entry.job, entry.job.spec.needs
        if needs.gpu and not needs.gpu_optional and within_cap(state, needs) is None:
            self._plan.capped[needs.gpu.offering] = job
            self._plan.block(job, job)
            self._cards_wanted = True
            return False
        if victims := preemption.victims_for(state, job, urgency):
            self._evict(entry, urgency, victims)
        if not self._planned[job.id] and needs not in self._hold_decided:
            self._hold_decided.add(needs)
            self._reserve(job, urgency, set(victims))
        return self._unplanned(entry) < 1

    def _evict(self, entry: OpenJob, urgency: PreemptionClass, victims: dict[int, preemption.Victim]) -> None:
        state, job, gpu = self._state, entry.job, entry.job.spec.needs.gpu
        left, grace = state.cap_left(gpu), max(victim.grant.holder.spec.grace for victim in victims.values())
        while self._unplanned(entry) > 0 and self._planned.total() < _MOST_EVICTIONS:
            ahead = self._holds_against(job, urgency, grace)
            restriction = self._restriction(job, grace)
            if (eviction := preemption.plan(state, job.spec.needs, victims, ahead, restriction)) is None:
                break
            own = load_of(state.nodes, eviction.places)
            load = total(self._promised.get(job.user, Load()), own)
            capped = gpu and left is not None and load.offerings[gpu.offering or ""] > left
            if capped or self._quotas.over(job, load, self._promised):
                break
            if job.spec.preemptible and not urgency.beyond_quota and is_beyond(state, job, load):
                urgency = priority.preemption_class_of(job, beyond_quota=True)  # as it would be once it ran
                victims = preemption.victims_for(state, job, urgency)
                continue
            self._promise(job, urgency, preemption.carry_out(state, job, eviction), own)

    def _reserve(self, job: Job, urgency: PreemptionClass, evictable: set[int]) -> None:
        state, among = self._state, self._candidates.of(job.spec.needs)
        if backfill.surely_has_rival(self._holds, job.spec.needs, among) or self._is_moot(job, among):
            return
        nodes = among.nodes
        key = job.spec.needs, self._restriction(job)
        if key in self._hold_refused or (hold := backfill.untimed(state, job, nodes, self._holds)) is None:
            if key[1] is not UNRESTRICTED:
                self._hold_refused.add(key)
                self._hold_decided.discard(job.spec.needs)
            return
        if self._is_quota_blocked(job, load_of(state.nodes, hold.places)):
            self._hold_decided.discard(job.spec.needs)
        elif backfill.has_rival(state, self._holds, hold, among):
            self._note_demand(hold)
        else:
            hold.leaving = evictable
            self._add_hold(job, urgency, backfill.timed(state, job, nodes, self._holds, evictable) or hold)

    def _is_moot(self, job: Job, among: Candidates) -> bool:
        """Return true where working out a hold for the job, over all the nodes, would change nothing.

        That is so when it would have a rival, meets no quota or closure, and adds no demand for CPUs.
        """
        state, needs = self._state, job.spec.needs
        if (
            needs.gpu is None
            or needs.gpu_optional
            or state.calendar.has_closures
            or charges_of(state, job.user)
        ):
            return False
        if not backfill.all_have_rivals(self._holds, needs, among):
            return False
        if self._cpus_wanted or only_gpu(needs) in self._lacking_cards:
            return True
        if backfill.has_its_cards(state, needs, self._holds, UNRESTRICTED):
            return False
        self._lacking_cards.add(only_gpu(needs))
        return True

    def _add_hold(self, job: Job, urgency: PreemptionClass, hold: JobAllocation) -> None:
        self._holds.append(hold)
        self._urgencies[job.id] = urgency
        self._note_demand(hold)

    def _note_demand(self, hold: JobAllocation) -> None:
        self._cpus_wanted |= hold.keeps_cpus
        self._cards_wanted |= hold.holder.spec.needs.gpu is not None


def _with_mig_sizes(least: ResourceRequest, among: Candidates) -> list[ResourceRequest]:
    """Add a request for each larger MIG profile, which may be available where a smaller one is not."""
    if (gpu := least.gpu) is None or gpu.memory_bytes is None:
        return [least]
    cards = (card for node in among.one_of_each_make for card in node.record.cards)
    sizes = {each.memory_bytes for card in cards for each in card.mig_profiles}
    larger = sorted(size for size in sizes if size > gpu.memory_bytes)
    return [least, *(replace(least, gpu=replace(gpu, memory_bytes=size)) for size in larger)]
