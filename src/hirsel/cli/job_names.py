"""This module finds the jobs that a user means by an id, a name, `last` or a range of ids."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import Any

from hirsel.cli.printing import say
from hirsel.client.jobs import Job, list_jobs
from hirsel.client.pool import InnerPool
from hirsel.model.errors import BadRequest, NotFound
from hirsel.model.text import counted, first_of, quoted

UNFINISHED, ENDED = ("queued", "running"), ("succeeded", "failed", "cancelled")
ANY_STATE = UNFINISHED + ENDED
_NUMBER = "([0-9]{1,18})"
_ID = r"[-+0-9.\s]*"
"""A word of these characters alone is read as an id, even a mistyped one, and never as a name."""
_JOB_RANGE = f"{_NUMBER}-{_NUMBER}"
_TASK_RANGE = rf"(.+)\.{_NUMBER}-(?:\1\.)?{_NUMBER}"


def find_job(pool: InnerPool, word: str, *, only: bool = False) -> Job:
    """Return the job or the task with this id, or the caller's latest job of this name, or their `last`.

    With `only`, a name means the one such job that has not ended, and is refused if there are several.
    """
    if re.fullmatch(_ID, word):
        if re.fullmatch(_JOB_RANGE, word) or re.fullmatch(_TASK_RANGE, word):
            raise BadRequest(f"{quoted(word)} is a range, and only one job's id or name can stand here")
        return pool.job(word)
    user = pool.request("GET", "/v1/me")["user"]
    if id := _named(pool, user, word, only):
        return pool.job(id)
    if (task := re.fullmatch(rf"(.+)\.{_NUMBER}", word)) and (id := _named(pool, user, task[1], only)):
        return pool.job(f"{id}.{task[2]}")
    if word == "last":
        raise NotFound(f"{user} has no job yet, so none is the last")
    raise NotFound(
        f"{quoted(word)} is not a job id, and {user} has no job of that name; "
        "`hirsel jobs --all` lists the ids and the names"
    )


def _named(pool: InnerPool, user: str, word: str, only: bool) -> str | None:
    filters = {"user": user, "name": None if word == "last" else word}
    if only and word != "last":
        ids: list[str] = [job["id"] for job in list_jobs(pool.line, filters)]
        if len(ids) > 1:
            raise BadRequest(
                f"{quoted(word)} names {counted(len(ids), 'job')} that have not ended ({first_of(ids)}); "
                "give the ids of those that you mean"
            )
        if ids:
            return ids[0]
    return next((job["id"] for job in list_jobs(pool.line, filters | {"all": True, "latest": True})), None)


def expand_range(pool: InnerPool, word: str, states: tuple[str, ...]) -> list[str]:
    """Return the caller's jobs in a range such as `3-7`, or the tasks in `12.3-9`, that are in these states.

    A word that is no range, or is also a job's name, is returned as it is.
    """
    if not (match := re.fullmatch(_JOB_RANGE, word) or re.fullmatch(_TASK_RANGE, word)):
        return [word]
    user, (*array, first, last) = pool.request("GET", "/v1/me")["user"], match.groups()
    if not re.fullmatch(_ID, word) and _named(pool, user, word, False):
        return [word]
    if int(first) > int(last):
        raise BadRequest(f"the range {word} ends before it begins")
    filters = {"after": int(first) - 1 if int(first) else None}
    if array:
        listed = list_jobs(pool.line, filters, find_job(pool, array[0], only=True).id)
    else:
        listed = list_jobs(pool.line, filters | {"all": states != UNFINISHED})
    within = itertools.takewhile(lambda job: int(job["id"].rpartition(".")[2]) <= int(last), listed)
    found = [(job["id"], job["user"]) for job in within if job["state"] in states]
    ids = [id for id, owner in found if array or owner == user]
    if others := len(found) - len(ids):
        say(f"a range means your own jobs, so {word} leaves out {counted(others, 'job')} of other users")
    return ids


def find_ids(pool: InnerPool, words: Iterable[str], states: tuple[str, ...] = ANY_STATE) -> list[str]:
    """Return the ids that these ids, names and ranges mean. Each must mean at least one."""
    ids = []
    for word in words:
        if not (found := expand_range(pool, word, states)):
            raise NotFound(f"the range {word} has no job of yours" + " that has ended" * (states == ENDED))
        ids += [find_job(pool, each, only=True).id for each in found]
    return ids


def with_job_ids(pool: InnerPool, options: dict[str, Any]) -> dict[str, Any]:
    """Return a new job's options, with ids in place of the names and ranges of other jobs."""
    found: dict[str, Any] = {
        name: find_ids(pool, (word.strip() for words in options[name] for word in words.split(",")))
        for name in ("after", "after_any")
        if name in options
    }
    if "resume_from" in options:
        found["resume_from"] = find_job(pool, options["resume_from"]).id
    return options | found
