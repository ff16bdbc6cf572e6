"""These handlers list jobs and the tasks of an array, a page at a time."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple, Self, cast, get_args

from hirsel.controller.api.pool import node_named
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View, view_of, views_of
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.limits import MAX_PAGE_OFFSET
from hirsel.model.records import Job, State, Task
from hirsel.transport.http_server import Call

_PAGE = 1000
_LONGEST_FILTER = 1000


class _Filters(NamedTuple):
    """The user, the name and the node that a listing is limited to."""

    user: str | None
    name: str | None
    """A pattern for the name in folded case, which `fnmatch` and SQLite's GLOB read alike."""
    node: str | None
    """The node's id."""

    @classmethod
    def of(cls, controller: Controller, call: Call) -> Self:
        user, name, node = (call.text(field, _LONGEST_FILTER).strip() for field in cls._fields)
        pattern = name.casefold().replace("[", "[[]").replace("?", "[?]")
        return cls(user or None, pattern or None, node_named(controller, node).id if node else None)

    def applied(self) -> list[str]:
        return [field for field, value in self._asdict().items() if value]

    def user_and_name_fit(self, job: Job) -> bool:
        return self.user in (None, job.user) and (
            not self.name or fnmatchcase(job.spec.name.casefold(), self.name)
        )

    def node_fits(self, tasks: Iterable[Task]) -> bool:
        """Say whether the latest attempt of any of these tasks has a rank on the node."""
        latest = (task.attempt for task in tasks if task.attempts and task.state != "queued")
        return not self.node or any(rank.place.node == self.node for each in latest for rank in each.ranks)


async def jobs(controller: Controller, call: Call) -> View:
    state, after, filters = _state(call), call.integer("after", 0), _Filters.of(controller, call)
    latest, unfinished = call.flag("latest"), controller.view.jobs
    limit = 1 if latest else call.integer("limit", _PAGE, 1, _PAGE)
    if state not in (None, "queued", "running") or (call.flag("all") and not state):
        page = controller.store.jobs(
            after, limit, state, user=filters.user, name=filters.name, newest_first=latest
        )
    else:
        later = (unfinished[id].job for id in sorted(unfinished, reverse=latest) if id > after)
        page = list(itertools.islice(filter(filters.user_and_name_fit, later), limit))

    def on_the_node(job: Job) -> bool:
        if job.id in unfinished:
            return filters.node_fits(unfinished[job.id].live.values())
        return not filters.node or filters.node in job.nodes

    views = views_of(controller, ((job, None) for job in page if on_the_node(job)))
    return {
        "jobs": [view for view in views if state in (None, view["state"])],
        "next": page[-1].id if len(page) == limit and not latest else None,
        "filters": filters.applied(),
    }


async def tasks(controller: Controller, call: Call) -> View:
    state, after, filters = _state(call), call.integer("after", -1), _Filters.of(controller, call)
    job, one = controller.resolve(parse_ref(call.target))
    limit = call.integer("limit", _PAGE, 1, _PAGE)
    if not filters.user_and_name_fit(job):
        page = []
    elif one is not None:
        page = [one] if state in (None, one.state) else []
    else:
        kinds = ((job.fresh, "queued"), (job.skipped, "cancelled"))
        unrecorded = [runs for runs, theirs in kinds if state in (None, theirs) and not filters.node]
        if offset := call.integer("offset", 0, 0, MAX_PAGE_OFFSET):
            recorded = controller.store.task_indices(job.id, state, after, offset)
            indices = heapq.merge(recorded, *(array_indices.each(runs, after) for runs in unrecorded))
            after = max(itertools.islice(indices, offset), default=after)
        page = controller.store.tasks(job.id, state, after, limit)
        for runs in unrecorded:
            page += [
                controller.task(job, at) for at in itertools.islice(array_indices.each(runs, after), limit)
            ]
        page = sorted(page, key=lambda task: task.index)[:limit]
    return {
        "jobs": [view_of(controller, job, task) for task in page if filters.node_fits([task])],
        "next": page[-1].index if len(page) == limit and one is None else None,
        "filters": filters.applied(),
    }


def _state(call: Call) -> State | None:
    return cast(State | None, call.choice("state", get_args(State)))
