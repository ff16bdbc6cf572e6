"""These types describe the compact listing."""

from typing import Annotated, Any, TypedDict

from msgspec import Meta

from hirsel.controller.api.schema.values import Id, Time
from hirsel.controller.views.columns import ANNOTATION, NAMES


class RowSelection(TypedDict, total=False):
    columns: Annotated[
        list[str], Meta(description=f"Any of {', '.join(NAMES)}, or {ANNOTATION}KEY.", examples=[["job"]])
    ]
    jobs: Annotated[list[Id], Meta(description="Those that do not exist are left out.")]
    users: list[str]
    names: Annotated[list[str], Meta(description="Whole names, in any letter case.")]
    ended_since: Annotated[float, Meta(ge=0, description="Also list the tasks that ended since this time.")]
    after: Annotated[Id, Meta(description="The `next` of the page before.")]


class Rows(TypedDict):
    """A row is a task, or those tasks of an array that have never been given out, as `indices`."""

    now: Time
    columns: Annotated[dict[str, list[Any]], Meta(description="Each has one value for each row.")]
    next: Id | None
