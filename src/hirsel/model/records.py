"""These records are what the pool remembers of nodes, jobs, tasks and attempts.

These are stored by field name. A field may be added with a default; none may be renamed, and no
default may change, without a migration in the store.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta, Struct

from hirsel.model.gpus.cards import Card
from hirsel.model.jobs.array_indices import Runs
from hirsel.model.jobs.spec import Condition, JobSpec
from hirsel.model.units import MIB
from hirsel.model.users import AdminDecisions

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]

Value = bool | int | float | str | None
"""What a task reports under one name."""

StopCause = Literal["cancel", "time", "overrun", "peer", "fault", "mpi", "abort", "stall", "idle"]
"""Why the pool stopped a rank: `peer` is another rank's failure, and `fault` is the pool's own.

`mpi` is a world that broke or could not be made, and `abort` is an `MPI_Abort` heard through PMI.
"""

Phase = Literal["checking", "wiring", "prefilled", "starting", "running", "stopping", "ended"]
"""Where an attempt is in its life. It is derived from the stored fields.

- `checking`: a gang's nodes are checking that they can start it.
- `wiring`: they all can, and an MPI job waits for its DVM.
- `prefilled`: it is queued at a keeper, behind another task on the same grant.
- `starting`: its ranks may start, and not all are known to have.
- `running`: all its ranks have started.
- `stopping`: the pool has ordered its ranks to stop.
"""


class NodeInfo(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What an agent says of its node on joining."""

    id: str
    """The id lasts as long as the node's folder does, whatever the node is called."""
    name: str
    millicpus: int
    memory_bytes: int
    labels: dict[str, str] = {}
    agent_pid: int | None = None
    version: str | None = None
    address: str | None = None
    """Where other nodes reach it."""
    controller_address: str | None = None
    """Where it reaches the controller. `None` on the controller's own node."""
    stops_overruns: bool = True
    overrun_after: float = 5.0
    mem_overrun: str = "protect"
    foreign_tolerance: int = 256 * MIB
    hostname: str | None = None
    logs: str | None = None
    """The folder of its logs, where a controller that shares its disk can read them without it."""
    prrte: bool = False
    """PRRTE is installed, so it can run `--mpi` ranks."""
    container_runtime: str | None = None
    """The program through which it runs `--image` ranks."""
    max_log: int | None = None
    """What it keeps of one rank's output in one attempt."""
    installs_prrte: str | None = None
    """The command that would install it there, if it was missing when the agent started."""
    revision: int = 0
    """The revision of the keepers that its agent starts."""
    older_keepers: dict[str, int] = {}
    """The revision of each earlier keeper that still runs, by its user. The agent's own has none."""
    bystander: bool = False
    """It offers nothing and is not listed, as where the controller of a Slurm pool runs."""

    @property
    def local(self) -> bool:
        return self.controller_address is None


class Maintenance(Struct, frozen=True, omit_defaults=True):
    """The times and the reason of a drain."""

    start: float | None = None
    """When the node is to be empty. Without it, no job is stopped."""
    end: float | None = None
    reason: str | None = None


class Node(Struct, kw_only=True, omit_defaults=True):
    """One machine of the pool, with the cards that it last reported."""

    info: NodeInfo
    cards: tuple[Card, ...] = ()
    draining: bool = False
    maintenance: Maintenance | None = None
    dead: bool = False
    """Its attempts were written off, and it has not been heard from since."""
    removed: bool = False
    stopped: bool = False
    """It left on purpose, and has not been back."""
    left_at: float | None = None
    """When it was last heard from, if it has not been back."""
    freeze_after: float = 0.0
    """The longest that its keeper may have been told to run on without the controller."""


class DeviceAssignment(Struct, frozen=True, omit_defaults=True):
    """One slice given to one holder."""

    uuid: str
    card_uuid: str
    kind: Literal["whole", "share", "mig", "vgpu"]
    memory_bytes: int
    simulated: bool = False
    profile: str | None = None
    """Its MIG profile or its vGPU type."""
    start: int | None = None
    """Where its MIG instance lies, so that it can be made, and made again after a reboot."""
    bus: Literal["mdev", "pci"] | None = None
    """How a guest is given it."""
    address: str | None = None
    """The PCI function that it is, or is made on."""
    card_address: str | None = None
    borrowed: bool = False
    """Its vGPU was there before it, and stays after it."""

    @property
    def device(self) -> str:
        """Its name in sysfs, and in a guest's definition."""
        return self.address if self.bus == "pci" and self.address else self.uuid


def card_of(lease: DeviceAssignment, cards: Iterable[Card]) -> Card | None:
    """A card for guests is known by its address, since it shows a UUID only while NVML works."""
    if lease.card_address:
        return next((card for card in cards if card.pci_address == lease.card_address), None)
    return next((card for card in cards if card.uuid == lease.card_uuid), None)


class Placement(Struct, frozen=True, omit_defaults=True):
    """The node, CPUs, RAM and devices that one rank holds."""

    node: str
    millicpus: int
    memory_bytes: int = 0
    leases: tuple[DeviceAssignment, ...] = ()
    offering: str | None = None
    """The named offering that the leases count towards."""


class StopRequest(Struct, frozen=True):
    """The pool's decision to stop an attempt."""

    cause: StopCause
    reason: str
    grace: float = 0.0
    planned: bool = False
    """A fault that was bound to come, as an allocation's end is. It says nothing against the job."""
    aborted: tuple[int, int] | None = None
    """The rank that called `MPI_Abort`, and its code."""
    keeper_lost: bool = False
    """The fault is that the keeper was killed or told to stop, which the job itself may have done."""


class LogFile(Struct, frozen=True):
    """A file of the user's choosing, and where in it one rank's output begins."""

    path: bytes
    start: int


_Step = Annotated[int, Meta(ge=0, lt=10**18)]


class Progress(Struct, frozen=True, omit_defaults=True):
    """What an attempt's `Checkpointer` has said, in steps done."""

    step: _Step | None = None
    """`None` outside its loop."""
    reached: _Step | None = None
    committed: _Step | None = None
    resumed: _Step | None = None
    stopped: bool = False
    """It left its loop early, on SIGTERM."""
    saves: Annotated[int, Meta(ge=0, lt=10**12)] = 0
    """How many checkpoints it has committed. A release that did not count them leaves this 0."""
    saved_at: Annotated[float, Meta(ge=0, lt=2**36)] | None = None
    """When it committed the latest."""


class Exit(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How a rank ended."""

    at: float
    code: int | None = None
    """As a shell gives it, with 128 + N for signal N. `None` if it never ran, or nobody saw it end."""
    signal: int | None = None
    problem: str | None = None
    """Why it could not be started."""
    halt: StopRequest | None = None
    """Set if the pool had begun to stop it while it still ran."""
    last_lines: bytes = b""
    log_sizes: tuple[int, int] | None = None
    """Where its standard output and standard error end."""
    unwritten: tuple[bytes, bytes] | None = None
    """What follows there in each, if the disk of its log would not take the last of its output."""
    cpu_seconds: float | None = None
    peak_ram_bytes: int | None = None
    oom_kills: int | None = None
    """How many of its processes the kernel killed for lack of memory, where that is known."""
    at_memory_max: bool = False
    """It was its own `--mem` that it lacked memory under, and not the node's RAM."""
    gpu_oom: str | None = None
    """The words in which it said that GPU memory ran out. Empty if it did not; `None` if nobody looked."""
    aborted: bool = False
    """It called `MPI_Abort`, and `at` is when."""
    warning: str | None = None
    progress: Progress | None = None


class Wiring(Struct, frozen=True):
    """How an attempt's ranks are joined into one MPI world."""

    dvm: str
    secret: int
    """This tells its placeholders from those of an earlier try, and admits its ranks to its PMI server."""


class Rank(Struct, kw_only=True, omit_defaults=True):
    """One process of an attempt, with its placement and how it ended."""

    place: Placement
    keeper: str
    """The keeper that it was ordered from. If that one never heard of it, it never ran."""
    port: int | None = None
    """Set once its node has found that it can start."""
    pmi_port: int | None = None
    server_port: int | None = None
    """What it got for `--port`."""
    pulling: str | None = None
    """What its node last said of the image that it waits for."""
    vacant: bool = False
    """Its place is held for a launcher, so the pool starts nothing there."""
    pid: int | None = None
    logs: tuple[LogFile | None, LogFile | None] = (None, None)
    untagged: bool = False
    """Its logs are in a folder that is named by the job's id alone."""
    commit: str | None = None
    """The git commit of its folder as it started."""
    peak_gpu_bytes: int | None = None
    exit: Exit | None = None


class Attempt(Struct, kw_only=True, omit_defaults=True):
    """One try at running a task."""

    number: int
    ticket: int
    """This names the attempt in every order and report. No two attempts ever share one."""
    grant: int
    """The id of its allocation, which is the ticket of the first attempt on it."""
    ranks: list[Rank]
    ahead: bool = False
    """It was prefilled behind another task on its grant. The keeper returns it if it cannot start soon."""
    released: bool = False
    """Its ranks may start. A gang's are released only once all of them can."""
    wiring: Wiring | None = None
    halt: StopRequest | None = None
    started_at: float | None = None
    ended_at: float | None = None
    reason: str | None = None
    exit_code: int | None = None
    failed_rank: int | None = None
    progress: Progress | None = None
    commits: tuple[tuple[float, int], ...] = ()
    """The time and the step of the latest checkpoints that the pool heard of."""
    share_reason: str | None = None
    """Why `--gpu auto` gave it this share."""
    utilization_sum: float = 0.0
    utilization_samples: int = 0
    warnings: dict[str, str] = {}

    @property
    def phase(self) -> Phase:
        if self.ended_at is not None:
            return "ended"
        if self.halt:
            return "stopping"
        if not self.released:
            return "wiring" if all(rank.port is not None for rank in self.ranks) else "checking"
        if all(rank.pid is not None or rank.vacant for rank in self.ranks):
            return "running"
        return "prefilled" if self.ahead else "starting"


class TaskResults(Struct, omit_defaults=True):
    """The last value of each name that a task has reported, in any of its attempts."""

    values: dict[str, Value] = {}
    attempt: int = 1
    ranks: dict[str, int] = {}
    """The lowest rank that has reported each name in that attempt, if it is a gang's."""
    saved_at: float = 0.0


class Task(Struct, kw_only=True, omit_defaults=True):
    """One index of an array. A plain job is the single task 0."""

    job: int
    index: int
    state: State = "queued"
    attempts: list[Attempt] = []
    failures: int = 0
    requeues: int = 0
    keeper_losses: int = 0
    """How many of its attempts in a row lost their keeper soon after they started."""
    refusals: dict[str, str] = {}
    """The nodes that could not start it since it last ran, each with the cause."""
    least_gpu_bytes: int = 0
    """With `--gpu auto`, the share that its own attempts have shown it to need."""
    outgrown_bytes: int = 0
    enlargements: int = 0
    from_zero: bool = False
    """It was last requeued with no checkpoint reported."""
    cancelling: bool = False
    requeuing: str | None = None
    """Why it goes back in the queue once its attempt has ended, however that ends."""
    unmet: tuple[Condition, ...] = ()
    """What it still waits for, of its job's `after_each`."""
    results: TaskResults | None = None
    reason: str | None = None
    ended_at: float | None = None

    @property
    def attempt(self) -> Attempt:
        return self.attempts[-1]

    @property
    def under_way(self) -> bool:
        return bool(self.attempts) and self.attempts[-1].ended_at is None


class Job(Struct, kw_only=True, omit_defaults=True):
    """What a user submitted, with counts of how its tasks have ended."""

    id: int
    user: str
    spec: JobSpec
    submitted_at: float
    size: int = 1
    fresh: Runs = []
    """Tasks that have never been given out, and so have no record of their own."""
    skipped: Runs = []
    """Tasks that were cancelled before they were ever given out."""
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    awaiting: set[int] = set()
    unmet: tuple[Condition, ...] = ()
    image_digest: str | None = None
    """The digest that its image's tag had when a node first looked it up."""
    held: bool = False
    held_tasks: set[int] = set()
    """The unfinished tasks of an array that are held one by one."""
    decisions: AdminDecisions | None = None
    restored: bool = False
    """It was unfinished in a store that went back in time, so it waits for an administrator's word."""
    nodes: set[str] = set()
    """The nodes that may hold its logs."""
    notified: tuple[str, ...] = ()
    """The events of an array's tasks that its owner has been told of."""
    refusals: dict[str, str] = {}
    """The nodes that could not start a task of it, each with the latest cause."""
    commits: tuple[str, ...] = ()
    """The first few git commits at which an array's tasks started."""
    gpu_fit: tuple[int, int] | None = None
    """With a fixed share: the one that would have done for its tasks so far, and the least that they held."""
    cancel_reason: str | None = None
    started_at: float | None = None
    ended_at: float | None = None

    @property
    def waits_for_others(self) -> bool:
        return bool(self.awaiting or self.unmet)

    @property
    def unfinished(self) -> int:
        return self.size - self.succeeded - self.failed - self.cancelled

    @property
    def outcome(self) -> State | None:
        if self.unfinished:
            return None
        return "failed" if self.failed else "cancelled" if self.cancelled else "succeeded"


def run_seconds(job: Job, task: Task | None, now: float) -> float | None:
    """Return how long a task's latest attempt has run, or without a task, how long its whole array has."""
    run = task.attempt if task and task.attempts else job
    return None if run.started_at is None else max(0.0, (run.ended_at or now) - run.started_at)
