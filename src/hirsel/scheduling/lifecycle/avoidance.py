"""These rules keep a job off a node that could not start it, and send its retries to other nodes.

The nodes are listed in the job's request, so a pass treats them as it does `--exclude`, and costs no more.
Each is avoided for a limited time, and never so many that the job could not fit on the rest.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection

from msgspec.structs import replace

from hirsel.model.jobs.spec import ResourceRequest
from hirsel.model.records import Attempt, Task
from hirsel.model.text import first_of
from hirsel.scheduling.placement.fit import place
from hirsel.scheduling.resources.feasibility import could_serve
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import NodeHistory, OpenJob, PoolState

LONGEST = 600.0
"""A node is tried again after this many seconds, since it may have been mended."""
FIRST_WAIT = 15.0
"""A retry waits this long for another node, and twice as long after each further failure on the same one."""
QUICK = 60.0
"""A task that runs for longer than this has shown that the job can run on its node."""


def note_refusal(state: PoolState, entry: OpenJob, task: Task) -> bool:
    """Note the nodes that could not start the task's attempt, and return whether others are left to try."""
    job = entry.job
    problems = {r.place.node: r.exit.problem for r in task.attempt.ranks if r.exit and r.exit.problem}
    task.refusals = task.refusals | problems
    if not _would_fit(state, job.spec.needs, task.refusals):
        return False
    job.refusals = job.refusals | problems
    _avoid(state, entry, task, dict.fromkeys(problems, LONGEST))
    return True


def give_up(state: PoolState, entry: OpenJob, task: Task) -> str:
    """Return the end of the reason why no node could start the task, which names those that it tried before.

    The fault is then the task's own, so the job no longer holds it against those nodes.
    """
    job, last = entry.job, {rank.place.node for rank in task.attempt.ranks if rank.exit and rank.exit.problem}
    tried, task.refusals = task.refusals, {}
    if len(tried) > len(last):
        job.refusals = {node: problem for node, problem in job.refusals.items() if node not in tried}
        _set_avoided(state, entry, set(job.spec.needs.avoid) - tried.keys())
        _avoid(state, entry, None, {})
    earlier = _by_problem(state, {node: problem for node, problem in tried.items() if node not in last})
    return "".join(f"; nor on {names}: {problem}" for problem, names in earlier[:3])


def _by_problem(state: PoolState, problems: dict[str, str]) -> list[tuple[str, str]]:
    names: dict[str, list[str]] = {}
    for node, problem in problems.items():
        names.setdefault(problem, []).append(state.nodes[node].name)
    return [(problem, first_of(sorted(each), 5)) for problem, each in names.items()]


def note_success(entry: OpenJob, attempt: Attempt) -> None:
    _history(entry).proven.update(rank.place.node for rank in attempt.ranks)


def prefer_another_node(state: PoolState, entry: OpenJob, task: Task) -> None:
    """Send a retry to another node that has room. If the node itself is suspect, wait a little for one."""
    attempt, needs = task.attempt, entry.job.spec.needs
    node = state.nodes[attempt.ranks[attempt.failed_rank or 0].place.node]
    # Another node is no better if the job would have fewer ranks there, or no GPU.
    on_cpu = needs.gpu_optional and not attempt.ranks[0].place.leases
    alike = replace(needs, ranks=len(attempt.ranks), most_ranks=None, gpu_optional=on_cpu)
    if not _would_fit(state, alike, {node.id, *(entry.job.refusals.keys() & needs.avoid)}):
        return
    if _is_suspect(state, entry, attempt, node):
        failures = _history(entry).failures
        failures[node.id] += 1
        _avoid(state, entry, task, {node.id: min(FIRST_WAIT * 2 ** min(failures[node.id] - 1, 10), LONGEST)})
    elif state.packer.place(replace(alike, avoid=(*needs.avoid, node.id)), {}):
        _avoid(state, entry, task, {node.id: 0.0})


def _is_suspect(state: PoolState, entry: OpenJob, attempt: Attempt, node: NodeLedger) -> bool:
    """Return whether the attempt failed at once, on a node where the job has never been seen to work."""
    ran_for = (attempt.ended_at or state.now) - (attempt.started_at or state.now)
    if ran_for > QUICK or attempt.progress or node.id in _history(entry).proven:
        return False
    own = (grant for grant in node.holdings.values() if grant.job == entry.job.id)
    return all(state.now - (grant.start or state.now) <= QUICK for grant in own)


def _would_fit(state: PoolState, needs: ResourceRequest, without: Collection[str]) -> bool:
    if needs.each_node:  # it must never pass over a node
        return False
    nodes = (node for node in state.members() if node.id not in without and could_serve(node, needs))
    capacities = state.calendar.own_cards(needs.reservation).of_all([node.total() for node in nodes])
    return place(needs, capacities) is not None


def _avoid(state: PoolState, entry: OpenJob, task: Task | None, seconds: dict[str, float]) -> None:
    """Avoid these nodes too, for so many seconds each. `task` is about to be queued again.

    The job's next task always avoids every node that has refused it, so that it comes to a start or an end.
    """
    needs, queued = entry.job.spec.needs, [entry.again.peekitem(0)[1]] if entry.again else []
    first = min([task, *queued] if task else queued, key=lambda each: each.index, default=None)
    own = set(first.refusals) if first else set()
    choices = {*needs.avoid, *seconds, *own}, {*seconds, *own}, own
    nodes = next((each for each in choices if not each or _would_fit(state, needs, each)), set())
    until = _history(entry).avoided_until
    for node in nodes:
        if node in seconds or node not in needs.avoid:
            earlier = until.get(node, 0.0) if node in needs.avoid else 0.0
            _set_expiry(state, entry, node, max(earlier, state.now + seconds.get(node, LONGEST)))
    _set_avoided(state, entry, nodes)


def _set_expiry(state: PoolState, entry: OpenJob, node: str, at: float) -> None:
    _history(entry).avoided_until[node] = at
    heapq.heappush(state.avoidances, (at, entry.job.id, node))


def _set_avoided(state: PoolState, entry: OpenJob, nodes: set[str]) -> None:
    spec = entry.job.spec
    if changed := nodes.symmetric_difference(spec.needs.avoid):
        entry.job.spec = replace(spec, needs=replace(spec.needs, avoid=tuple(sorted(nodes))))
        state.save_job(entry)
        state.nodes[min(changed)].invalidate()  # which brings on a pass


def _history(entry: OpenJob) -> NodeHistory:
    entry.node_history = entry.node_history or NodeHistory()
    return entry.node_history


def resume(state: PoolState, entry: OpenJob) -> None:
    """Time anew what a job that was read from the store avoids."""
    for node in entry.job.spec.needs.avoid:
        _set_expiry(state, entry, node, state.now + (LONGEST if node in entry.job.refusals else FIRST_WAIT))


def expire(state: PoolState) -> None:
    while state.avoidances and state.avoidances[0][0] <= state.now:
        at, job, node = heapq.heappop(state.avoidances)
        if (entry := state.jobs.get(job)) and _history(entry).avoided_until.get(node) == at:
            _set_avoided(state, entry, set(entry.job.spec.needs.avoid) - {node})
