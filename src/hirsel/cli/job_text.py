"""These functions describe jobs in plain words."""

from __future__ import annotations

from typing import Any

from hirsel.cli.printing import cut
from hirsel.model.text import counted, first_of
from hirsel.model.units import format_cpus, format_duration, format_size

View = dict[str, Any]


def holding(rank: View) -> str:
    """Describe what a rank holds, as in `10 GiB of card 0 (A100) and 1 CPU`."""
    gpus = [
        (f"{format_size(gpu['memory_bytes'])} of " if gpu["kind"] == "share" else "")
        + (f"a MIG instance of {format_size(gpu['memory_bytes'])} on " if gpu["kind"] == "mig" else "")
        + f"card {gpu['uuid'] if gpu['index'] is None else gpu['index']} "
        + f"({'simulated ' * gpu['simulated']}{gpu['model'] or 'GPU'})"
        for gpu in rank["gpus"]
    ]
    parts = [*(gpus or ["no GPU"]), format_cpus(round(rank["cpus"] * 1000))]
    if rank["memory_bytes"]:
        parts.append(f"{format_size(rank['memory_bytes'])} of RAM")
    return ", ".join(parts[:-1]) + " and " + parts[-1]


def placement(ranks: list[View]) -> str:
    if len(ranks) == 1:
        return f"on {ranks[0]['node']} with {holding(ranks[0])}"
    lines = [f"rank {rank['rank']} on {rank['node']} with {holding(rank)}" for rank in ranks[:8]]
    more = [f"and {len(ranks) - 8} more"] if len(ranks) > 8 else []
    return "\n".join([f"as {len(ranks)} ranks:", *lines, *more])


def gpu_usage(usage: View | None) -> str | None:
    if not usage or not usage["gpu_memory_bytes"]:
        return None
    peak, mean = usage["peak_gpu_memory_bytes"], usage["mean_utilization"]
    held = format_size(usage["gpu_memory_bytes"])
    memory = (
        f"peak GPU memory {format_size(peak)} of its {held}" if peak else f"no use of its {held} was seen"
    )
    return memory + ("" if mean is None else f"; mean utilisation of its card {mean:.0f}%")


def asked_for(request: View) -> str:
    parts = [request["gpu"] or "no GPU", format_cpus(round(request["cpus"] * 1000))]
    if request["gpu"] and request["gpu_model"]:
        parts[0] += f" ({' or '.join(request['gpu_model'])})"
    if request["device_policy"] == "cuda-preferred":
        parts[0] += " if free"
    if request["memory_bytes"]:
        parts.append(f"{format_size(request['memory_bytes'])} of RAM")
    text = ", ".join(parts)
    if request["most_ranks"]:
        text += f" for each of {request['ranks']} to {request['most_ranks']} ranks"
    elif request["ranks"] != 1:
        text += " on each node" if request["each_node"] else f" for each of {request['ranks']} ranks"
    text += f", on {','.join(request['on'])}" if request["on"] else ""
    return text + (f", not on {','.join(request['exclude'])}" if request.get("exclude") else "")


def rules(request: View) -> str:
    parts = [
        f"time {format_duration(request['time'])}" if request["time"] else "no time limit",
        f"grace {format_duration(request['grace'])}",
        *([] if request["retries"] is None else [f"retries {request['retries']}"]),
        f"priority {request['priority']}",
    ]
    if request["stall_after"]:
        parts.append(f"stalled after {format_duration(request['stall_after'])}")
    if request.get("signal"):
        parts.append(
            f"signal {request['signal']} {format_duration(request['signal_before'])} before its limit"
        )
    if request.get("begin"):
        from hirsel.model.dates import format_time

        parts.append(f"not before {format_time(request['begin'])}")
    if request.get("reservation"):
        parts.append(f"reservation {request['reservation']}")
    if not request["requeue"]:
        parts.append("no requeue")
    if request.get("requeue_at_limit"):
        parts.append("requeue at limit")
    parts += [key.replace("_", " ") for key in ("preemptible", "mpi", "own_dvm", "launcher") if request[key]]
    if request["max_parallel"]:
        parts.append(f"{counted(request['max_parallel'], 'task')} at once")
    parts += [
        f"{key.replace('_', ' ')} {','.join(request[key])}" for key in ("after", "after_any") if request[key]
    ]
    return ", ".join(parts)


def commit(job: View) -> str | None:
    if not (submitted := job.get("commit")):
        attempts = job.get("attempts")
        return attempts[-1].get("commit") if attempts else None
    return str(submitted) + {True: " (dirty)", False: " (clean)", None: ""}[job["dirty"]]


def snapshot(job: View) -> str | None:
    if not (stored := job.get("snapshot")):
        return None
    restore = f"hirsel fetch {job['id'].partition('.')[0]} FOLDER --code"
    return f"{stored['id'][:12]} of {stored['root']}; `{restore}` restores it"


def story(attempt: View) -> str:
    """Describe an attempt, as in `on a, b: resumed from step 20, reached step 45; node b was lost`."""
    verbs = {"resumed_step": "resumed from", "step": "reached", "checkpoint_step": "saved"}
    steps = ", ".join(
        f"{verb} step {attempt[key]:,}" for key, verb in verbs.items() if attempt[key] is not None
    )
    end = attempt["reason"] or ("succeeded" if attempt["ended_at"] else "under way")
    ranks = f" as {attempt['ranks']} ranks" if attempt["ranks"] > 1 else ""
    ranks += f" at commit {attempt['commit'][:12]}" if attempt.get("commit") else ""
    return f"on {', '.join(attempt['nodes'])}{ranks}: " + "; ".join(filter(None, [steps, end]))


def parameters(job: View, most: int) -> str:
    """List a task's parameters, as in `lr=0.1 seed=3`. If they are too long, each value is cut."""
    for longest in (most, 40, 20):
        text = " ".join(f"{name}={cut(value, longest)}" for name, value in job["parameters"].items())
        if len(text) <= most:
            break
    return cut(text, most)


def sweep_facts(job: View) -> list[tuple[str, str]]:
    """Return what `show` says of a sweep, or of a task's parameters and results."""
    facts = [("parameter", f"{name}={value}") for name, value in job.get("parameters", {}).items()]
    if columns := [each for each in job.get("sweep", ()) if each["values"] is None]:
        names = first_of([column["name"] for column in columns])
        facts.append(("each row", f"{counted(columns[0]['count'], 'row')} of {names}"))
    facts += [("grid", f"{x['name']}={x['values']}") for x in job.get("sweep", ()) if x["values"] is not None]
    return facts + [("result", f"{name}={format_value(x)}") for name, x in job.get("results", {}).items()]


def format_value(value: object) -> str:
    """Write a value for people to read: a number to six digits, and a text cut short."""
    if isinstance(value, str):
        return cut(value, 60)
    if isinstance(value, float):
        return f"{value:.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:.6g}"
    return "-" if value is None else str(value).lower()


def tally(tasks: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in tasks.items() if count)


def ending(job: View) -> str:
    """Say how a job ended, as in `job 3 failed: exited with status 1`."""
    verb = "was cancelled" if job["state"] == "cancelled" else job["state"]
    reason = (job["reason"] or "").removeprefix("it was cancelled")
    return f"job {job['id']} {verb}" + (reason if reason[:1] in ("", " ") else f": {reason}")


def why(job: View) -> str | None:
    """Say why a job waits and for whom, or why it did not succeed."""
    blockers = job.get("blocked_by")
    return f"{job['reason']}; {blockers['text']}" if blockers else job["reason"]


def last_lines(job: View) -> list[str]:
    if not job.get("last_lines"):
        return []
    from hirsel.model.screen import screen_lines

    return [f"| {line}" for line in screen_lines(job["last_lines"])]


def retry_hint(job: View) -> list[str]:
    if not job.get("failed_tasks"):
        return []
    return [
        f"`hirsel jobs {job['id']} --failed` lists them; `hirsel retry {job['id']} --failed` reruns them."
    ]
