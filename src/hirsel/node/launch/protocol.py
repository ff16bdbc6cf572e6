"""An agent and its keeper exchange these messages, as batches of MessagePack, each after its length.

A keeper from an older release may still be running after an upgrade, so messages only ever gain fields with
defaults. Any other change raises `VERSION`. Such a keeper reports an earlier revision than `KEEPER_REVISION`,
which tells the pool what it can do.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Sequence

import msgspec
from msgspec import Struct

from hirsel.model import messages as m

VERSION = 1
HEADER = 4
NEWER_JOURNAL_STATUS = 3
"""A keeper exits with this status if its journal was written by a later release."""
DEFAULT_PATH = b"/usr/local/bin:/usr/bin:/bin"
"""Programs are looked for here if a rank has no PATH."""


class ContainerSetup(Struct):
    """This says how a rank's container is run. The keeper fills in the last two fields."""

    runtime: str
    program: str
    nvidia_cards: tuple[str, ...] = ()
    """These are the UUIDs of the real cards or MIG instances that it sees, in CUDA's order."""
    alone: bool = True
    """No other rank of its attempt is on the node."""
    source: bytes = b""
    """This is the name or path by which the runtime knows the image on this node."""
    folders: tuple[bytes, ...] = ()
    """It must see these as well as its working folder."""


class RankSetup(Struct):
    """This is what the agent has worked out for one rank, and the keeper starts it with."""

    env: dict[bytes, bytes]
    cap_fraction: float | None = None
    """This is the part of its card that a framework may take, for a rank on a share."""
    cores: tuple[int, ...] = ()
    """These are the cores that it may be pinned to, best first."""
    device_files: tuple[str, ...] = ()
    """A driver that isolates the rank must let it open these."""
    millicpus: int = 1000
    """Its weight, when ranks compete for the CPUs, is in proportion to this."""
    memory_max: int = 0
    """If this is not 0, the kernel is to kill the rank rather than give it more RAM."""
    container: ContainerSetup | None = None


class RunningRank(Struct, frozen=True):
    """This is what the agent needs in order to measure a rank, and to judge what it uses."""

    ticket: int
    rank: int
    job: int
    keeper: int
    """This is the pid of its keeper, which is the parent of its first process and of its orphans."""
    pid: int
    mark: int
    began: float
    grace: float
    millicpus: int
    memory_bytes: int
    cgroup: str | None = None
    """This is its cgroup, if that has the memory controller."""
    signal_pid: int | None = None
    """A signal for its first process goes to this one instead."""


class Launch(m.Message, tag="Launch"):
    start: m.Start
    setups: dict[int, RankSetup]
    sizes: dict[str, int] = msgspec.field(default_factory=dict)
    """This holds the size of each slice that another pool on this machine could promise too."""
    max_log: int | None = None
    tree: bytes | None = None
    """This is the top of the job's copy of its snapshot. The command's `cwd` is then within it."""
    origin: bytes | None = None
    """This is the top of the original project, if the node has it. Links in the tree lead there."""


class Identify(m.Message, tag="Identify"):
    call: int
    pids: list[int]
    roster: bool = False
    """The answer is also to describe every running rank."""


class Quit(m.Message, tag="Quit"):
    pass


class Greeting(m.Message, tag="Greeting"):
    version: int
    epoch: str
    tickets: list[int]
    reports: list[m.Report]
    daemons: tuple[str, ...] = ()
    revision: int = 0
    same_boot: bool = False
    ordered: list[m.Ordered] = msgspec.field(default_factory=list)
    """This says what the attempts in `tickets` are."""


class Contested(m.Message, tag="Contested"):
    """Another pool has the memory of the task that is about to be given back."""


class Identified(m.Message, tag="Identified"):
    call: int
    ranks: dict[int, tuple[int, int]]
    """This holds the ticket and rank of each pid that belongs to one."""
    jobs: list[int]
    """This lists every job that has a rank running."""
    tickets: tuple[int, ...] = ()
    idle: bool = False
    """The keeper holds nothing, and all that it has reported is stored."""
    roster: tuple[RunningRank, ...] = ()


_PassedOn = m.Go | m.Pin | m.Stop | m.Recall | m.Retime | m.Stored | m.Pulse | m.Feed | m.DaemonOrder
ToKeeper = Launch | _PassedOn | m.AskChannel | Identify | Quit
FromKeeper = Greeting | m.Report | m.Fed | m.ChannelTold | m.DaemonEnded | Identified | Contested


def requested_by(start: m.Start, number: int) -> tuple[int, int]:
    """Return a rank's thousandths of a CPU and its RAM. A launcher has those of every place on its node."""
    places = [start.places[number]] if start.hosts is None else list(start.places.values())
    return sum(place.millicpus for place in places), sum(place.memory_bytes for place in places)


def clock() -> float:
    """Read the node's own clock for deadlines. It never jumps, and it runs on while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def booted_at() -> float:
    """Return when the machine booted, by its time of day. The difference of two readings is a jump."""
    return time.time() - clock()


def frame(messages: Sequence[object]) -> bytes:
    body = msgspec.msgpack.encode(messages)
    return len(body).to_bytes(HEADER, "big") + body


async def read_frame(read_exactly: Callable[[int], Awaitable[bytes]]) -> bytes:
    return await read_exactly(int.from_bytes(await read_exactly(HEADER), "big"))


def take_frames(buffer: bytearray) -> list[bytes]:
    """Remove and return the whole frames at the front of `buffer`."""
    frames, at = [], 0
    while len(buffer) >= (end := at + HEADER + int.from_bytes(buffer[at : at + HEADER], "big")):
        frames.append(bytes(buffer[at + HEADER : end]))
        at = end
    del buffer[:at]
    return frames
