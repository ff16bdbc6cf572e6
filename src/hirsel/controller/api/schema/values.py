"""Requests and answers share these types. An unknown reading is null."""

from typing import Annotated, Any, Literal, TypedDict

from msgspec import Meta

from hirsel.model.limits import MAX_PAGE_LENGTH, MAX_PAGE_OFFSET

Id = Annotated[str, Meta(description="A job, as in 12, or a task, as in 12.7.")]
Time = Annotated[float, Meta(description="Unix seconds.")]
Duration = Annotated[float | str, Meta(description="Seconds, or text such as 90s or 1h30m.")]
When = Annotated[
    float | str,
    Meta(description="Unix seconds, or text such as +2h. A date with no zone is in the controller's."),
]
Wait = Annotated[
    float | str, Meta(description="Answer when there is news, or after this long; 60 s at most.")
]
Amount = Annotated[float | str, Meta(description="As on the command line.")]
AnyObject = dict[str, Any]
Words = str | list[str]
Kind = Literal["whole", "share", "mig", "vgpu"]


class Nothing(TypedDict):
    pass


class PageOptions(TypedDict, total=False):
    offset: Annotated[int, Meta(ge=0, le=MAX_PAGE_OFFSET)]
    limit: Annotated[int, Meta(ge=0, le=MAX_PAGE_LENGTH)]


class Cause(TypedDict):
    code: str
    message: str


class Failure(TypedDict):
    error: Cause
