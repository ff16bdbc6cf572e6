"""These are the changes that `scontrol` makes to jobs: requeuing, holding, releasing and updating."""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Callable
from typing import Any

from hirsel.client.line import Line
from hirsel.model.batch import hostlists
from hirsel.model.batch.ids import display_id
from hirsel.model.errors import BadRequest, Conflict, Denied, NotFound
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.limits import MAX_ARRAY_LENGTH, MAX_PRIORITY
from hirsel.slurm_commands.dependencies import add_dependencies
from hirsel.slurm_commands.errors import SlurmError, say
from hirsel.slurm_commands.reports.options import caller, parse_ids, split_list
from hirsel.slurm_commands.reports.table import fetch
from hirsel.slurm_commands.site import read_site
from hirsel.slurm_commands.units import parse_begin, parse_count, parse_time

Job = dict[str, Any]
_ANNOTATIONS = ("account", "comment", "qos", "wckey")


def find_jobs(line: Line, words: list[str]) -> list[Ref]:
    """Return the jobs of words such as `7`, `7_[1-3],8`, `jobid=7` and `name=sweep`."""
    refs: list[Ref] = []
    for key, _, value in (word.rpartition("=") for word in words):
        if key.lower() in ("name", "jobname"):
            table = fetch(line, ["name"], names=[value], users=[caller(line)]).where("name", [value])
            if not len(table):
                raise SlurmError(f"you have no unfinished job named {value}")
            refs += map(Ref, table["job"])
        elif key.lower() in ("", "job", "jobid"):
            named = parse_ids(split_list(value))
            if step := next((each for each in named if each.step), None):
                raise SlurmError(f"Invalid job id: {display_id(*step.ref)}.{step.step} is a step")
            refs += (each.ref for each in named)
        else:
            raise SlurmError(f"{key}= is not supported here")
    if not refs:
        raise SlurmError("No job identification provided")
    return list(dict.fromkeys(refs))


def for_each(refs: list[Ref], change: Callable[[Ref], object]) -> int:
    """Change each job, and return the exit status. One that is refused does not stop the others."""
    status = 0
    for ref in refs:
        try:
            change(ref)
        except (BadRequest, Conflict, Denied, NotFound, SlurmError) as error:
            cause = "Invalid job id specified" if isinstance(error, NotFound) else error
            say(f"error: {cause} for job {display_id(*ref)}")
            status = 1
    return status


def requeue(line: Line, refs: list[Ref], hold: bool) -> int:
    # A job that requeues itself is sent SIGTERM, with this process. Its caller must still see success.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def change(ref: Ref) -> None:
        if (
            line.request("GET", f"/v1/jobs/{ref}").get("annotations", {}).get("slurm.command", "sbatch")
            != "sbatch"
        ):
            raise SlurmError("Only batch jobs are accepted or processed")
        line.request("POST", f"/v1/jobs/{ref}/requeue", {"hold": hold})

    return for_each(refs, change)


def set_hold(line: Line, refs: list[Ref], held: bool) -> int:
    return for_each(refs, lambda ref: line.request("POST", f"/v1/jobs/{ref}/{'hold' if held else 'resume'}"))


def update(line: Line, refs: list[Ref], settings: dict[str, str]) -> int:
    """Apply `Key=value` settings, whose keys are in lower case."""
    known = (*_OPTIONS, *_ANNOTATIONS, "partition", "dependency")
    for key in settings:
        if key.rstrip("+-") != "timelimit" and key not in known:
            raise SlurmError(f"Update of this parameter is not supported: {key}={settings[key]}")
    if not settings:
        raise SlurmError("No changes specified")

    def change(ref: Ref) -> None:
        job = line.request("GET", f"/v1/jobs/{ref}")
        if job["state"] not in ("queued", "running"):
            raise SlurmError("Job has already finished")
        line.request("POST", f"/v1/jobs/{ref}/update", _changes(line, job, settings))

    return for_each(refs, change)


def _changes(line: Line, job: Job, settings: dict[str, str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    annotations = {
        f"slurm.{key}": value
        for key, value in settings.items()
        if key in (*_ANNOTATIONS, "partition", "nice", "dependency")
    }
    for key, value in settings.items():
        if key.startswith("timelimit"):
            changes["time"] = _time_limit(job, key.removeprefix("timelimit") + value)
        elif key == "partition":
            changes |= _partition(job, value)
        elif key == "dependency":
            changes["dependencies"] = _dependencies(line, job, value)
        elif key in _OPTIONS:
            changes |= _OPTIONS[key](value)
    return changes | ({"annotations": annotations} if annotations else {})


def _dependencies(line: Line, job: Job, text: str) -> dict[str, Any]:
    """Write each wait of a `--dependency` as a condition, which is the form that an update takes."""
    if re.search("(?i)singleton|aftercorr", text):
        raise SlurmError("singleton and aftercorr can be given only at submission")
    body: dict[str, Any] = {"options": {}, "batch": {}}
    add_dependencies(body, text, line, job["user"], False)
    waits = body["options"] | body["batch"]
    events = {"after": "succeed", "after_any": "end", "after_failure": "fail"}
    whole = [{"job": int(id), "event": event} for key, event in events.items() for id in waits.get(key, ())]
    return {"conditions": whole + waits.get("conditions", []), "any_condition": "?" in text}


def _time_limit(job: Job, text: str) -> float | str:
    if text[:1] not in ("+", "-") or text == "-1":
        return parse_time(text, "TimeLimit") or "none"
    if job["request"]["time"] is None:
        raise SlurmError("there is no time limit to change")
    seconds = float(job["request"]["time"]) + int(f"{text[0]}{parse_time(text[1:], 'TimeLimit') or 0}")
    if seconds <= 0:
        raise SlurmError("TimeLimit would leave no time")
    return seconds


def _partition(job: Job, name: str) -> dict[str, Any]:
    site = read_site()
    before = site.partitions.get(
        job.get("annotations", {}).get("slurm.partition", site.default_partition), ()
    )
    if job["state"] != "queued":
        raise SlurmError("Job is no longer pending execution")
    if (after := site.partitions.get(name, ())) == before:
        return {}
    if set(job["request"]["on"]) != set(before):
        raise SlurmError(
            "Partition cannot be changed beside a node list or a constraint; use `hirsel update --on`"
        )
    return {"on": list(after)}


def _nice(text: str) -> dict[str, Any]:
    if not re.fullmatch(r"[-+]?[0-9]{1,10}", text) or abs(int(text)) > MAX_PRIORITY:
        raise SlurmError(f"Invalid Nice value: {text}")
    return {"priority": -int(text)}


def _throttle(text: str) -> dict[str, Any]:
    return {"max_parallel": parse_count(text, "ArrayTaskThrottle", least=0) or MAX_ARRAY_LENGTH}


_OPTIONS: dict[str, Callable[[str], dict[str, Any]]] = {
    **dict.fromkeys(("name", "jobname"), lambda text: {"name": text}),
    **dict.fromkeys(
        ("starttime", "eligibletime"),
        lambda text: {"begin": max(parse_begin(text, "StartTime"), time.time())},
    ),
    **dict.fromkeys(("reservation", "reservationname"), lambda text: {"reservation": text or "none"}),
    "arraytaskthrottle": _throttle,
    "excnodelist": lambda text: {"exclude": hostlists.expand(text)},
    "nice": _nice,
}
"""These settings are options of `hirsel update`."""
