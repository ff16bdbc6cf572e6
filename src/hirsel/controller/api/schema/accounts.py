"""These types describe the JSON of users, tokens, quotas and invitations."""

from typing import Annotated, Literal, TypedDict

from msgspec import Meta

from hirsel.controller.api.schema.values import Amount, Duration, Time


class Me(TypedDict):
    user: str
    admin: bool
    shared: bool


class Token(TypedDict):
    id: str
    user: str
    name: str | None
    made_at: Time
    expires_at: Time | None
    read_only: bool


class Tokens(TypedDict):
    tokens: list[Token]


class TokenOptions(TypedDict, total=False):
    user: str
    name: str
    expires: Duration
    read_only: bool


class NewToken(Token):
    token: Annotated[str, Meta(description="It is not shown again.")]
    addresses: list[str]


class Revoked(TypedDict):
    id: str


class Quota(TypedDict):
    user: str
    gpus: float | None
    offerings: dict[str, int]
    source: Literal["config", "command"]


class Quotas(TypedDict):
    quotas: list[Quota]


class Limits(TypedDict, total=False):
    gpus: Amount
    offerings: dict[str, int]


class User(TypedDict):
    user: str


class Period(TypedDict, total=False):
    since: Annotated[str, Meta(description="How far back, as in 24h. By default 7d.")]


class UserUsage(TypedDict):
    user: str | None
    gpu_hours: float
    idle_gpu_hours: float
    outside_gpu_hours: float
    gpus_now: float
    quota: Quota | None


class Usage(TypedDict):
    since: Time
    users: list[UserUsage]


class Inviting(TypedDict, total=False):
    expires: Duration
    address: str


class Invitation(TypedDict):
    invitation: str
    addresses: list[str]
    expires_at: Time
    loopback: bool


class InvitationsRevoked(TypedDict):
    revoked: int
