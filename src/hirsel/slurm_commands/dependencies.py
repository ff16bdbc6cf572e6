"""This module turns `--dependency` into the jobs that a job waits for."""

from __future__ import annotations

from typing import Any

from hirsel.client.line import Line
from hirsel.model.batch.ids import parse_id
from hirsel.model.errors import NotFound
from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import SlurmError, note

_OPTIONS = {"afterok": "after", "afterany": "after_any", "afternotok": "after_failure"}
_ENDED = ("succeeded", "failed", "cancelled")


def dependency_options(text: str, line: Line, name: str, user: str) -> dict[str, list[str]]:
    """Return `after`, `after_any` and `after_failure`. `name` and `user` are those of the new job."""
    if "?" in text:
        raise SlurmError("--dependency with ? is not supported: a job waits for all that it names")
    waits: dict[str, list[str]] = {}
    for entry in filter(None, text.split(",")) if text != "0" else ():
        kind, *ids = entry.split(":")
        kind, ids = ("afterany", [kind, *ids]) if kind[:1].isdigit() else (kind.lower(), ids)
        if kind == "singleton" and not ids:
            alike = line.pages("/v1/jobs", {"name": name, "user": user})
            waits.setdefault("after_any", []).extend(job["id"] for job in alike if job["name"] == name)
        elif kind in (*_OPTIONS, "after", "aftercorr", "afterburstbuffer") and ids:
            for id in ids:
                if (job := _job(line, kind, id)) and (awaited := _awaited(kind, id, job)):
                    waits.setdefault(_OPTIONS[kind], []).append(awaited)
        else:
            raise SlurmError(f"Job dependency problem: {quoted(entry)} is not like afterok:ID or singleton")
    return {option: ids for option, ids in waits.items() if ids}


def _job(line: Line, kind: str, id: str) -> dict[str, Any] | None:
    if "+" in id:
        raise SlurmError(
            f"--dependency={kind}:{id} is not supported: a wait cannot have a delay; see --begin"
        )
    try:
        job: dict[str, Any] = line.request("GET", f"/v1/jobs/{parse_id(id.removesuffix('_*'))}")
    except NotFound:
        note(f"--dependency: there is no job {id}, so this one does not wait for it")
        return None
    return job


def _awaited(kind: str, id: str, job: dict[str, Any]) -> str | None:
    """Return the id of the job to wait for, or `None` if the condition already holds."""
    if kind == "after" and (job["started_at"] or job["state"] in _ENDED):
        return None
    if kind not in _OPTIONS:
        raise SlurmError(f"--dependency={kind} is not supported; afterok, afternotok and afterany are")
    whole, _, index = str(job["id"]).partition(".")
    if not index:
        return whole
    met = {"afterok": _ENDED[:1], "afternotok": _ENDED[1:], "afterany": _ENDED}[kind]
    if job["state"] in met:
        return None
    if kind != "afterany":
        raise SlurmError(f"--dependency={kind}:{id} is not supported: a job waits for a whole array, {whole}")
    note(f"--dependency: the job waits for all of array {whole}, and not only for {id}")
    return whole
