"""These types describe the JSON of users, tokens, quotas, usage, the audit log and invitations."""

from typing import Annotated, Literal, TypedDict

from msgspec import Meta

from hirsel.controller.api.schema.values import Amount, AnyObject, Duration, Time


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
    user: Annotated[str, Meta(description="A user, `default`, or a group after an @.")]
    gpus: float | None
    cpus: float | None
    memory_bytes: int | None
    offerings: dict[str, int]
    source: Literal["config", "command"]


class CheckedQuota(Quota):
    warnings: list[str]


class Quotas(TypedDict):
    quotas: list[CheckedQuota]


class Limits(TypedDict, total=False):
    """A limit that is left out stays as it is, and one that is `none` is lifted."""

    gpus: Amount
    cpus: Amount
    mem: Amount
    offerings: dict[str, int | str]


class User(TypedDict):
    user: str


class Suspension(TypedDict):
    by: str
    at: Time
    reason: str | None


class UserState(User):
    state: Literal["active", "suspended", "removed"]
    jobs: Annotated[int, Meta(description="How many are queued or running.")]
    groups: Annotated[list[str], Meta(description="Those that have a quota.")]
    suspension: Suspension | None


class UserChanged(UserState):
    warnings: list[str]


class Users(TypedDict):
    users: list[UserState]


class Suspending(TypedDict, total=False):
    reason: str


_Past = Annotated[
    str, Meta(description="How far back, as in 24h; a time, as in 2026-03-06; or Unix seconds.")
]


class Period(TypedDict, total=False):
    """Usage is by default that of 7 days."""

    since: _Past
    until: _Past


class AuditFilter(Period, total=False):
    user: Annotated[str, Meta(description="Who made the change.")]
    target: Annotated[str, Meta(description="The job, node, user or other thing that was changed.")]
    before: Annotated[int, Meta(description="The `next` of the page before.")]
    limit: Annotated[int, Meta(ge=1, le=1000)]


class AuditEntry(TypedDict):
    id: int
    at: Time
    user: str
    route: str
    action: str
    target: str | None
    owner: Annotated[str | None, Meta(description="Whose job the target is.")]
    fields: AnyObject
    token: Annotated[str | None, Meta(description="The id of the token that was used.")]
    finished: Annotated[bool, Meta(description="If not, the call was cut short, and may have taken effect.")]


class AuditLog(TypedDict):
    entries: Annotated[list[AuditEntry], Meta(description="The newest first.")]
    next: int | None


class UserUsage(TypedDict):
    user: Annotated[str | None, Meta(description="A user's name, or for any other kind, KIND:NAME.")]
    kind: Literal["user", "guest", "pod", "kubernetes", "lease"]
    gpu_hours: float
    idle_gpu_hours: float
    outside_gpu_hours: float
    gpus_now: float
    quota: Quota | None


class Usage(TypedDict):
    since: Time
    until: Time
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
