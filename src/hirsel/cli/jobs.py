"""These commands list jobs, show one, and wait for them."""

from __future__ import annotations

import itertools
import os
import shlex
import time
from collections.abc import Iterable, Iterator
from typing import Any

import click

from hirsel.cli import job_text, live_usage
from hirsel.cli.job_names import find_ids, find_job
from hirsel.cli.job_text import View
from hirsel.cli.options import given, pool_time, reporting, the_pool
from hirsel.cli.printing import cut, say, show_json, show_json_list, show_lines, table
from hirsel.client.jobs import list_jobs
from hirsel.client.line import LONG_POLL
from hirsel.home.users import own_name
from hirsel.model.text import printable
from hirsel.model.units import format_duration, format_size, parse_duration

_TIMED_OUT = 124
_BATCH = 1000
"""A listing holds this many jobs in memory at a time. One that is no longer is aligned as a whole."""
_HEADING = ("ID", "USER", "NAME", "STATE", "TIME", "GPU", "NODE", *live_usage.HEADING, "NOTE")


@click.command()
@click.argument("id", required=False)
@click.option("-a", "--all", "everything", is_flag=True, help="Include the jobs that have ended.")
@click.option("--failed", is_flag=True, help="Only those that failed.")
@click.option("--state", help="Only queued, running, succeeded, failed or cancelled ones.")
@click.option("--user", help="Only this user's.")
@click.option("--name", help="Only those of this name, in any letter case. * stands for any text.")
@click.option("--node", help="Only those that run on this node, or that ran there if they have ended.")
@reporting
def jobs(
    id: str | None, everything: bool, failed: bool, state: str | None, as_json: bool, **filters: str | None
) -> None:
    """List jobs, or the tasks of the array ID."""
    if failed and state and state.lower() != "failed":
        raise click.UsageError("choose one of --failed and --state")
    state = "failed" if failed else state and state.lower()
    pool, chosen = the_pool(), given(filters)
    if empty := [name for name, value in chosen.items() if not value.strip()]:
        raise click.UsageError(f"--{empty[0]} is empty")
    if id:
        listed = list_jobs(pool.line, chosen | {"state": state}, find_job(pool, id).id)
    else:
        listed = list_jobs(pool.line, chosen | {"state": state, "all": everything})
    batches = iter(lambda: list(itertools.islice(listed, _BATCH)), [])
    if as_json:
        show_json_list(batches)
    elif first := next(batches, None):
        _show_table(itertools.chain([first], batches))
    elif chosen:
        flags = " ".join(f"--{name} {shlex.quote(value)}" for name, value in chosen.items())
        hint = "" if id or state or everything else "; --all includes those that have ended"
        say(f"no {state + ' ' if state else ''}{'task' if id else 'job'} matches {flags}{hint}")
    elif state or everything:
        say(f"there are no {state + ' ' if state else ''}{'tasks' if id else 'jobs'}")
    else:
        say("no job is queued or running; --all lists those that have ended")


def _show_table(batches: Iterable[list[View]]) -> None:
    """Print each batch as it comes. The first with another user's job adds USER, under a new heading."""
    me, all_mine, widths = own_name(), True, dict[int, int]()
    for batch in batches:
        if all_mine and any(job["user"] != me for job in batch):
            all_mine, widths = False, {}
        rows = [*([] if widths else [_HEADING]), *map(_row, batch)]
        show_lines(table([(row[0], *row[2:]) for row in rows] if all_mine else rows, widths))


def _estimate(job: View) -> str | None:
    if (at := job["estimated_start"]) is None:
        return None
    wait = at - pool_time()
    return "it should start shortly" if wait < 1 else f"it should start within {format_duration(wait)}"


def _row(job: View) -> tuple[object, ...]:
    nodes = list(dict.fromkeys(rank["node"] for rank in job["ranks"]))
    gpus = [gpu for rank in job["ranks"] for gpu in rank["gpus"]]
    gpu = job["request"]["gpu"] and job["request"]["gpu"].removesuffix(" on one card")
    if job["ranks"]:
        gpu = gpus and f"{len(gpus)} x " * (len(gpus) > 1) + format_size(gpus[0]["memory_bytes"])
    notes = [job_text.tally(job.get("tasks", {})), job_text.why(job), _estimate(job)]
    notes += [cut(job.get("last_error") or "", 200), *job.get("warnings", ())]
    return (
        job["id"],
        job["user"],
        cut(job.get("line") or job["name"], 40) if "parameters" not in job else job_text.parameters(job, 120),
        "held" if job["held"] and job["state"] == "queued" else job["state"],
        _run_time(job),
        gpu + " (simulated)" * any(one["simulated"] for one in gpus) if gpu else None,
        cut(",".join(nodes), 30) or None,
        *live_usage.cells(job.get("live")),
        "; ".join(filter(None, notes)),
    )


def _run_time(job: View) -> str | None:
    if job["started_at"] is None:
        return None
    last = (job.get("attempts") or [job])[-1]  # a job that is cancelled in the queue ends after its attempt
    return format_duration((last["ended_at"] or job["ended_at"] or pool_time()) - job["started_at"])


@click.command()
@click.argument("id")
@reporting
def show(id: str, as_json: bool) -> None:
    """Show all there is to know of a job or a task.

    ID may also be the job's name, or `last`. Either means your latest such job.
    """
    job = find_job(the_pool(), id).show()
    if as_json:
        show_json(job)
    else:
        show_lines(table([(label, value) for label, value in _facts(job) if value is not None]))


def _facts(job: View) -> Iterator[tuple[str, object]]:
    yield from (("job", job["id"]), ("name", job["name"]), ("user", job["user"]))
    yield "state", job["state"] + " (held)" * job["held"]
    yield from (("reason", job_text.why(job)), ("estimate", _estimate(job)), ("exit code", job["exit_code"]))
    yield from (
        ("command", shlex.join(job.get("arguments") or job["command"]) or None),
        ("line", job.get("line")),
        *job_text.sweep_facts(job),
        ("folder", job["cwd"]),
        ("commit", job_text.commit(job)),
        ("snapshot", job_text.snapshot(job)),
    )
    yield from (("asked for", job_text.asked_for(job["request"])), ("rules", job_text.rules(job["request"])))
    if image := job.get("image"):
        pinned = image["digest"] and image["digest"] not in image["name"]
        yield "image", image["name"] + (f"@{image['digest']}" if pinned else "")
        yield from (("mount", f"{x['host']}:{x['inside']}" + ":ro" * x["read_only"]) for x in image["mounts"])
    if server := job.get("server"):
        yield "port", f"{server['address']} on {server['node']}; `hirsel forward {job['id']}` brings it here"
    elif "port" in job:
        yield "port", f"{job['port'] or 'a free one'}, while it runs"
    if notify := job.get("notify"):
        yield "notify", f"{', '.join(notify['services'])} on {', '.join(notify['events'])}"
        yield from (("", problem) for problem in notify["problems"])
    if "tasks" in job:
        yield "tasks", f"{job['array']}: {job_text.tally(job['tasks'])}"
        yield "failed", job["failed_tasks"] or None
        yield from (("", hint) for hint in job_text.retry_hint(job))
    for label in ("submitted", "started", "ended"):
        if at := job[f"{label}_at"]:
            yield label, time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))
    yield "run time", _run_time(job)
    for rank in job["ranks"]:
        pid = f", pid {rank['pid']}" if rank["pid"] else ""
        yield f"rank {rank['rank']}", f"on {rank['node']} with {job_text.holding(rank)}{pid}"
        yield from (("output", path) for path in rank["log_files"])
    usage = job.get("usage") or {}
    if auto := job.get("auto_share"):
        yield from (("GPU share", f"{auto['share']}: {auto['reason']}"), ("program", auto["program"]))
    yield from (("GPU use", job_text.gpu_usage(usage)), ("advice", job.get("advice")))
    yield "uses now", live_usage.in_words(job.get("live"))
    yield "peak RAM", usage.get("peak_ram_bytes") and format_size(usage["peak_ram_bytes"])
    yield from (("warning", warning) for warning in job.get("warnings", ()))
    yield "step", job.get("step")
    if job.get("checkpoint_step") is not None and job["checkpoint_dir"]:
        yield "checkpoint", f"step {job['checkpoint_step']:,} in {job['checkpoint_dir']}"
    for attempt in job.get("attempts", ()):
        if job["attempt"] > 1 or not job["ranks"] or attempt["resumed_step"] is not None:
            yield f"attempt {attempt['attempt']}", job_text.story(attempt)
    yield from (("" if at else "last lines", line) for at, line in enumerate(job_text.last_lines(job)))


@click.command()
@click.argument("ids", nargs=-1, metavar="ID...")
@click.option("--all", "everything", is_flag=True, help="Wait until no job is queued or running.")
@click.option("--timeout", metavar="DURATION", help="Give up after this long, with status 124.")
@reporting
def wait(ids: tuple[str, ...], everything: bool, timeout: str | None, as_json: bool) -> int:
    """Wait for jobs to end; exit with 0 only if all succeeded.

    --all also counts submitted jobs that have ended since it was last used.
    """
    if bool(ids) == everything:
        raise click.UsageError("name the jobs to wait for, or pass --all")
    pool, limit = the_pool(), None if timeout is None else parse_duration(timeout, "--timeout")
    ids, watched = tuple(find_ids(pool, ids)), os.isatty(2)
    reports = pool.line.progress(None if everything else list(ids), limit, 0.25 if watched else LONG_POLL)
    try:
        for report in _with_bar(reports) if watched else reports:
            last = report
    except TimeoutError:
        say(f"gave up after {timeout}: {job_text.tally(last['tasks'])}")
        return _TIMED_OUT
    if as_json:
        show_json(
            {key: last[key] for key in ("tasks", "unsuccessful", "unsuccessful_jobs")}
            if everything
            else pool.wait(ids)
        )
    for job in last["unsuccessful_jobs"]:
        say("\n".join([job_text.ending(job), *job_text.last_lines(job), *job_text.retry_hint(job)]))
    if more := last["unsuccessful"] - len(last["unsuccessful_jobs"]):
        say(f"{more:,} more did not succeed; `hirsel jobs --failed` lists the failures")
    return int(last["unsuccessful"] > 0)


def _with_bar(reports: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    columns = (
        BarColumn(20),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
        row = bar.add_task("", total=None)
        for report in reports:
            tasks, total = report["tasks"], sum(report["tasks"].values())
            text = printable("; ".join(filter(None, [job_text.tally(tasks), report["reason"]])))
            ended = total - tasks.get("queued", 0) - tasks.get("running", 0)
            bar.update(
                row, total=total, completed=ended, description=cut(text, max(20, bar.console.width - 45))
            )
            yield report
