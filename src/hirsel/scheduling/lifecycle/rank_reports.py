"""These handlers apply keepers' reports. One about an attempt that is no longer current changes nothing."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from hirsel.model.messages import (
    Ended,
    Measured,
    Progressed,
    Pulling,
    Reading,
    Ready,
    Report,
    Resolved,
    Returned,
    Started,
    Stored,
    Warned,
)
from hirsel.model.records import Attempt, Exit, Progress, StopRequest, Task
from hirsel.scheduling.leases.transitions import on_lease_reports
from hirsel.scheduling.lifecycle import gpu_peaks
from hirsel.scheduling.lifecycle.completion import end_attempt, take_back
from hirsel.scheduling.lifecycle.exit_status import is_clean
from hirsel.scheduling.lifecycle.idle_usage import sample
from hirsel.scheduling.lifecycle.images import on_pulling, on_resolved
from hirsel.scheduling.lifecycle.overruns import warn, watch
from hirsel.scheduling.lifecycle.ram_usage import on_rank_usage
from hirsel.scheduling.lifecycle.results import on_results
from hirsel.scheduling.resources.ledger import NodeLedger, identity
from hirsel.scheduling.state import events
from hirsel.scheduling.state.notices import note_start
from hirsel.scheduling.state.orders import nodes_of, order_stop, release
from hirsel.scheduling.state.pool_state import PoolState

BLAMELESS_AFTER = 10.0
"""A gang that fails when one of its nodes has been lost this long is taken to have failed of that."""
_STEPS_GRACE = 5.0
"""Steps that a batch script leaves running on other nodes have this long to end."""
_COMMITS_KEPT = 100
_GIT_COMMITS_KEPT = 8


def on_reports(state: PoolState, node: NodeLedger, reports: Iterable[Report | Reading]) -> None:
    exits = []
    for report in reports:
        if isinstance(report, Reading):
            on_reading(state, node, report)
            continue
        task = state.tickets.get(report.ticket)
        sender = report.by if isinstance(report, Started | Ended) else None
        if task and sender not in (None, state.jobs[task.job].job.user):
            continue
        if isinstance(report, Ended):
            exits.append((report.ticket, report.rank))
        elif isinstance(report, Returned) and report.disk_problem:
            node.disk_problem = report.disk_problem
        if task is None or not _is_its_own(node, task, report):
            continue
        if isinstance(report, Started):
            _on_started(state, task, report)
        elif isinstance(report, Ended):
            if report.results:
                on_results(state, task, report.rank, report.results)
            end_rank(state, task, report.rank, report.exit)
        elif isinstance(report, Measured):
            on_results(state, task, report.rank, report.results)
        elif isinstance(report, Ready):
            _on_ready(state, node, task, report)
        elif isinstance(report, Resolved):
            on_resolved(state, node, task, report.digest)
        elif isinstance(report, Pulling):
            on_pulling(state, node, task, report.text)
        elif isinstance(report, Warned):
            _on_warned(state, task, report.kind, report.text)
        elif isinstance(report, Progressed):
            _on_progress(state, task, report.progress)
        else:
            take_back(state, task)
    if exits:
        state.order(node.id, Stored(exits))


def _is_its_own(node: NodeLedger, task: Task, report: Report) -> bool:
    """Check the report's node, since a keeper that served another pool may remember clashing tickets."""
    ranks = task.attempt.ranks
    if isinstance(report, Started | Ended | Measured):
        return 0 <= report.rank < len(ranks) and ranks[report.rank].place.node == node.id
    return any(rank.place.node == node.id for rank in ranks)


def on_reading(state: PoolState, node: NodeLedger, reading: Reading) -> None:
    cards = reading.survey.cards
    if list(map(identity, cards)) != list(map(identity, node.record.cards)):
        state.save_node(node)
    node.read(cards)
    if (node.record.info.prrte, node.record.info.older_keepers) != (reading.prrte, reading.older_keepers):
        node.record.info = replace(node.record.info, prrte=reading.prrte, older_keepers=reading.older_keepers)
        state.save_node(node)
    if node.record.info.container_runtime != reading.container_runtime:
        node.record.info = replace(node.record.info, container_runtime=reading.container_runtime)
        state.save_node(node)
    reported = reading.guests, reading.disk_problem, reading.leaving
    if (node.guests, node.disk_problem, node.leaving) != reported:
        node.guests, node.disk_problem, node.leaving = reported
        node.invalidate()
    node.guest_problem, node.findings = reading.guest_problem, reading.survey.findings
    node.short_disks = reading.short_disks
    state.ledger.stop_awaiting(node.id, reading.prepared)
    on_lease_reports(state, node, reading.loans)
    on_rank_usage(state, node, reading.rank_usage)
    watch(state, node)
    gpu_peaks.on_reading(state, node)
    sample(state, node)


def _on_ready(state: PoolState, node: NodeLedger, task: Task, ready: Ready) -> None:
    attempt = task.attempt
    if attempt.phase not in ("checking", "wiring"):
        return
    for rank in attempt.ranks:
        if rank.place.node == node.id:
            rank.port, rank.pmi_port = ready.port, ready.pmi_port
            if rank.pulling:
                rank.pulling = None
                state.save_task(task)
    if attempt.phase == "wiring":
        if state.jobs[task.job].job.spec.needs.mpi:
            state.unwired.add(attempt.ticket)
        else:
            release(state, task)


def awaits_wiring(state: PoolState, ticket: int) -> Task | None:
    """Return the task if every node has said it is ready, which each says again after a failed commit."""
    task = state.tickets.get(ticket)
    return task if task and task.attempt.phase == "wiring" else None


def on_wired(state: PoolState, event: events.Wired) -> None:
    if task := awaits_wiring(state, event.ticket):
        task.attempt.wiring = event.wiring
        release(state, task)


def on_unwirable(state: PoolState, event: events.Unwirable) -> None:
    if task := awaits_wiring(state, event.ticket):
        order_stop(state, task, StopRequest("mpi", event.problem))


def _on_warned(state: PoolState, task: Task, kind: str, text: str) -> None:
    """Note a keeper's warning. An empty one takes back the last of its kind."""
    if text:
        warn(state, task, kind, text)
    elif task.attempt.warnings.pop(kind, None):
        state.save_task(task)


def _on_progress(state: PoolState, task: Task, progress: Progress) -> None:
    """Note an attempt's progress. A step alone is stored only with the next change that matters."""
    before = task.attempt.progress
    _take_progress(state, task.attempt, progress, state.now)
    if before is None or _latest_save(before) != _latest_save(progress) or before.resumed != progress.resumed:
        state.save_task(task)


def _latest_save(progress: Progress) -> tuple[int | None, int]:
    return progress.committed, progress.saves


def _take_progress(state: PoolState, attempt: Attempt, progress: Progress, latest: float) -> None:
    """Note any new checkpoint, which cannot have been saved after `latest`."""
    before = attempt.progress or Progress()
    if progress.committed is not None and _latest_save(progress) != _latest_save(before):
        at = min(max(progress.saved_at or latest, attempt.started_at or 0.0), latest)
        attempt.commits = (*attempt.commits, (at, progress.committed))[-_COMMITS_KEPT:]
        state.totals.checkpoints += max(1, progress.saves - before.saves)
    attempt.progress = progress


def _on_started(state: PoolState, task: Task, report: Started) -> None:
    attempt, entry = task.attempt, state.jobs[task.job]
    rank = attempt.ranks[report.rank]
    if rank.pid is not None:
        return
    rank.pid, rank.logs, rank.untagged = report.pid, report.logs, not report.tagged
    if (commit := report.commit) and len(commit) <= 64 and commit.isalnum():
        rank.commit, job = commit, entry.job
        if job.spec.array is not None and commit not in job.commits and len(job.commits) < _GIT_COMMITS_KEPT:
            job.commits += (commit,)
            state.changes.jobs[job.id] = job
    rank.pulling, rank.server_port = None, report.port
    at = max(report.at, entry.job.submitted_at)
    attempt.started_at = min(at, attempt.started_at or at)
    if all(rank.pid is not None or rank.vacant for rank in attempt.ranks):
        task.state = "running"
        state.note_if_watched(task.job, task.index, "running")
    state.save_task(task)
    if entry.job.started_at is None:
        entry.job.started_at = at
        state.totals.started_after(at - entry.job.submitted_at)
        note_start(state, entry.job, task, at - entry.job.submitted_at)
        state.changes.jobs[entry.job.id] = entry.job  # which frees nothing, so no pass is due


def script_ended(grace: float) -> StopRequest:
    return StopRequest("peer", "its script has ended", min(grace, _STEPS_GRACE))


def _only_held_its_node(attempt: Attempt, exit: Exit) -> bool:
    """Say whether this exit of a batch job's later rank leaves the outcome to the script."""
    script = attempt.ranks[0].exit
    return bool((exit.halt and exit.halt.cause == "peer") or (script and is_clean(script)))


def end_rank(state: PoolState, task: Task, number: int, exit: Exit) -> None:
    attempt = task.attempt
    if attempt.ranks[number].exit is not None:
        return
    spec = state.jobs[task.job].job.spec
    if spec.batch and number and _only_held_its_node(attempt, exit):
        exit = replace(exit, code=0, signal=None, halt=None)
    attempt.ranks[number].exit = exit
    if exit.progress:
        _take_progress(state, attempt, exit.progress, exit.at)
    state.save_task(task)
    if exit.warning is not None:
        _on_warned(state, task, "mpi", exit.warning)
    if all(rank.exit for rank in attempt.ranks):
        end_attempt(state, task)
    elif spec.batch and number == 0 and is_clean(exit):
        order_stop(state, task, script_ended(spec.grace))
    elif not is_clean(exit):
        grace = spec.grace
        halt = StopRequest("peer", f"rank {number} {'called MPI_Abort' if exit.aborted else 'failed'}", grace)
        if exit.halt:
            halt = exit.halt if exit.halt.cause == "stall" else replace(exit.halt, grace=grace)
        else:
            for node in (state.nodes[node] for node in nodes_of(attempt)):
                if node.lost_for >= BLAMELESS_AFTER:
                    halt = StopRequest("fault", f"node {node.name} was lost", grace)
        order_stop(state, task, halt)
