"""Each function here works out one thing that Slurm says of a job, for one row of a `Table`.

A parameter names another of these functions, or else a column of the pool's compact listing. `slurm_KEY` is
the annotation `slurm.KEY`. A table thus asks the pool only for what the values that are printed need.
"""

from __future__ import annotations

import math
import os
from functools import cache

from hirsel.model.batch import file_names, hostlists
from hirsel.model.batch.ids import display_id, numeric_id
from hirsel.model.limits import MAX_PRIORITY
from hirsel.slurm_commands.reports import text
from hirsel.slurm_commands.reports.states import CODES, FAILURES, REASONS
from hirsel.slurm_commands.site import read_site

_site = cache(read_site)
_DEPENDENCIES = {"start": "after", "end": "afterany", "succeed": "afterok", "fail": "afternotok"}


def index_text(index: int | None, indices: str | None, max_parallel: int | None) -> str | None:
    if indices is None:
        return None if index is None else str(index)
    return f"{indices}%{max_parallel}" if max_parallel else indices


def job_id(job: int, index: int | None, indices: str | None, max_parallel: int | None) -> str:
    if indices is None:
        return str(job) if index is None else f"{job}_{index}"
    return f"{job}_{indices}" if indices.isdecimal() else f"{job}_[{index_text(None, indices, max_parallel)}]"


def own_number(job: int, index: int | None) -> int:
    return numeric_id(job, index)


def step_id(job_id: str, step: str | None) -> str:
    return job_id if step is None else f"{job_id}.{step}"


def raw_id(job: int, index: int | None, last_index: int | None, step: str | None) -> str:
    """The last element has the array's own number, as in Slurm. Snakemake looks for the array by it."""
    return step_id(str(numeric_id(job, None if index == last_index else index)), step)


def state_name(state: str, cause: str | None) -> str:
    if cause == "stopping":
        return "COMPLETING"
    if state == "queued":
        return "PENDING"
    if state == "failed":
        return FAILURES.get(cause, "FAILED")
    return "COMPLETED" if state == "succeeded" else state.upper()


def state_code(state_name: str) -> str:
    return CODES[state_name]


def recorded_state(state_name: str) -> str:
    """Slurm's accounting knows no COMPLETING."""
    return "RUNNING" if state_name == "COMPLETING" else state_name


def state_and_canceller(recorded_state: str, reason: str | None, step: str | None) -> str:
    if recorded_state != "CANCELLED" or step or not reason or not reason.startswith("it was cancelled by "):
        return recorded_state
    uid = text.account_of(reason.rpartition(" ")[2])[0]
    return f"CANCELLED by {uid}" if uid.isdecimal() else recorded_state


def reason_code(state: str, cause: str | None) -> str:
    return REASONS.get(cause) or ("NonZeroExitCode" if state == "failed" else "None")


def nodes_or_reason(state: str, reason_code: str, node_list: str) -> str:
    return f"({reason_code})" if state == "queued" or state == "failed" else node_list


def partition(slurm_partition: str | None) -> str:
    return slurm_partition or _site().default_partition


def node_names(rank_nodes: list[str] | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(rank_nodes)) if rank_nodes else ()


def node_list(rank_nodes: list[str] | None) -> str:
    return hostlists.compress(node_names(rank_nodes)) if rank_nodes else ""


def node_count(rank_nodes: list[str] | None, nodes: int | None) -> int:
    return len(set(rank_nodes)) if rank_nodes else nodes or 1


def batch_host(rank_nodes: list[str] | None) -> str:
    return rank_nodes[0] if rank_nodes else "n/a"


def requested_nodes(on: list[str]) -> str:
    return hostlists.compress(term for term in on if "=" not in term)


def excluded_nodes(exclude: list[str]) -> str:
    return requested_nodes(exclude)


def task_count(slurm_ntasks: str | None, slurm_command: str | None, node_count: int, ranks: int) -> int:
    return (
        int(slurm_ntasks)
        if slurm_ntasks and slurm_ntasks.isdecimal()
        else node_count
        if slurm_command
        else ranks
    )


def cpus_per_task(slurm_cpus_per_task: str | None, slurm_command: str | None, cpus: float) -> str:
    return slurm_cpus_per_task or str(1 if slurm_command else math.ceil(cpus))


def requested_cpus(cpus: float, ranks: int) -> int:
    return math.ceil(cpus * ranks)


def cpu_count(held_millicpus: int | None, requested_cpus: int) -> int:
    return requested_cpus if held_millicpus is None else math.ceil(held_millicpus / 1000)


def requested_memory(memory_bytes: int, ranks: int) -> int:
    return memory_bytes * ranks


def node_memory(requested_memory: int, node_count: int) -> str:
    return text.size(requested_memory // node_count)


def least_memory(slurm_mem_per_cpu: str | None, node_memory: str) -> str:
    per_cpu = slurm_mem_per_cpu and slurm_mem_per_cpu.isdecimal() and int(slurm_mem_per_cpu)
    return text.size(per_cpu * text.MIB) if per_cpu else node_memory


def requested_tres(
    requested_cpus: int, requested_memory: int, nodes: int | None, gpus: int, ranks: int
) -> str:
    return text.tres(requested_cpus, requested_memory, nodes or 1, gpus * ranks)


def allocated_tres(
    cpu_count: int, held_memory_bytes: int | None, node_count: int, held_gpus: int | None
) -> str:
    return "" if held_gpus is None else text.tres(cpu_count, held_memory_bytes or 0, node_count, held_gpus)


def tres_per_node(
    slurm_gres: str | None, slurm_command: str | None, gpus: int, ranks: int, node_count: int
) -> str:
    if slurm_gres or slurm_command or not gpus:
        return f"gres:{slurm_gres}" if slurm_gres else "N/A"
    return f"gres:gpu:{-(-gpus * ranks // node_count)}"


def tres_per_job(slurm_gpus: str | None, slurm_gres: str | None, slurm_gpus_per_task: str | None) -> str:
    return f"gres:gpu:{slurm_gpus}" if slurm_gpus and not slurm_gres and not slurm_gpus_per_task else "N/A"


def elapsed(started_at: float | None, ended_at: float | None, now: float) -> int:
    return 0 if started_at is None else max(0, int(ended_at or now) - int(started_at))


def time_used(elapsed: int) -> str:
    return text.short_duration(elapsed) if elapsed else "0:00"


def time_waited(submitted_at: float, started_at: float | None, ended_at: float | None, now: float) -> int:
    return max(0, int(started_at or ended_at or now) - int(submitted_at))


def start_time(
    started_at: float | None, ended_at: float | None, begin: float | None, estimated_start: float | None
) -> float | None:
    return started_at or ended_at or estimated_start or begin


def end_time(start_time: float | None, ended_at: float | None, time: float | None) -> float | None:
    return ended_at or (start_time + time if start_time and time else None)


def eligible_time(submitted_at: float, begin: float | None, cause: str | None) -> float | None:
    return None if cause in ("held", "held_by_admin", "dependency") else max(submitted_at, begin or 0)


def queue_priority(priority: int, cause: str | None) -> int:
    """Slurm's priorities are above 0, except those of held jobs."""
    return 0 if cause == "held" or cause == "held_by_admin" else priority + MAX_PRIORITY + 1


def dependency(
    awaits_success: list[int],
    awaits_end: list[int],
    after_failure: list[int],
    unmet: list[tuple[str, int, int | None, float]],
    any_condition: bool,
    after_each: list[int],
    cause: str | None,
) -> str:
    waits = [f"afterok:{other}" for other in awaits_success]
    waits += (f"{'afternotok' if other in after_failure else 'afterany'}:{other}" for other in awaits_end)
    waits += (
        f"{_DEPENDENCIES[event]}:{display_id(job, task)}" + f"+{math.ceil(delay / 60)}" * bool(delay)
        for event, job, task, delay in unmet
    )
    waits += (f"aftercorr:{other}_*" for other in after_each if cause == "dependency")
    return ("?" if any_condition else ",").join(f"{each}(unfulfilled)" for each in waits) or "(null)"


def restarts(attempts: int, state: str, cause: str | None) -> int:
    waits = state == "queued" and cause not in ("starting", "stopping")
    return attempts if waits else max(0, attempts - 1)


def exit_pair(exit_code: int | None, signal: int | None) -> str:
    return f"0:{signal}" if signal else f"{exit_code or 0}:0"


def recorded_exit_pair(exit_pair: str, state_name: str, step: str | None) -> str:
    """In Slurm's accounting, the signal that stopped a job shows only on its steps."""
    if state_name == "OUT_OF_MEMORY":
        return "0:125"
    return "0:0" if step is None and state_name in ("CANCELLED", "TIMEOUT") else exit_pair


def is_batch(slurm_command: str | None) -> int:
    return int(slurm_command in ("sbatch", None))


def command_path(slurm_script: str | None, slurm_command: str | None, command: list[str] | None) -> str:
    return slurm_script or (" ".join(command) if command and not slurm_command else "(null)")


def work_dir(slurm_workdir: str | None, cwd: str | None) -> str:
    return slurm_workdir or cwd or "(null)"


def stdout_path(
    slurm_output: str | None, job: int, index: int | None, name: str, user: str, batch_host: str
) -> str:
    if not slurm_output:
        return "(null)"
    node = "%N" if batch_host == "n/a" else batch_host
    return file_names.fill(slurm_output, job=job, index=index, name=name, user=user, node=node)


def error_pattern(slurm_error: str | None, slurm_output: str | None) -> str | None:
    return slurm_error or slurm_output


def stderr_path(
    error_pattern: str | None, job: int, index: int | None, name: str, user: str, batch_host: str
) -> str:
    return stdout_path(error_pattern, job, index, name, user, batch_host)


def stdin_path(slurm_input: str | None) -> str:
    return slurm_input or os.devnull
