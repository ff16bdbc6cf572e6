"""A pass keeps quota for the jobs that wait for it, as it keeps capacity with backfill holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from msgspec.structs import replace

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Job
from hirsel.scheduling.policy.quotas import Charge, charges_of, least_load, on_each_kind_of_card
from hirsel.scheduling.resources.allocation import Load
from hirsel.scheduling.resources.capacity import Capacity
from hirsel.scheduling.state.fair_share import load_of, passes, total
from hirsel.scheduling.state.pool_state import PoolState
from hirsel.scheduling.state.queue import Family

_NOTHING = Load()


class QuotaHolds:
    """The quota that a pass keeps for each user's first blocked job, so later ones cannot starve it."""

    def __init__(self, state: PoolState) -> None:
        self._state = state
        self._kept: dict[str, Load] = {}
        """By user or group."""
        self.users: set[str] = set()
        """The users for whom quota has been kept."""

    def over(self, job: Job, load: Load, promised: Mapping[str, Load] | None = None) -> str | None:
        """Name the limit that keeps the job from this load. `promised` is what users will get by eviction."""
        for each in self._charges(job):
            held = total(each.holder.non_preemptible, self._kept.get(each.name, _NOTHING))
            for user, more in promised.items() if promised else ():
                if user != job.user and each.name in self._state.roster.of(user).groups:
                    held.add(more)
            if part := each.excess(held, load):
                return part
        return None

    def keep(self, job: Job, load: Load) -> None:
        """Keep quota for a blocked job, unless it could never start.

        A group's is kept only from a job that waits for nothing but groups, or it would stand unused.
        """
        charges = self._charges(job)
        if job.user in self.users or any(each.excess(_NOTHING, load) for each in charges):
            return
        self.users.add(job.user)
        for each in charges:
            quota, held = each.quota, total(each.holder.non_preemptible, self._kept.get(each.name, _NOTHING))
            blocks = each.excess(held, load)
            if blocks or not quota.is_of_group:
                # CPUs and RAM that it does not wait for are left to jobs that need no GPU.
                cpus = load.millicpus * passes(quota.millicpus, held.millicpus, load.millicpus)
                ram = load.memory_bytes * passes(quota.memory_bytes, held.memory_bytes, load.memory_bytes)
                self._kept.setdefault(each.name, Load(load.millicards, cpus, load.offerings, ram))
            if blocks and not quota.is_of_group:
                return

    def elsewhere(
        self, job: Job, needs: ResourceRequest, load: Load, limited: Mapping[str, Capacity]
    ) -> ResourceRequest | None:
        """Narrow a request to cards on which it can start, if it could never have the load that it got."""
        state = self._state
        if any(each.excess(_NOTHING, load) for each in self._charges(job)):
            for request in on_each_kind_of_card(state, replace(needs, most_ranks=None)):
                places = state.packer.place(request, limited)
                if places and not self.over(job, load_of(state.nodes, places)):
                    return request
        return None

    def blocks_all(self, family: Family, job: Job) -> str | None:
        """Name a limit that blocks every job of the family, if trying them would keep no more quota."""
        if not (charges := self._charges(job)):
            return None
        least = least_load_of(family)
        settled = job.user in self.users or any(each.excess(_NOTHING, least) for each in charges)
        return self.over(job, least) if settled else None

    def may_keep_for(self, family: Family, job: Job) -> bool:
        """Return whether a job of the family might wait for a quota, and so have it kept."""
        state, needs = self._state, family.needs
        if job.user in self.users or not family.firsts or not (charges := self._charges(job)):
            return False
        ranks, amounts = needs.widest * (len(state.nodes) if needs.each_node else 1), family.most()
        slices = ranks * needs.gpu.cards if needs.gpu else 0
        offerings = Counter({name: slices for each in charges for name in each.quota.offerings})
        if self.over(
            job, Load(1000 * slices, ranks * amounts.millicpus, offerings, ranks * amounts.memory_bytes)
        ):
            return True
        # The user's other jobs could use up the GPUs of the quota later in this pass.
        kinds = (key for key in state.queue.families if key.user == job.user and not key.preemptible)
        return bool(slices) and any(key.needs.gpu and key.needs != needs for key in kinds)

    def _charges(self, job: Job) -> list[Charge]:
        return [] if job.spec.preemptible else charges_of(self._state, job.user)


def least_load_of(family: Family) -> Load:
    """Return what every job of the family takes at least."""
    return least_load(family.request_below(amounts) if (amounts := family.least()) else family.needs)
