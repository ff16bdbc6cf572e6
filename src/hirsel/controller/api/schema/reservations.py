"""These types describe the JSON of reservations and of planned maintenance.

Several have a field called `from`, which only the functional form of `TypedDict` can spell.
"""

from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta

from hirsel.controller.api.schema.values import Amount, Id, Time, When, Words

Reserving = TypedDict(
    "Reserving",
    {
        "gpu": Amount,
        "from": NotRequired[When],
        "until": When,
        "users": NotRequired[Annotated[Words, Meta(description="Users or @groups. By default the caller.")]],
        "gpu_model": NotRequired[Words],
        "on": NotRequired[Words],
        "reason": NotRequired[str],
    },
)
Booking = TypedDict("Booking", {"id": str, "users": list[str], "from": Time, "until": Time})


class BookedCard(TypedDict):
    node: str
    uuid: str
    index: int | None
    model: str | None


class Reservation(Booking):
    state: Literal["planned", "active"]
    made_by: str
    gpu: Annotated[str, Meta(description="What was asked for, in words.")]
    cards: list[BookedCard]
    jobs: Annotated[list[Id], Meta(description="Those that run in it.")]
    reason: str | None
    problem: Annotated[str | None, Meta(description="Why it lacks some of its cards.")]


class NewReservation(Reservation):
    warnings: list[str]


class Unreserved(TypedDict):
    id: str


class Maintenance(TypedDict):
    at: Annotated[Time | None, Meta(description="When the node is to be empty. Null stops no job.")]
    until: Time | None
    reason: str | None


class NodeMaintenance(Maintenance):
    node: str
    draining: Annotated[bool, Meta(description="It takes no jobs already.")]


class Reservations(TypedDict):
    reservations: list[Reservation]
    maintenance: Annotated[list[NodeMaintenance], Meta(description="The nodes that are or will be drained.")]


class Draining(TypedDict, total=False):
    at: When
    until: When
    reason: str
