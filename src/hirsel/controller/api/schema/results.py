"""These types describe the JSON of a job's results."""

from typing import Annotated, TypedDict

from msgspec import Meta

from hirsel.controller.api.schema.values import Id
from hirsel.model.records import State, Value


class Result(TypedDict):
    """One task. Its time and its peaks are those of its latest attempt."""

    id: Id
    index: int | None
    state: State
    attempt: int
    parameters: Annotated[dict[str, str], Meta(description="As the task was given them.")]
    values: Annotated[
        dict[str, Value], Meta(description="The last of each name. NaN, Infinity and -Infinity are strings.")
    ]
    run_seconds: float | None
    peak_ram_bytes: int | None
    peak_gpu_memory_bytes: int | None
    warning: Annotated[str | None, Meta(description="Why some of what it reported was not kept.")]


class Results(TypedDict):
    """Tasks in the order of their indices. A page of large rows may have fewer than were asked for."""

    total: int
    parameters: list[str]
    results: list[Result]
    next: int | None


class ResultPaging(TypedDict, total=False):
    after: Annotated[int, Meta(ge=0, description="The `next` of the page before.")]
    limit: Annotated[int, Meta(ge=1, le=10_000)]
