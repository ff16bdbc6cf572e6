"""This module keeps the request of each job with `--gpu auto` at the size that its next task needs.

A pass sees only an ordinary request, so quotas, backfill and preemption need know nothing of this. When the
next task needs another size, the job starts no more until it has been resized, and a further pass follows.
"""

from __future__ import annotations

import math
from collections import Counter

from msgspec.structs import replace

from hirsel.model.jobs.spec import AUTO, AutoShare, GpuRequest, JobSpec
from hirsel.model.programs import program_key
from hirsel.model.records import Task
from hirsel.model.units import format_size
from hirsel.scheduling.policy import share_bounds, sweep_sizes
from hirsel.scheduling.policy.share_bounds import bounds_of, request_for
from hirsel.scheduling.policy.share_estimates import estimate, own_runs
from hirsel.scheduling.state.pool_state import OpenJob, PoolState
from hirsel.scheduling.state.programs import Bounds, Estimate, NextShare, SweepRuns

_MOST_BOUNDS = 256


def asks_for_auto(state: PoolState, spec: JobSpec) -> bool:
    """Say whether a new or changed job is to be sized. An offering that is named `auto` wins."""
    gpu = spec.needs.gpu
    return gpu is not None and gpu.offering == AUTO and (bool(spec.auto) or AUTO not in state.offerings)


def sized(state: PoolState, user: str, spec: JobSpec, new: AutoShare | None) -> JobSpec:
    """Return a spec that asks for `auto` with a first request, so that it can be admitted like any other."""
    auto = _usual(state, user, spec, spec.auto or new or AutoShare(spec.name), None)
    return replace(spec, auto=auto, needs=replace(spec.needs, gpu=auto.usual))


def update_tracking(state: PoolState, entry: OpenJob, before: JobSpec | None = None) -> None:
    """Begin, or cease, to size a job that has been submitted, loaded, updated or retried."""
    job = entry.job
    if before and before.auto:
        state.programs.remove_job(program_key(job.user, before.auto.program), job.id)
        entry.next_share = entry.sweep_runs = None
    if job.spec.auto and job.id in state.jobs:
        state.programs.add_job(key := program_key(job.user, job.spec.auto.program), job.id)
        if factors := job.spec.auto.factors:
            state.programs.sweeps.add(job.id)
            runs = state.programs.records[key].runs if key in state.programs.records else []
            entry.sweep_runs = SweepRuns(factors, {run.index: run for run in runs if run.job == job.id})


def review_bounds(state: PoolState) -> None:
    """Look at every job again, if a change of nodes, quotas or reservations has moved any bounds."""
    programs, before = state.programs, state.programs.bounds
    kept = before if programs.jobs and len(before) <= _MOST_BOUNDS else ()
    programs.bounds = {key: share_bounds.compute_bounds(state, key) for key in kept}
    if programs.bounds != before:
        programs.due.update(*programs.jobs.values())


def resize(state: PoolState) -> bool:
    """Bring the requests of the jobs that are due up to date, and return whether any has changed."""
    due, state.programs.due, changed = state.programs.due, set(), False
    due.update(id for id in state.programs.sweeps if state.jobs[id].awaits_resizing)
    for id in sorted(due):
        changed |= _resize(state, state.jobs[id])
    return changed


def _resize(state: PoolState, entry: OpenJob) -> bool:
    job, spec = entry.job, entry.job.spec
    assert spec.auto is not None
    if entry.preparing and entry.next_share:  # another request would throw away the instances being made
        state.programs.due.add(job.id)
        return False
    if not entry.has_tasks_to_give:  # its record goes on saying what its tasks were given
        return False
    auto, bounds = _usual(state, job.user, spec, spec.auto, entry), bounds_of(state, job.user, spec)
    gpu, share = auto.usual, NextShare(_least_bytes(auto.usual, bounds), None, auto.reason)
    if entry.sweep_runs and job.fresh and auto.learnt:
        share.wait = sweep_sizes.awaited_probe(entry, job.fresh[0][0], state.now)
        share.fresh_below = 0 if share.wait else sweep_sizes.end_of_batch(entry, state.now)
    large = [task for task in entry.first_again() if task.least_gpu_bytes > share.usual_bytes]
    if large and bounds:
        larger = request_for(bounds, large[0].least_gpu_bytes)
        alone = len(large) == len(entry.first_again()) and not job.fresh
        if alone or _may_go_first(state, entry, larger, large[0].least_gpu_bytes):
            gpu, share = larger, NextShare(share.usual_bytes, large[0].index, why_larger(large[0]))
        if entry.unplaced > 1:
            state.programs.due.add(job.id)
    stalled, entry.next_share = entry.awaits_resizing, share
    if (auto, gpu) == (spec.auto, spec.needs.gpu):
        return stalled and not entry.awaits_resizing
    job.spec = replace(spec, auto=auto, needs=replace(spec.needs, gpu=gpu))
    if auto.usual != spec.auto.usual:
        state.packer.learn(replace(spec.needs, gpu=auto.usual), entry.unplaced)
    state.save_job(entry)
    return True


def _may_go_first(state: PoolState, entry: OpenJob, gpu: GpuRequest, size: int) -> bool:
    """Say whether a large task has room now, or will have once the job's own tasks make way.

    Otherwise it would keep the rest of its array waiting on other jobs, for however long those run.
    """
    held: Counter[str] = Counter()
    for grant in entry.grants.values():
        for lease in grant.places[0].leases:
            held[lease.card_uuid] += lease.memory_bytes
    needs = replace(entry.job.spec.needs, gpu=gpu, gpu_optional=False)
    return max(held.values(), default=0) >= size or state.packer.place(needs, {}) is not None


def why_larger(task: Task) -> str:
    if task.outgrown_bytes:
        return f"this task outgrew {format_size(task.outgrown_bytes)}"
    return "this task, or one like it, has used nearly that much"


def _least_bytes(gpu: GpuRequest, bounds: Bounds | None) -> float:
    if bounds is None or gpu == bounds.largest:
        return math.inf
    return gpu.memory_bytes or bounds.generous_bytes


def program_estimate(state: PoolState, key: str) -> Estimate | None:
    programs = state.programs
    if key not in programs.records:
        return None
    if key not in programs.estimates:
        programs.estimates[key] = estimate(programs.records[key].runs)
    return programs.estimates[key]


def _usual(state: PoolState, user: str, spec: JobSpec, auto: AutoShare, entry: OpenJob | None) -> AutoShare:
    """Choose for the next task that has never run. Outside a sweep, the reason changes only with the size."""
    key, bounds = program_key(user, auto.program), bounds_of(state, user, spec)
    record, found = state.programs.records.get(key), program_estimate(state, key)
    if record and entry and entry.job.size > 1 and (own := own_runs(record.runs, entry.job.id)):
        found = estimate(own, None if auto.factors else auto.usual.memory_bytes)
    if bounds is None:
        least = GpuRequest(
            memory_bytes=share_bounds.LEAST_BYTES, isolated=bool(spec.needs.gpu and spec.needs.gpu.isolated)
        )
        return replace(auto, usual=least, reason="no card that it may use is in the pool", learnt=False)
    if found is None:
        why = (record and record.unmeasured) or "no run of this program has been measured yet"
        gpu = bounds.generous if spec.requeue else bounds.largest
        return replace(auto, usual=gpu, reason=f"a generous share, since {why}", learnt=False)
    if entry and entry.sweep_runs and entry.job.fresh:
        found = sweep_sizes.estimate_for(entry.sweep_runs, index := entry.job.fresh[0][0], found)
        if not spec.requeue and sweep_sizes.is_probe(entry, index):
            why = "the largest share, since it is the first task with one of its values, and has --no-requeue"
            return replace(auto, usual=bounds.largest, reason=why, learnt=True)
    size, reason = found.size, found.reason
    if found.trial and spec.requeue:
        size, reason = found.trial, f"{reason}, so less is tried"
    gpu = request_for(bounds, size)
    if gpu == bounds.largest and size > bounds.largest_bytes:
        reason += "; this is the most that it can get"
    if auto.learnt and gpu == auto.usual and not auto.factors:
        return auto
    return replace(auto, usual=gpu, reason=reason, learnt=True)
