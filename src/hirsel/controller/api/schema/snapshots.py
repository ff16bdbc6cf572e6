"""These types describe the JSON of snapshots, and of the files that a job wrote in one."""

from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta

from hirsel.controller.api.schema.values import Time


class Stored(TypedDict):
    id: Annotated[str, Meta(description="For the snapshot field of a submission, within an hour.")]


class WrittenFile(TypedDict):
    node: str
    path: Annotated[str, Meta(description="From the top of the project.")]
    kind: Annotated[Literal["file", "program", "link"], Meta(description="A link's content is its target.")]
    size_bytes: int
    modified_at: Time
    fetched: bool
    key: Annotated[str, Meta(description="Names it to the route that reads it, and is escaped for a URL.")]


class Written(TypedDict):
    files: list[WrittenFile]
    problems: Annotated[list[str], Meta(description="One for each node whose files could not be listed.")]


class FileReading(TypedDict):
    key: str
    offset: NotRequired[Annotated[int, Meta(ge=0, description="The answer is up to 4 MiB from here.")]]
