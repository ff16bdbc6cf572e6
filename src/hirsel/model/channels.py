"""A channel is a stream of bytes between a client and something that a keeper runs or reaches for it.

The keeper holds all of a channel's state, and both directions are counted. So every request but a signal is
safe to repeat, and a channel outlives the controller and the agent.
"""

from __future__ import annotations

from msgspec import Struct

from hirsel.model.jobs.rlimits import SoftLimits
from hirsel.model.records import DeviceAssignment

MOST_BYTES = 2**19
"""One read or write carries about this much at most."""
RANK_HAS_ENDED = "the rank has ended"
OLD_KEEPER = "the job was started by an earlier release of Hirsel, whose keeper cannot reach into a job"


class ChannelRequest(Struct, tag=True, omit_defaults=True):
    """A request is known to other releases by its tag, which never changes."""


class Process(Struct, omit_defaults=True):
    """This is what sets one process of a channel apart from the others."""

    env: dict[bytes, bytes] = {}
    cards: tuple[DeviceAssignment, ...] | None = None
    """It sees these in place of the rank's. The agent turns them into variables."""
    files: tuple[bytes | None, bytes | None, bytes | None] = (None, None, None)
    """A standard stream that is named here is that file, and does not pass through the channel."""
    terminal: tuple[int, int] | None = None
    """Its standard streams are a terminal of so many rows and columns."""
    cap_fraction: float | None = None
    """PyTorch is held to this part of each of its cards."""


class Execute(ChannelRequest, tag="Execute", kw_only=True):
    """Open the channel, to new processes within the rank."""

    argv: tuple[bytes, ...]
    processes: list[Process]
    env: dict[bytes, bytes] = {}
    """This is added to the rank's variables. In a step it replaces all but Hirsel's own."""
    cwd: bytes | None = None
    umask: int | None = None
    limits: SoftLimits = ()
    step: bool = False
    """The processes are tasks of a step, so they get its signals and leave nothing behind."""
    truncate: bool = False
    """The files for their output are emptied first."""
    threads: int | None = None
    """This is OMP_NUM_THREADS for a step's tasks, unless the user has set that."""
    first_mpi_rank: int = 0


class Connect(ChannelRequest, tag="Connect"):
    """Open the channel, to the rank's own port."""


class Read(ChannelRequest, tag="Read"):
    """Forget the events before `cursor`, and answer once there are any others, or will be no more."""

    cursor: int


class Write(ChannelRequest, tag="Write"):
    """This is input from `offset` on. It is answered once all has been taken."""

    offset: int
    data: bytes
    last: bool


class Resize(ChannelRequest, tag="Resize"):
    size: tuple[int, int]


class SendSignal(ChannelRequest, tag="SendSignal"):
    number: int
    passed_on: bool = False
    """The client got the signal itself, as it does when it is part of a job that is being stopped."""


class Close(ChannelRequest, tag="Close"):
    """End what the channel leads to, and forget it."""


Request = Execute | Connect | Read | Write | Resize | SendSignal | Close


class Event(Struct, omit_defaults=True):
    """This is some output of one of a channel's processes, or else its end."""

    process: int = 0
    stream: int = 1
    """This is 1 for standard output and 2 for standard error."""
    data: bytes = b""
    code: int | None = None
    """This is its exit status as a shell gives it."""
    signal: int | None = None
    problem: str | None = None
    """This says why it could not be started, or why a connection failed."""


class Answer(Struct, omit_defaults=True):
    """This is a keeper's answer to any request."""

    refusal: str | None = None
    again: bool = False
    """The rank is still starting, so the same request may soon succeed."""
    events: list[Event] = []
    done: bool = False
    """No event follows these."""
    offset: int | None = None
    """This is how much input has been taken, or `None` if no more will be."""
    signalled: int = 0
    pmi_port: int | None = None
