"""The controller and an agent exchange these messages.

Every order is safe to repeat, and every report is safe to hear twice. Nothing is resent on a link: when one
breaks, the next begins with a `Hello` that says all that the node runs and holds.

A keeper outlives upgrades and speaks some of these too, so they may only gain fields with defaults.
"""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from hirsel.model import channels
from hirsel.model.disk_use import JobFolder, ShortDisk
from hirsel.model.external_leases import ExternalLease, ExternalLeaseReport
from hirsel.model.gpus.cards import Survey
from hirsel.model.guests import Guest
from hirsel.model.jobs.spec import Command
from hirsel.model.records import (
    DeviceAssignment,
    Exit,
    LogFile,
    NodeInfo,
    Placement,
    Progress,
    StopRequest,
    Value,
    Wiring,
)
from hirsel.model.snapshots import Part, TreeAnswer, TreeRequest


class Message(Struct, tag=True, omit_defaults=True):
    """A message is known to other releases by its tag, so each class states one that never changes."""


class TaskOrder(Struct, omit_defaults=True):
    ticket: int
    index: int
    attempt: int
    line: bytes | None = None
    key: str | None = None
    """With this, the task asks for its checkpoints on other nodes, and has new ones copied there."""
    parameters: dict[str, bytes] = {}


class Start(Message, tag="Start", kw_only=True):
    """Run these tasks, one after another, on the placements of one allocation."""

    job: int
    name: str
    grant: int
    tasks: list[TaskOrder]
    places: dict[int, Placement]
    """These are this node's ranks."""
    world_size: int = 1
    """With more than one rank the node only checks that it could start, and then waits for `Go`."""
    node_rank: int = 0
    node_count: int = 1
    array: bool = False
    ahead: bool = False
    time_limit: float | None = None
    grace: float = 60.0
    requeue: bool = True
    stdin: bool = False
    mpi: bool = False
    elastic: bool = False
    """It is written for several ranks, even if it has only one this time."""
    stall_after: float | None = None
    signal: tuple[int, float] | None = None
    port: int | None = None
    """This is the port of `--port`, or 0 for any that is free."""
    hosts: list[tuple[str, list[str]]] | None = None
    """Only a launcher is started, and is told this: every rank's host, and the UUIDs of its slices."""
    node_cpus: dict[str, int] = {}
    """A batch job is told all its nodes, by name and in order, each with the CPUs that it holds there."""
    attached: bool = False
    """Its submitter reads its output, so none of that is cut before it has been read."""
    auto_share: bool = False
    """Its peak is learnt from, so frameworks are not to preallocate, and its output is searched."""
    image_digest: str | None = None
    """The job's image is pinned to this, once any node has looked its tag up."""
    takes_results: bool = False
    """The controller knows `Measured`, which one of an earlier release would take for a broken link."""
    command: Command | None = None
    """This is added from the store on the way out, as are the tasks' lines."""


class Ordered(Message, tag="Ordered"):
    """This is as much of a `Start` as a controller needs to take its attempts into its records."""

    job: int
    name: str
    grant: int
    tasks: list[tuple[int, int, int]]
    """Each is a ticket, an index and the attempt's number."""
    places: dict[int, Placement]
    ranks: int = 1
    array: bool = False
    grace: float = 60.0
    tag: str = ""
    user: str | None = None
    batch: bool = False

    @classmethod
    def of(cls, start: Start) -> Ordered:
        assert start.command is not None
        tasks = [(task.ticket, task.index, task.attempt) for task in start.tasks]
        ranks = len(start.hosts) if start.hosts else start.world_size
        identity = start.command.tag, start.command.user
        return cls(
            start.job,
            start.name,
            start.grant,
            tasks,
            start.places,
            ranks,
            start.array,
            start.grace,
            *identity,
            start.command.batch is not None,
        )


class HighWater(Struct, frozen=True):
    """These are the highest generation of the store, job id and ticket that someone has seen."""

    generation: int = 0
    job: int = 0
    ticket: int = 0


class Recount(Message, tag="Recount"):
    """Send `Recounted`. Like `Obey`, it goes only to an agent whose `Hello` has a `high_water`."""


class Obey(Message, tag="Obey"):
    """The node's history is stored. From now on it obeys no controller of an earlier generation."""

    generation: int


class Go(Message, tag="Go"):
    """Every rank of the gang can start."""

    ticket: int
    master_address: str
    master_port: int
    own_address: str
    interface: str | None = None
    """This is the interface that has `own_address`, added by the agent."""
    wiring: Wiring | None = None
    pmi_port: int | None = None
    ranks_by_node: list[int] = []


class StartDaemon(Message, tag="StartDaemon"):
    """Start a DVM's `prted`, or its `prte` in the folder given."""

    dvm: str
    arguments: list[str]
    folder: str | None = None
    user: str | None = None


class StopDaemon(Message, tag="StopDaemon"):
    dvm: str


class NeedDaemon(Message, tag="NeedDaemon"):
    """Say whether jobs run on this DVM. If none does, its `prte` does not outlast the controller."""

    dvm: str
    needed: bool


class Stop(Message, tag="Stop"):
    ticket: int
    halt: StopRequest


class Pin(Message, tag="Pin"):
    """This answers `Resolved` with the digest that all of the job's ranks are to use."""

    ticket: int
    digest: str


class Recall(Message, tag="Recall"):
    """Give back the prefilled tasks of this job that have not started."""

    job: int


class Retime(Message, tag="Retime"):
    ticket: int
    time_limit: float | None
    grace: float


class Stored(Message, tag="Stored"):
    """These exits, by ticket and rank, are on the controller's disk and may be forgotten."""

    exits: list[tuple[int, int]]


class Pulse(Message, tag="Pulse"):
    """This answers a `Beat`: ranks may run until `freeze_after` past the node's own `clock`.

    Counting from the node's own stamp means that a pulse held up on its way gives no extra time.
    """

    clock: float
    freeze_after: float


class Forget(Message, tag="Forget"):
    """Delete the pool's own logs of these jobs. A `call` is then answered with empty `Folders`."""

    jobs: list[int]
    call: int = 0


class ListFolders(Message, tag="ListFolders"):
    """List every user's default checkpoint folders. With `measure`, add those of logs, and all sizes."""

    call: int
    measure: bool = False


class DeleteCheckpoints(Message, tag="DeleteCheckpoints"):
    call: int
    folders: list[JobFolder]


class ClearFault(Message, tag="ClearFault"):
    card_uuid: str


class Prepare(Message, tag="Prepare"):
    """Make the MIG instances of these leases. A `Reading` says when that has been tried."""

    id: int
    leases: list[DeviceAssignment]


class Lend(Message, tag="Lend"):
    """These are all the node's external leases.

    It keeps them on disk, and makes its devices and guests agree.
    """

    loans: list[ExternalLease]


class Look(Message, tag="Look"):
    """Send a fresh `Reading`, and then `Looked`."""

    call: int
    unplug: tuple[str, list[DeviceAssignment]] | None = None
    """First take these out of the definition of this guest, to which they were never leased."""


class Retire(Message, tag="Retire"):
    """The node is no longer wanted, or cannot be used; the agent says why and stops."""

    reason: str


class LogRead(Struct, omit_defaults=True):
    rank: int
    stream: int
    """0 for standard output, 1 for standard error."""
    offset: int
    end: int | None = None
    path: bytes | None = None
    tail: int | None = None
    """Begin this many lines before the end, if that is after `offset`."""
    tail_bytes: int | None = None
    """This is the furthest that `tail` goes back."""


class ReadLogs(Message, tag="ReadLogs"):
    call: int
    job: int
    index: int | None
    attempt: int
    reads: list[LogRead]
    budget: int
    user: str | None = None
    """The logs are read with this user's rights, if not with the agent's own."""
    tag: str = ""
    """This is the tag in the name of the logs' folder."""
    attached: bool = False
    """The reader is the attached submitter, who has all that comes before these reads."""


class ReleaseLogs(Message, tag="ReleaseLogs"):
    """Keep nothing more of a job's logs for its attached submitter. The answer is an empty `LogsRead`."""

    call: int
    job: int
    tag: str
    user: str | None = None
    spared_rank: int | None = None


ShardAct = Literal["list", "read", "remove", "write"]


class AskShards(Message, tag="AskShards"):
    call: int
    folder: bytes
    act: ShardAct
    name: str
    """The run that lists, the file to read or write, or the checkpoint to remove."""
    offset: int = 0
    size: int = 0
    user: str | None = None
    data: bytes = b""
    last: bool = False
    """The data to write ends its file."""


class AskTree(Message, tag="AskTree"):
    """List, read or delete what a job wrote in its copy of its snapshot. The answer is `TreeTold`."""

    call: int
    job: int
    tag: str
    request: TreeRequest
    user: str | None = None


class SnapshotPart(Message, tag="SnapshotPart"):
    """This answers `WantSnapshot`."""

    call: int
    part: Part | None = None
    problem: str | None = None


class Feed(Message, tag="Feed"):
    """This is standard input for rank 0, from `offset` on."""

    call: int
    ticket: int
    offset: int
    data: bytes
    last: bool
    size: tuple[int, int] | None = None
    """The rows and columns that its terminal is to have."""


class Signal(Message, tag="Signal"):
    """Send a signal to these first processes. Alone among orders it is not safe to repeat, and never is."""

    call: int
    number: int
    ranks: dict[int, tuple[int, int]]
    """The ticket and rank of each pid."""
    user: str | None = None


class AskChannel(Message, tag="AskChannel"):
    """This is a request about one channel of a rank. The answer is `ChannelTold`."""

    call: int
    ticket: int
    rank: int
    name: str
    request: channels.Request
    user: str | None = None
    go: Go | None = None
    """This says how the tasks that it starts are joined into an MPI world."""


class Ready(Message, tag="Ready"):
    """This node's ranks of a gang can start, and `port` is free here."""

    ticket: int
    port: int
    pmi_port: int | None = None


class Resolved(Message, tag="Resolved"):
    """The tag of the job's image has this digest, as this node sees it. The node waits for `Pin`."""

    ticket: int
    digest: str


class Pulling(Message, tag="Pulling"):
    """The attempt waits for its image. `text` follows the node's name in a sentence."""

    ticket: int
    text: str


class Warned(Message, tag="Warned"):
    ticket: int
    text: str
    kind: str = "mpi"
    """It replaces an earlier warning of this kind."""


class Progressed(Message, tag="Progressed"):
    ticket: int
    progress: Progress


class Results(Struct, frozen=True, omit_defaults=True):
    """This is the last value of each name that a rank has reported, and why any was not kept."""

    values: dict[str, Value] = {}
    problem: str | None = None


class Measured(Message, tag="Measured"):
    ticket: int
    rank: int
    results: Results


class Started(Message, tag="Started"):
    ticket: int
    rank: int
    pid: int
    at: float
    logs: tuple[LogFile | None, LogFile | None] = (None, None)
    by: str | None = None
    """This is set where the report may be a user's own claim, which counts only for their own jobs."""
    tagged: bool = False
    """The name of its logs' folder has the job's tag, which keepers and agents before revision 1 ignore."""
    booted_at: float | None = None
    """This is when the node booted, by the clock that gave `at`. It moves only when that clock jumps."""
    commit: str | None = None
    port: int | None = None


class Ended(Message, tag="Ended"):
    """The rank and every descendant of it are gone."""

    ticket: int
    rank: int
    exit: Exit
    by: str | None = None
    booted_at: float | None = None
    results: Results | None = None


class Returned(Message, tag="Returned"):
    """The task never started here, and never will."""

    ticket: int
    disk_problem: str | None = None


Report = Ready | Resolved | Pulling | Started | Warned | Progressed | Measured | Ended | Returned


class DaemonEnded(Message, tag="DaemonEnded"):
    dvm: str
    last_words: str = ""


class RankUse(Struct, frozen=True, array_like=True):
    """This is what one running rank uses. Its RAM has shared pages once, and no page cache."""

    ticket: int
    rank: int
    ram_bytes: int
    peak_ram_bytes: int
    millicpus: int
    processes: int


class Reading(Message, tag="Reading"):
    survey: Survey
    disk_problem: str | None = None
    leaving: bool = False
    """The node is being stopped on purpose."""
    prrte: bool = False
    container_runtime: str | None = None
    guests: tuple[Guest, ...] = ()
    """These are the guests as last seen. Only a node with cards for guests looks."""
    guest_problem: str | None = None
    loans: tuple[ExternalLeaseReport, ...] = ()
    prepared: tuple[int, ...] = ()
    """These are the `Prepare` orders that were tried since the last reading, well or not."""
    older_keepers: dict[str, int] = {}
    rank_usage: tuple[RankUse, ...] = ()
    short_disks: tuple[ShortDisk, ...] = ()


class Hello(Message, tag="Hello", kw_only=True):
    info: NodeInfo
    reading: Reading
    keeper: str
    tickets: list[int]
    """This lists every attempt that the keeper runs, or holds ready to run."""
    reports: list[Report]
    """This is all that the keeper knows of them, and every exit not yet known to be stored."""
    daemons: list[str] = []
    """These are the DVMs that it runs a daemon of."""
    same_boot: bool = False
    """The keeper followed another with no reboot between them."""
    high_water: HighWater | None = None


class Recounted(Message, tag="Recounted"):
    """These are the attempts that the node remembers being ordered, and what became of them."""

    ordered: list[Ordered]
    reports: list[Started | Ended]
    leases: list[ExternalLease] | None = None
    """These are the leases of its last `Lend`, or `None` if it has no record of any."""


class Beat(Message, tag="Beat"):
    clock: float


class LogChunk(Struct, omit_defaults=True):
    offset: int
    data: bytes = b""
    problem: str | None = None
    pieces: list[tuple[int, float, int]] = []
    """These divide `data` as it was read from the rank: a place among both streams, a time and a length."""
    dropped: str | None = None
    """This says what is missing before `offset`."""
    more: bool = False


class LogsRead(Message, tag="LogsRead"):
    call: int
    chunks: list[LogChunk]


class Folders(Message, tag="Folders"):
    """These folders were found, or were deleted."""

    call: int
    folders: list[JobFolder] = []
    problems: list[str] = []


class Shards(Message, tag="Shards"):
    call: int
    files: dict[str, int] = {}
    runs: list[str] = []
    """This is what each live run has written in its lock."""
    data: bytes = b""
    problem: str | None = None
    shared: bool = False
    """The run that lists already has this disk."""


class TreeTold(Message, tag="TreeTold"):
    call: int
    answer: TreeAnswer


class WantSnapshot(Message, tag="WantSnapshot"):
    """Send the part of this job's snapshot that begins at this entry and chunk."""

    call: int
    job: int
    start: tuple[int, int]
    base: str | None = None
    """The node has a tree of this snapshot, whose chunks need not be sent."""


class Looked(Message, tag="Looked"):
    call: int
    problem: str | None = None


class Fed(Message, tag="Fed"):
    call: int
    offset: int | None
    """This is how much input the rank has been given, or `None` if it takes no more."""


class Signalled(Message, tag="Signalled"):
    """This many processes were sent the signal."""

    call: int
    count: int


class ChannelTold(Message, tag="ChannelTold"):
    call: int
    answer: channels.Answer


DaemonOrder = StartDaemon | StopDaemon | NeedDaemon
RankOrder = Start | Go | Pin | Stop | Recall | Retime | Stored | Feed | AskChannel
DeviceOrder = ClearFault | Prepare | Lend | Look
LinkOrder = Recount | Obey
FileOrder = ReadLogs | ReleaseLogs | AskShards | AskTree | Forget | ListFolders | DeleteCheckpoints
Order = LinkOrder | RankOrder | DaemonOrder | DeviceOrder | FileOrder | Pulse | Retire | Signal | SnapshotPart
CallAnswer = LogsRead | Folders | Shards | TreeTold | Fed | Looked | Signalled | ChannelTold
"""Each of these answers the order that had the same `call`."""
News = Hello | Recounted | Report | Reading | Beat | WantSnapshot | DaemonEnded | CallAnswer


class Bulletin(Struct):
    """This is one batch from an agent, stamped with the node's own time of day."""

    sent_at: float
    news: list[News]
    booted_at: float | None = None
