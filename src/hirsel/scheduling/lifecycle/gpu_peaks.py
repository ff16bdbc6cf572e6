"""This module learns from attempts' peaks of GPU memory, and enlarges the share of one that outgrew it."""

from __future__ import annotations

from collections import Counter
from typing import Literal

from msgspec.structs import replace

from hirsel.model.gpus.memory_caps import allowance_bytes, cap_bytes, limit_bytes
from hirsel.model.gpus.out_of_memory import out_of_gpu_memory
from hirsel.model.limits import MAX_ENLARGEMENTS, MAX_PROGRAM_RUNS, MAX_PROGRAMS
from hirsel.model.programs import Program, Run, program_key
from hirsel.model.records import Attempt, Job, Task, card_of
from hirsel.model.units import GIB, format_size
from hirsel.scheduling.lifecycle.auto_shares import program_estimate
from hirsel.scheduling.lifecycle.exit_status import Outcome
from hirsel.scheduling.lifecycle.overruns import warn, why_unattributed
from hirsel.scheduling.policy import sweep_sizes
from hirsel.scheduling.policy.share_bounds import bounds_of
from hirsel.scheduling.policy.share_estimates import enough_for, estimate, rounded
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state.pool_state import PoolState
from hirsel.scheduling.state.programs import Estimate

STEADY_SECONDS = 15.0
"""A running task is learnt from once its peak has not risen by much for this long."""
_CONTEXT_ONLY_SECONDS = 600.0
"""One that shows no more than a CUDA context is probably still loading its data, and gets longer."""
_RISE = 1.05
_UNSEEN = "no reading showed its last task on a card: it was too short, or its use cannot be attributed"


def on_reading(state: PoolState, node: NodeLedger) -> None:
    """Learn from the tasks that run on the node, without waiting for them to end."""
    for task in state.tasks_on(node) if state.programs.jobs else ():
        job, attempt = state.jobs[task.job].job, task.attempt
        if not job.spec.auto or attempt.phase != "running":
            continue
        if why := why_unattributed(attempt):
            _note_unmeasured(state, job, f"its use cannot be attributed: {why}")
        elif (run := _run_of(state, task, "running")) and run.peak_bytes:
            steady = state.programs.steady_since
            peak, since = steady.get(attempt.ticket, (0, state.now))
            if run.peak_bytes > peak * _RISE:
                _, since = steady[attempt.ticket] = run.peak_bytes, state.now
            wait = STEADY_SECONDS if run.peak_bytes > run.allowance_bytes else _CONTEXT_ONLY_SECONDS
            if _adds_to_runs(_program(state, job).runs, run, state.now - since >= wait):
                _record(state, job, task, run)
            if (sweep := state.jobs[job.id].sweep_runs) and state.now - since >= wait:
                known = sweep.runs.get(run.index)
                if run.index not in sweep.steady or not known or run.peak_bytes > known.peak_bytes * _RISE:
                    sweep.steady.add(run.index)
                    state.programs.due.add(job.id)
                    sweep_sizes.add_run(state.jobs[job.id], run)


def _adds_to_runs(runs: list[Run], run: Run, steady: bool) -> bool:
    """Say whether a running task adds to what is known. Its peak may yet rise, so it only argues for more."""
    for each in runs:
        if (each.job, each.index) == (run.job, run.index):
            return run.peak_bytes > each.peak_bytes * (_RISE if each.state == "running" else 1)
    if not steady and not runs:
        return False
    has_room = len(runs) < MAX_PROGRAM_RUNS // 2 and all(each.state == "running" for each in runs)
    return (steady and has_room) or run.peak_bytes > max(each.peak_bytes for each in runs) * _RISE


def on_attempt_ended(state: PoolState, job: Job, task: Task, result: Outcome) -> Outcome:
    """Learn from an attempt, and turn its failure into a further attempt if its share was too small."""
    if not job.spec.auto:
        if result.kind == "succeeded":
            _note_fixed_use(state, job, task)
        return result
    state.programs.due.add(job.id)
    if sweep := state.jobs[job.id].sweep_runs:
        sweep.steady.discard(task.index)
    if (run := _run_of(state, task, "succeeded")) is None:
        return result
    if reason := _why_outgrown(task.attempt, result):
        return _enlarge(state, job, task, result._replace(reason=reason), run.held_bytes)
    why = why_unattributed(task.attempt)
    if result.kind != "succeeded":
        if run.peak_bytes and not run.at_cap:
            task.least_gpu_bytes = max(task.least_gpu_bytes, enough_for(run))
        if sweep:  # the next fresh task may be of a smaller kind
            like = sweep_sizes.estimate_for(sweep, task.index, Estimate(0, ""))
            task.least_gpu_bytes = max(task.least_gpu_bytes, like.size)
    elif words := next((x.exit.gpu_oom for x in task.attempt.ranks if x.exit and x.exit.gpu_oom), None):
        _note_hidden_shortage(state, job, task, run, words)
    elif task.outgrown_bytes or (run.peak_bytes and not why):
        _record(state, job, task, run)
    else:
        _note_unmeasured(state, job, f"its use cannot be attributed: {why}" if why else _UNSEEN)
    return result


def _note_hidden_shortage(state: PoolState, job: Job, task: Task, run: Run, words: str) -> None:
    """Deal with a success whose output says that GPU memory ran out, as a script's last `echo` can cause."""
    warn(
        state,
        task,
        "gpu_oom",
        f"it printed that GPU memory ran out ({words}), but exited with status 0, so it was not run again; "
        "if a script hid the failure, begin that with `set -e`",
    )
    bounds = bounds_of(state, job.user, job.spec)
    if bounds and not _had_the_most(task, run.held_bytes, bounds.largest_bytes):
        _record(state, job, task, replace(run, state="outgrown", outgrown_bytes=run.held_bytes))
    else:
        _record(state, job, task, None)


def _had_the_most(task: Task, held: int, most: int) -> bool:
    return held >= most or (held >= most * 0.9 and task.attempt.ranks[0].place.leases[0].kind == "whole")


def _why_outgrown(attempt: Attempt, result: Outcome) -> str | None:
    """Return the evidence that GPU memory ran out. Any rank's counts, as its peers often fail before it."""
    exits = [rank.exit for rank in attempt.ranks if rank.exit]
    if result.kind == "stopped" and any(exit.halt and exit.halt.cause == "overrun" for exit in exits):
        return result.reason
    for exit in exits if result.kind == "failed" else ():
        # An earlier keeper does not search, and reports only the last lines.
        words = out_of_gpu_memory(exit.last_lines) if exit.gpu_oom is None else exit.gpu_oom
        if words:
            return f"{result.reason}, out of GPU memory ({words})"
    return None


def _enlarge(state: PoolState, job: Job, task: Task, result: Outcome, held: int) -> Outcome:
    bounds = bounds_of(state, job.user, job.spec)
    most = bounds.largest_bytes if bounds else held
    if _had_the_most(task, held, most):
        _record(state, job, task, None)  # no share would have done, so it says nothing of the others
        return result._replace(reason=f"{result.reason}; {format_size(held)} is the most that it can get")
    task.outgrown_bytes = max(task.outgrown_bytes, held)
    run = _run_of(state, task, "outgrown")
    assert run is not None
    _record(state, job, task, run)
    is_last = task.enlargements + 1 >= MAX_ENLARGEMENTS
    task.least_gpu_bytes = most if is_last else min(most, max(rounded(2 * held), enough_for(run)))
    if not job.spec.requeue:
        return result._replace(reason=f"{result.reason}; it has --no-requeue, so it gets no larger share")
    if task.enlargements >= MAX_ENLARGEMENTS:
        return result._replace(reason=f"{result.reason}; it has had a larger share {MAX_ENLARGEMENTS} times")
    task.enlargements += 1
    reason = f"{result.reason}; it runs again with a larger share"
    return result._replace(kind="fault", planned=True, outgrown=True, reason=reason)


def _run_of(state: PoolState, task: Task, phase: Literal["running", "succeeded", "outgrown"]) -> Run | None:
    """Sum up the task's attempt, if it had cards. All ranks get one size, so the largest peak decides."""
    ranks = task.attempt.ranks
    if not (holders := [rank for rank in ranks if rank.place.leases]):
        return None
    rank = max(holders, key=lambda each: each.peak_gpu_bytes or 0)
    lease, peak, gang = rank.place.leases[0], rank.peak_gpu_bytes or 0, len(ranks) > 1
    if ranks[-1].vacant:  # a launcher's peak is that of all the ranks which share a card
        peak //= max(Counter(x.uuid for each in holders for x in each.place.leases).values())
    card = card_of(lease, state.nodes[rank.place.node].record.cards)
    size, total = lease.memory_bytes, card.total_bytes if card else lease.memory_bytes
    allowance = allowance_bytes(total, gang)
    at_cap = lease.kind == "share" and allowance < cap_bytes(size, total, gang) <= peak
    at_cap = at_cap and peak <= limit_bytes(size, total, gang)
    held = min(each.place.leases[0].memory_bytes for each in holders)
    return Run(task.job, task.index, phase, peak, held, allowance, at_cap, task.outgrown_bytes)


def _program(state: PoolState, job: Job) -> Program:
    assert job.spec.auto is not None
    name = job.spec.auto.program
    return state.programs.records.get(program_key(job.user, name)) or Program(user=job.user, name=name)


def _record(state: PoolState, job: Job, task: Task, run: Run | None) -> None:
    """Put this run in place of the task's earlier one, and have the program's jobs resized if need be."""
    programs, program = state.programs, _program(state, job)
    key = program_key(program.user, program.name)
    before = program_estimate(state, key)
    others = [each for each in program.runs if (each.job, each.index) != (task.job, task.index)]
    program.runs, program.unmeasured = [*others, run][-MAX_PROGRAM_RUNS:] if run else others, None
    _save(state, program)
    if run:
        sweep_sizes.add_run(state.jobs[job.id], run)
    elif sweep := state.jobs[job.id].sweep_runs:
        sweep.runs.pop(task.index, None)
    after = programs.estimates[key] = estimate(program.runs, before.size if before else None)
    programs.due.add(job.id)
    if (before and (before.size, before.trial)) != (after and (after.size, after.trial)):
        programs.due |= programs.jobs[key]


def _note_unmeasured(state: PoolState, job: Job, why: str) -> None:
    program = _program(state, job)
    # Of several causes the first stands, or each reading would be stored.
    if not program.runs and program.unmeasured != why and program.unmeasured in (None, _UNSEEN):
        program.unmeasured = why
        _save(state, program)
        state.programs.due |= state.programs.jobs[program_key(program.user, program.name)]


def _save(state: PoolState, program: Program) -> None:
    """Store a program. A new one takes the place of its user's least recent, if that user has too many."""
    records, key = state.programs.records, program_key(program.user, program.name)
    if key not in records:
        own = [other for other, each in records.items() if each.user == program.user]
        if len(own) >= MAX_PROGRAMS:
            oldest = min(own, key=lambda other: records[other].used_at)
            del records[oldest]
            state.programs.estimates.pop(oldest, None)
            state.changes.programs[oldest] = None
    program.used_at = state.now
    records[key] = state.changes.programs[key] = program


def _note_fixed_use(state: PoolState, job: Job, task: Task) -> None:
    """Keep the share that would have done for all of a job's tasks so far, where it chose a size itself."""
    gpu = job.spec.needs.gpu
    if gpu is None or gpu.cards > 1 or gpu.only_mig:
        return
    run = _run_of(state, task, "succeeded")
    if run and run.peak_bytes and not why_unattributed(task.attempt):
        enough = -(-enough_for(run, margin=0.1) // GIB) * GIB
        most, held = job.gpu_fit or (enough, run.held_bytes)
        job.gpu_fit = max(most, enough), min(held, run.held_bytes)
