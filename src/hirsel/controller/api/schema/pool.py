"""These types describe the JSON of the pool, its nodes and their cards."""

from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta

from hirsel.controller.api.schema.jobs import Job, Live
from hirsel.controller.api.schema.leases import Offering, OfferingSum
from hirsel.controller.api.schema.reservations import Booking, Maintenance
from hirsel.controller.api.schema.values import Duration, Id, Kind, PageOptions, Time


class Slice(TypedDict):
    """What one holder has of a card."""

    kind: Kind
    profile: Annotated[str | None, Meta(description="Its MIG profile or vGPU type.")]
    memory_bytes: int
    used_bytes: int | None
    holder: Literal["job", "pod", "kubernetes", "guest", "other"]
    name: str
    user: str | None
    job: Id | None
    rank: int | None
    lease: str | None
    idle_seconds: Annotated[int | None, Meta(description="Set once it has sat idle for a minute.")]


class Instance(TypedDict):
    uuid: str
    profile: str
    memory_bytes: int
    start: int | None


class Vgpu(TypedDict):
    device: str
    type: str


class Pod(TypedDict):
    namespace: str
    name: str
    container: str
    resource: str
    leases: list[str]
    memory_bytes: int
    used_bytes: int | None
    over_share: bool


class Process(TypedDict):
    pid: int
    user: str | None
    command: str | None
    memory_bytes: int | None
    job: Id | None
    pod: str | None
    rank: int | None


class Kept(TypedDict):
    """What is set aside of a card for a job that waits. Others may have it if they cannot delay that job."""

    job: Id
    name: str
    user: str
    memory_bytes: int


class Card(TypedDict):
    uuid: str
    index: int
    model: str
    pci_address: str | None
    memory_bytes: Annotated[int, Meta(description="What can be leased: its total less the driver's reserve.")]
    leased_bytes: int
    foreign_bytes: Annotated[int, Meta(description="Used outside any lease.")]
    excess_bytes: Annotated[int, Meta(description="Used by ranks beyond their leases.")]
    free_bytes: Annotated[int, Meta(description="What could be given out.")]
    kept_bytes: Annotated[int, Meta(description="The part of `free_bytes` that is kept for waiting jobs.")]
    kept_for: list[Kept]
    used_bytes: int | None
    utilization: Annotated[int | None, Meta(description="Percent.")]
    temperature_celsius: int | None
    power_watts: float | None
    power_limit_watts: float | None
    driver_version: str | None
    cuda_version: str | None
    healthy: bool
    problem: str | None
    mig_mode: bool
    mig_instances: list[Instance]
    for_guests: bool
    vgpus: list[Vgpu]
    simulated: bool
    jobs: list[Id]
    leases: list[str]
    slices: list[Slice]
    reservation: Annotated[Booking | None, Meta(description="Its present or next one.")]
    pods: list[Pod]
    processes: list[Process]


class NodeJob(Live):
    """What one job or task uses of one node, and what it holds there."""

    id: Id
    name: str
    user: str
    leased_cpus: float
    leased_memory_bytes: int


class DiskHolder(TypedDict):
    job: str
    kind: Literal["logs", "checkpoints"]
    user: str | None
    bytes: int


class ShortDisk(TypedDict):
    path: str
    size_bytes: int
    free_bytes: int
    full: bool
    text: str
    holders: Annotated[list[DiskHolder], Meta(description="The largest of the jobs' folders on it.")]
    users: Annotated[dict[str, int], Meta(description="The bytes of the users who have the most.")]
    other_bytes: Annotated[int | None, Meta(description="What is no job's logs or default checkpoints.")]


class Node(TypedDict):
    id: str
    name: str
    state: Literal["up", "draining", "lost", "stopped"]
    reason: Annotated[str | None, Meta(description="Why nothing can start on it.")]
    left_at: Annotated[Time | None, Meta(description="Since when it has been lost or stopped.")]
    maintenance: Maintenance | None
    agent_pid: int | None
    version: str | None
    address: str | None
    labels: dict[str, str]
    mpi: bool
    overrun: Annotated[Literal["stop", "warn"], Meta(description="What happens to a rank over its share.")]
    overrun_after: Annotated[float, Meta(description="The seconds for which a rank may be over its share.")]
    cpus: float
    leased_cpus: float
    memory_bytes: int
    leased_memory_bytes: int
    mem_overrun: Annotated[str | None, Meta(description="What happens to a job over its --mem.")]
    jobs: Annotated[list[NodeJob], Meta(description="Those that run, the one with the most RAM first.")]
    short_disks: list[ShortDisk]
    gpus: list[Card]


class Controller(TypedDict):
    pid: int
    host: str
    home: str
    address: str | None
    version: str
    problem: str | None
    clock_ahead: float


class Allocation(TypedDict):
    job: str
    ends_at: Time | None


class Tasks(TypedDict):
    queued: int
    running: int


class Heading(TypedDict):
    controller: Controller
    allocation: Allocation | None
    paused: str | None
    tasks: Tasks


class Status(Heading):
    nodes: list[Node]
    offerings: list[Offering]
    default_time: float | None
    max_time: float | None


class Totals(TypedDict):
    """The sizes are sums over all cards."""

    nodes: int
    nodes_lost: int
    cards: int
    cards_simulated: int
    cards_unhealthy: int
    memory_bytes: int
    leased_bytes: int
    used_bytes: int
    foreign_bytes: int
    free_bytes: int
    kept_bytes: Annotated[int, Meta(description="The part of what is free that is kept for waiting jobs.")]


class Alert(TypedDict):
    kind: Literal["lost", "closed", "planned", "unknown", "disk", "unhealthy", "idle"]
    node: str
    card: int | None
    job: Id | None
    text: str


class Looking(PageOptions, total=False):
    find: Annotated[
        str, Meta(description="Words: parts of a name, state, label, model, holder or user, or whole ids.")
    ]
    alerts: Annotated[int, Meta(ge=0, le=200, description="The most alerts to give. By default 20.")]


class Overview(Heading):
    now: Time
    totals: Totals
    offerings: list[OfferingSum]
    alerts: list[Alert]
    more_alerts: bool
    alerts_found: int
    waiting_found: int
    waiting: Annotated[list[Job], Meta(description="The first few.")]
    nodes_found: int
    nodes: Annotated[list[Node], Meta(description="One page of those found, by name.")]


class Span(TypedDict, total=False):
    span: Literal["hour", "day"]


class Series(TypedDict):
    utilization: list[float | None]
    used_bytes: list[float | None]
    leased_bytes: list[float | None]
    temperature_celsius: list[float | None]
    power_watts: list[float | None]


class CardHistory(Series):
    """Its own series have the mean of each step, and those of `peaks` the highest reading."""

    uuid: str
    index: int
    peaks: Series


class History(TypedDict):
    """Each series has a point for every `step` seconds from `start`."""

    start: Time
    step: int
    cards: list[CardHistory]
    breaks: Annotated[list[int], Meta(description="The points in which readings began again after a gap.")]
    problem: Annotated[str | None, Meta(description="Why points are missing, if they could not be stored.")]


class Finding(TypedDict):
    node: str | None
    level: Literal["ok", "note", "warning", "error"]
    subject: str
    text: str
    advice: str | None


class Findings(TypedDict):
    findings: list[Finding]


class NodeChanged(TypedDict):
    name: str
    state: Literal["up", "draining", "lost", "stopped", "removed"]
    jobs: list[Id]


class NodeDrained(NodeChanged):
    maintenance: Maintenance | None
    warnings: list[str]


class Clearing(TypedDict, total=False):
    card: Annotated[str, Meta(description="Its index, its UUID or the start of it, or its PCI address.")]
    node: str


class Cleared(TypedDict):
    node: str
    uuid: str
    problem: str | None


class PruningJob(TypedDict, total=False):
    checkpoints: Annotated[bool, Meta(description="Also delete default checkpoints whose jobs are gone.")]
    unfetched: Annotated[bool, Meta(description="Also delete files in snapshots that nobody has fetched.")]


class Pruning(PruningJob, total=False):
    older_than: Duration


class Resumed(TypedDict):
    resumed: list[Id]


class Pruned(TypedDict):
    pruned: int
    checkpoint_folders: NotRequired[int]
    checkpoint_bytes: NotRequired[int]
    problems: NotRequired[list[str]]


class Stopping(TypedDict, total=False):
    force: bool
    keep_jobs: bool
    grace: Duration


class Stopped(TypedDict):
    pid: int
    cancelled: list[Id]
    unfinished: int
