"""This module finds the jobs that a user means by an id, a name, `last` or a range of ids."""

from __future__ import annotations

import itertools
import re

from hirsel.cli.printing import say
from hirsel.client.jobs import Job, list_jobs, path_of
from hirsel.client.pool import InnerPool
from hirsel.model.errors import BadRequest, NotFound
from hirsel.model.text import counted, first_of, quoted

_NUMBER = "([0-9]{1,18})"
_ID = r"[-+0-9.\s]*"
"""A word of these characters alone is read as an id, even a mistyped one, and never as a name."""
_JOB_RANGE = f"{_NUMBER}-{_NUMBER}"
_TASK_RANGE = rf"{_NUMBER}\.{_NUMBER}-(?:\1\.)?{_NUMBER}"


def find_job(pool: InnerPool, word: str, *, only: bool = False) -> Job:
    """Return the job or the task with this id, or the caller's latest job of this name, or their `last`.

    With `only`, a name means the one such job that has not ended, and is refused if there are several.
    """
    if re.fullmatch(_ID, word):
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


def expand_range(pool: InnerPool, word: str) -> list[str]:
    """Return the caller's unfinished jobs in a range such as `3-7`, or the tasks in `12.3-9`, newest first.

    A word that is no range is returned as it is.
    """
    if not (match := re.fullmatch(_JOB_RANGE, word) or re.fullmatch(_TASK_RANGE, word)):
        return [word]
    *array, first, last = map(int, match.groups())
    if first > last:
        raise BadRequest(f"the range {word} ends before it begins")
    user, start = pool.request("GET", "/v1/me")["user"], {"after": first - 1 if first else None}
    listed = pool.line.pages(path_of(str(array[0])) + "/tasks" if array else "/v1/jobs", start)
    within = itertools.takewhile(lambda job: int(job["id"].rpartition(".")[2]) <= last, listed)
    unfinished = [(job["id"], job["user"]) for job in within if job["state"] in ("queued", "running")]
    ids = [id for id, owner in unfinished if array or owner == user]
    if others := len(unfinished) - len(ids):
        say(f"a range means your own jobs, so {word} leaves out {counted(others, 'job')} of other users")
    elif not ids:
        say(f"nothing in {word} is queued or running")
    return ids[::-1]
