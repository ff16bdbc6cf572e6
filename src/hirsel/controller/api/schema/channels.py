"""These types describe the JSON of channels into a running job, and of its steps."""

from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta

from hirsel.controller.api.schema.values import Time, Wait

_Size = Annotated[tuple[int, int], Meta(description="A terminal's rows and columns.")]
_Data = Annotated[str, Meta(description="In base64.")]
_Count = Annotated[int, Meta(ge=0)]


class Executing(TypedDict):
    command: list[str]
    rank: NotRequired[_Count]
    env: NotRequired[Annotated[dict[str, str], Meta(description="Added to the rank's variables.")]]
    cwd: NotRequired[str]
    terminal: NotRequired[_Size]
    token: NotRequired[Annotated[str, Meta(description="With the same one, a second call starts nothing.")]]


class Opened(TypedDict):
    channel: str


class OfChannel(TypedDict):
    channel: str


class ChannelReading(OfChannel, total=False):
    cursor: Annotated[int, Meta(ge=0, description="From the answer before.")]
    wait: Wait


class ChannelEvent(TypedDict, total=False):
    """Some output, or else the end of a process."""

    process: int
    stream: Literal[1, 2]
    data: _Data
    exit_code: int | None
    signal: int | None
    problem: str | None


class ChannelEvents(TypedDict):
    events: list[ChannelEvent]
    cursor: int
    done: bool


class ChannelInput(OfChannel, total=False):
    offset: _Count
    data: _Data
    last: bool
    wait: Wait


class Controlling(OfChannel, total=False):
    size: _Size
    signal: str | int
    passed_on: Annotated[
        bool, Meta(description="A SIGTERM is then not sent to a rank that is being stopped.")
    ]


class JobStep(TypedDict):
    number: int
    name: str
    attempt: int
    nodes: list[str]
    tasks: int
    cpus: int
    gpus: int
    state: Literal["running", "succeeded", "failed", "cancelled"]
    started_at: Time
    ended_at: Time | None
    exit_code: int | None
    signal: int | None


class Steps(TypedDict):
    steps: list[JobStep]


class SignallingSteps(TypedDict):
    signal: str | int
    step: NotRequired[Annotated[int | None, Meta(description="Without it, every running step.")]]


class StepsSignalled(TypedDict):
    signalled: int
