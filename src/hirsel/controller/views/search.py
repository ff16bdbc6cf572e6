"""A search returns one sorted page of jobs. Unfinished ones come from memory, and the rest from the store."""

from __future__ import annotations

import heapq
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from hirsel.controller.controller import Controller
from hirsel.scheduling.state.pool_state import OpenJob

Order = Literal["id", "name", "user", "state", "time"]
Wanted = Literal["unfinished", "queued", "running", "succeeded", "failed", "cancelled"]

_COLUMNS: dict[Order, str] = {
    "id": "id",
    "name": "folded_name",
    "user": "user",
    "state": "CASE outcome WHEN 'failed' THEN 2 WHEN 'cancelled' THEN 3 ELSE 4 END",
    "time": "coalesce(ended_at - started_at, -1)",
}


class Search(NamedTuple):
    """The filters, order and page of a search for jobs."""

    text: str
    """Part of a name, or a whole id."""
    user: str | None
    state: Wanted | None
    order: Order
    descending: bool
    offset: int
    limit: int


def search(controller: Controller, query: Search) -> tuple[int, list[int]]:
    """Return how many jobs match, and the ids on the page."""
    controller.flush()
    rows = _unfinished(controller, query)
    total, end = len(rows), query.offset + query.limit
    if query.state not in ("unfinished", "queued", "running"):
        count, finished = _finished(controller, query, end)
        total, rows = total + count, rows + finished
    first = heapq.nlargest(end, rows[::-1]) if query.descending else heapq.nsmallest(end, rows)
    return total, [id for _, id in first[query.offset :]]


def _is_running(entry: OpenJob) -> bool:
    if not entry.live or entry.job.spec.array is not None:
        return bool(entry.live and entry.job.started_at)
    return entry.live[0].state == "running"


def _unfinished(controller: Controller, query: Search) -> list[tuple[Any, int]]:
    if query.state not in (None, "unfinished", "queued", "running"):
        return []
    entries, text, now = list(controller.view.jobs.values()), query.text.casefold(), controller.clock.now()
    if query.user:
        entries = [each for each in entries if each.job.user == query.user]
    if text:
        entries = [x for x in entries if text in x.job.spec.name.casefold() or text == str(x.job.id)]
    if query.state == "running":
        entries = [each for each in entries if _is_running(each)]
    elif query.state == "queued":  # with the arrays that run, but have tasks that wait
        entries = [each for each in entries if each.has_tasks_to_give or not _is_running(each)]
    keys: dict[Order, Callable[[OpenJob], Any]] = {
        "id": lambda each: each.job.id,
        "name": lambda each: each.job.spec.name.casefold(),
        "user": lambda each: each.job.user,
        "state": lambda each: int(not _is_running(each)),
        "time": lambda each: now - each.job.started_at if each.job.started_at else -1,
    }
    return [(keys[query.order](each), each.job.id) for each in entries]


def _finished(controller: Controller, query: Search, limit: int) -> tuple[int, list[tuple[Any, int]]]:
    tests = {
        "outcome = :state": query.state,
        "user = :user": query.user,
        "(instr(folded_name, :text) OR CAST(id AS TEXT) = :text)": query.text,
    }
    wanted = [test for test, value in tests.items() if value]
    values = {"state": query.state, "user": query.user, "text": query.text.casefold(), "limit": limit}
    sql, way = controller.store.database.sql, "DESC" if query.descending else "ASC"
    where, column = " AND ".join(["outcome IS NOT NULL", *wanted]), _COLUMNS[query.order]
    if wanted:
        (count,) = sql.execute(f"SELECT count(*) FROM jobs WHERE {where}", values).fetchone()
    else:  # which reads no row
        count = sql.execute("SELECT count(*) FROM jobs").fetchone()[0] - len(controller.view.jobs)
    order = f"id {way}" if query.order == "id" else f"{column} {way}, id {way}"
    rows = sql.execute(f"SELECT {column}, id FROM jobs WHERE {where} ORDER BY {order} LIMIT :limit", values)
    return count, list(rows)
