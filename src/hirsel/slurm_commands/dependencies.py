"""This module turns `--dependency` into what a job waits for."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import Any

from hirsel.client.line import Line
from hirsel.model.batch.ids import parse_id
from hirsel.model.errors import NotFound
from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import SlurmError, note

_EVENTS = {"after": "start", "afterany": "end", "afterok": "succeed", "afternotok": "fail"}
_EVENTS |= {"aftercorr": "succeed", "afterburstbuffer": "end"}
_ID = re.compile(r"([0-9]{1,18}(?:_[0-9]{1,18})?)(?:_\*)?(?:\+([0-9]{1,7}))?")


def add_dependencies(body: dict[str, Any], text: str, line: Line, user: str, array: bool) -> None:
    """Add the waits to a submission. The common ones become `--after` and `--after-any`."""
    options, batch, any_one = body["options"], body["batch"], "?" in text
    if any_one and re.search(r"(?i)singleton|aftercorr|\+", text):
        raise SlurmError("--dependency: singleton, aftercorr and a delay are not supported together with ?")
    conditions = []
    for kind, id, minutes in _entries(text):
        if kind == "singleton":
            _follow_namesakes(options, line, user)
            continue
        if (job := _job(line, id)) is None:
            if any_one:
                return
            continue
        whole, _, index = str(job["id"]).partition(".")
        if minutes and kind != "after":
            note(f"--dependency: +{minutes} is ignored, as in Slurm, since only after takes a delay")
        if kind == "aftercorr" and array and (index or job.get("array")):
            batch.setdefault("after_each", []).append(int(whole))
        elif any_one or index or kind == "after":
            since = job["ended_at"] if job.get("array") else job["started_at"] or job["ended_at"]
            delay = 60 * minutes * (kind == "after") - (max(0, time.time() - since) if since else 0)
            task = int(index) if index else None
            conditions.append(
                {"job": int(whole), "task": task, "event": _EVENTS[kind], "delay": max(0, delay)}
            )
        elif kind == "afternotok":
            batch.setdefault("after_failure", []).append(int(whole))
        else:
            options.setdefault("after" if _EVENTS[kind] == "succeed" else "after_any", []).append(whole)
    if conditions:
        batch |= {"conditions": conditions, "any_condition": any_one}


def _entries(text: str) -> Iterator[tuple[str, str, int]]:
    """Yield each kind, id and delay. As in Slurm, one `?` anywhere makes all of them alternatives."""
    for entry in filter(None, re.split("[,?]", text)) if text != "0" else ():
        kind, *ids = entry.split(":")
        kind, ids = ("afterany", [kind, *ids]) if kind[:1].isdigit() else (kind.lower(), ids)
        matches = [match for id in ids if (match := _ID.fullmatch(id))]
        if kind == "singleton" and not ids:
            yield kind, "", 0
        elif kind in _EVENTS and len(matches) == len(ids) > 0:
            yield from ((kind, match[1], int(match[2] or 0)) for match in matches)
        else:
            raise SlurmError(f"Job dependency problem: {quoted(entry)} is not like afterok:ID or singleton")


def _follow_namesakes(options: dict[str, Any], line: Line, user: str) -> None:
    """Wait for the user's unfinished jobs of this name."""
    name = options["name"]
    alike = line.pages("/v1/jobs", {"name": name, "user": user})
    if ids := [job["id"] for job in alike if job["name"] == name]:
        options.setdefault("after_any", []).extend(ids)


def _job(line: Line, id: str) -> dict[str, Any] | None:
    try:
        job: dict[str, Any] = line.request("GET", f"/v1/jobs/{parse_id(id)}")
    except NotFound:
        note(f"--dependency: there is no job {id}, so this one does not wait for it")
        return None
    return job
