"""A search returns one sorted page of jobs. Unfinished ones come from memory, and the rest from the store."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from hirsel.controller.controller import Controller
from hirsel.model.errors import BadRequest, NotFound
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.records import Job, Task, run_seconds
from hirsel.scheduling.state.pool_state import OpenJob

Order = Literal["id", "name", "user", "state", "time"]
Wanted = Literal["unfinished", "queued", "running", "succeeded", "failed", "cancelled"]

_COLUMNS: dict[Order, str] = {
    "id": "id",
    "name": "folded_name",
    "user": "user",
    "state": "CASE outcome WHEN 'failed' THEN 2 WHEN 'cancelled' THEN 3 ELSE 4 END",
    "time": "coalesce(run_seconds, -1)",
}


class Search(NamedTuple):
    """The filters, order and page of a search for jobs."""

    text: str
    """Words in folded case that are each part of a name, or the whole id of a job or a task."""
    user: str
    user_part: str
    """Part of a user's name, in folded case."""
    state: Wanted | None
    order: Order
    descending: bool
    offset: int
    limit: int

    def takes_user(self, user: str) -> bool:
        return self.user in ("", user) and self.user_part in user.casefold()


def search(controller: Controller, query: Search) -> tuple[int, list[tuple[Job, Task | None]]]:
    """Return how many match, and those on the page. A task whose id was given comes first."""
    controller.flush()
    rows, named = _unfinished(controller, query), _task_named(controller, query)
    total, end = len(rows) + len(named), query.offset + query.limit
    if query.state not in ("unfinished", "queued", "running"):
        count, finished = _finished(controller, query, end)
        total, rows = total + count, rows + finished
    first = heapq.nlargest(end, rows[::-1]) if query.descending else heapq.nsmallest(end, rows)
    page = first[max(0, query.offset - len(named)) : max(0, end - len(named))]
    return total, [*named[query.offset : end], *((controller.job(id), None) for _, id in page)]


def _task_named(controller: Controller, query: Search) -> list[tuple[Job, Task]]:
    try:
        job, task = controller.resolve(ref := parse_ref(query.text))
    except (BadRequest, NotFound):
        return []
    if ref.task is None or task is None or not query.takes_user(job.user):
        return []
    unfinished = query.state == "unfinished" and task.state in ("queued", "running")
    return [(job, task)] if unfinished or query.state in (None, task.state) else []


def _run_time(entry: OpenJob, now: float) -> float:
    """Return the time that its view shows, which is that of the present attempt unless it is an array."""
    is_array = entry.job.spec.array is not None
    if not (is_array or entry.live):
        return -1
    seconds = run_seconds(entry.job, None if is_array else entry.live[0], now)
    return -1 if seconds is None else seconds


def _is_running(entry: OpenJob) -> bool:
    if not entry.live or entry.job.spec.array is not None:
        return bool(entry.live and entry.job.started_at)
    return entry.live[0].state == "running"


def _has_words(name: str, words: list[str]) -> bool:
    return all(map(name.casefold().__contains__, words))


def _unfinished(controller: Controller, query: Search) -> list[tuple[Any, int]]:
    if query.state not in (None, "unfinished", "queued", "running"):
        return []
    entries, text, now = list(controller.view.jobs.values()), query.text, controller.clock.now()
    if query.user or query.user_part:
        entries = [each for each in entries if query.takes_user(each.job.user)]
    if words := text.split():
        entries = [x for x in entries if text == str(x.job.id) or _has_words(x.job.spec.name, words)]
    if query.state == "running":
        entries = [each for each in entries if _is_running(each)]
    elif query.state == "queued":  # with the arrays that run, but have tasks that wait
        entries = [each for each in entries if each.has_tasks_to_give or not _is_running(each)]
    keys: dict[Order, Callable[[OpenJob], Any]] = {
        "id": lambda each: each.job.id,
        "name": lambda each: each.job.spec.name.casefold(),
        "user": lambda each: each.job.user,
        "state": lambda each: int(not _is_running(each)),
        "time": lambda each: _run_time(each, now),
    }
    return [(keys[query.order](each), each.job.id) for each in entries]


def _finished(controller: Controller, query: Search, limit: int) -> tuple[int, list[tuple[Any, int]]]:
    words = {f"word{at}": word for at, word in enumerate(query.text.split())}
    named = " AND ".join(f"instr(folded_name, :{key})" for key in words)
    tests = {
        "outcome = :state": query.state,
        "user = :user": query.user,
        "instr(lower(user), :user_part)": query.user_part,
        f"({named} OR CAST(id AS TEXT) = :text)": query.text,
    }
    wanted = [test for test, value in tests.items() if value]
    values = query._asdict() | words | {"limit": limit}
    sql, way = controller.store.database.sql, "DESC" if query.descending else "ASC"
    where, column = " AND ".join(["outcome IS NOT NULL", *wanted]), _COLUMNS[query.order]
    if wanted:
        (count,) = sql.execute(f"SELECT count(*) FROM jobs WHERE {where}", values).fetchone()
    else:  # which reads no row
        count = sql.execute("SELECT count(*) FROM jobs").fetchone()[0] - len(controller.view.jobs)
    order = f"id {way}" if query.order == "id" else f"{column} {way}, id {way}"
    rows = sql.execute(f"SELECT {column}, id FROM jobs WHERE {where} ORDER BY {order} LIMIT :limit", values)
    return count, list(rows)
