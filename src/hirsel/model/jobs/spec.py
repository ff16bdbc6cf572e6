"""These types hold what a user asks for: the job's resources, its rules, and the command to run."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hirsel.model.gpus.partitions import MigInstance, owns_its_memory
from hirsel.model.jobs.array_indices import Runs
from hirsel.model.jobs.folders import job_folder
from hirsel.model.jobs.rlimits import SoftLimits
from hirsel.model.text import counted
from hirsel.model.units import format_size

MILLION = 1_000_000
WHOLE_CARD_OFFERING = "gpu"
PASSTHROUGH_OFFERING = "passthrough"
PLACEHOLDER = re.compile(rb"(?<!\$)\{[^{}]+\}")
"""With a dollar sign before it, a name in braces is the shell's."""
AUTO = "auto"


class GpuRequest(Struct, frozen=True, omit_defaults=True):
    """A holder asks for whole cards, or for parts of cards by size, fraction, MIG profile or vGPU type."""

    cards: int = 1
    """The holder gets this many slices."""
    memory_bytes: int | None = None
    millionths: int | None = None
    profile: str | None = None
    vgpu: str | None = None
    passthrough: bool = False
    """Whole cards that are bound to vfio-pci."""
    isolated: bool = False
    offering: str | None = None
    """The name that it was asked for by. The pool fills in the other fields from it."""
    models: tuple[str, ...] = ()
    """The cards that its offering allows."""

    @property
    def whole(self) -> bool:
        return (self.memory_bytes, self.millionths, self.profile, self.vgpu) == (None, None, None, None)

    @property
    def only_mig(self) -> bool:
        return self.profile is not None or (self.isolated and self.memory_bytes is not None)

    @property
    def for_guests(self) -> bool:
        return self.passthrough or self.vgpu is not None

    @property
    def kind(self) -> str:
        return "vgpu" if self.vgpu else "mig" if self.only_mig else "whole" if self.whole else "share"

    def bytes_on(self, card_bytes: int) -> int:
        """Return how much of a card of this size the request takes."""
        if self.millionths is not None:
            return card_bytes * self.millionths // MILLION
        return card_bytes if self.memory_bytes is None else self.memory_bytes

    def is_met_by(self, instance: MigInstance) -> bool:
        if self.memory_bytes is not None:
            return owns_its_memory(instance) and self.memory_bytes <= instance.memory_bytes
        return self.profile == instance.profile

    def describe(self) -> str:
        if self.whole:
            return counted(self.cards, "whole card") + " bound to vfio-pci" * self.passthrough
        size = format_size(self.memory_bytes or 0)
        if self.vgpu or self.only_mig:
            noun = "vGPU" if self.vgpu else "MIG instance"
            many = f"a {noun}" if self.cards == 1 else counted(self.cards, noun)
            return f"{many} of {self.vgpu or self.profile or 'at least ' + size}"
        if self.millionths is not None:
            cards = "a card" if self.cards == 1 else f"each of {self.cards} cards"
            return f"{self.millionths / MILLION:g} of {cards}"
        return f"{size} on {'one card' if self.cards == 1 else f'each of {self.cards} cards'}"


class Factor(Struct, frozen=True, array_like=True):
    """A factor is a parameter of a sweep, reduced to which tasks have the same value of it."""

    name: str
    stride: int
    """So many tasks in a row have one value."""
    codes: bytes
    """These number the value of each such row of tasks, and then repeat."""
    values: int

    def value_of(self, index: int) -> int:
        return self.codes[index // self.stride % len(self.codes)]

    def first_like(self, index: int) -> int:
        """Return the index of the first task with this task's value."""
        return self.codes.index(self.value_of(index)) * self.stride


class AutoShare(Struct, frozen=True, omit_defaults=True):
    """The pool sizes this job's GPU request from the runs of `program`, and rewrites it as it learns."""

    program: str
    usual: GpuRequest = GpuRequest()
    """This is for the next task, unless that has been seen to need more."""
    reason: str = ""
    learnt: bool = False
    factors: tuple[Factor, ...] = ()


class KeeperNeed(Struct, frozen=True, omit_defaults=True):
    """A job names `option`, which only a keeper of this revision or a later one can honour."""

    option: str
    revision: int
    user: str = ""
    """Whose keeper would run the job, or nothing for the agent's own."""


class ResourceRequest(Struct, frozen=True, kw_only=True, omit_defaults=True, cache_hash=True):
    """A request is everything that decides where a job fits. Jobs with equal requests queue together."""

    gpu: GpuRequest | None = None
    gpu_optional: bool = False
    """The `cuda-preferred` policy: the CPU will do when no GPU is free."""
    models: tuple[str, ...] = ()
    millicpus: int = 1000
    memory_bytes: int = 0
    ranks: int = 1
    most_ranks: int | None = None
    """With this, `ranks` is the least, and each attempt takes as many as fit."""
    nodes: int | None = None
    each_node: bool = False
    on: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    """The names and labels of `--exclude`."""
    avoid: tuple[str, ...] = ()
    """The ids of nodes that the pool keeps the job from for a while, since it failed there."""
    share_cards: bool = False
    mpi: bool = False
    container: bool = False
    """It has an image, so it needs a node with a container runtime."""
    keeper: KeeperNeed | None = None
    reservation: int | None = None
    """The reservation on whose cards it runs. This is cleared when the reservation ends."""

    @property
    def widest(self) -> int:
        return self.most_ranks or self.ranks

    @property
    def needs_dvm(self) -> bool:
        """A lone rank is rightly a world of one."""
        return self.mpi and (self.widest > 1 or self.each_node)

    @property
    def device_policy(self) -> str:
        if self.gpu is None:
            return "cpu-only"
        return "cuda-preferred" if self.gpu_optional else "cuda-required"


class Condition(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """This is something that another job, or one task of it, must do before a job may start."""

    job: int
    task: int | None = None
    event: Literal["start", "end", "succeed", "fail"] = "succeed"
    """An array starts when all its tasks have. To be cancelled counts as to start, to end and to fail."""
    delay: float = 0.0
    """So many seconds must then pass."""


class JobSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A spec is what the scheduler knows of a job."""

    name: str
    needs: ResourceRequest = ResourceRequest()
    auto: AutoShare | None = None
    time_limit: float | None = None
    endless: bool = False
    """It asked for no time limit, so the pool's default is not for it."""
    begin: float | None = None
    """It starts no earlier than this."""
    grace: float = 60.0
    retries: int | None = None
    """`None` leaves it to whether the job has checkpoints."""
    stall_after: float | None = None
    signal: tuple[int, float] | None = None
    """A signal for each rank's first process, and how many seconds before the time limit it is sent."""
    port: int | None = None
    """The TCP port of its server, or 0 for any that is free."""
    requeue: bool = True
    requeue_at_limit: bool = False
    priority: int = 0
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    after_failure: tuple[int, ...] = ()
    """It is cancelled if one of these succeeds. They are among `after_any`."""
    conditions: tuple[Condition, ...] = ()
    any_condition: bool = False
    """One of its conditions is enough."""
    after_each: tuple[int, ...] = ()
    """Each of its tasks waits for the task of the same index in these arrays to succeed."""
    array: Runs | None = None
    max_parallel: int | None = None
    preemptible: bool = False
    modest: bool = False
    """Its priority was not set by an administrator, so a high one passes only the same user's jobs."""
    tied: bool = False
    """It is cancelled when its submitter goes away."""
    own_dvm: bool = False
    launcher: bool = False
    """The command runs once, as rank 0, and starts the other ranks itself."""
    attached: bool = False
    """Its submitter follows it, as `hirsel run` does."""
    stdin: bool = False
    """Its submitter feeds standard input to rank 0 of the first attempt."""
    notify_on: tuple[str, ...] = ()
    """The events that its owner is told of."""
    batch: bool = False
    """Its ranks on a node start as one. Those after rank 0 only hold their nodes, and end when it does."""
    annotations: dict[str, str] = {}
    """Text that a client keeps with the job. The pool gives it no meaning."""


def needing_keeper(spec: JobSpec, option: str, revision: int) -> JobSpec:
    """Return the spec of a job that names `option`. Of several such options, the newest decides."""
    if spec.needs.keeper and spec.needs.keeper.revision > revision:
        return spec
    return replace(spec, needs=replace(spec.needs, keeper=KeeperNeed(option, revision)))


class Snapshot(Struct, frozen=True, omit_defaults=True):
    """This names the stored copy of a project that a job runs in."""

    id: str
    root: bytes
    """The top of the project, where it was submitted."""
    dirty: bool | None = None


class Mount(Struct, frozen=True, omit_defaults=True):
    """A container sees the node's `source` at `target`."""

    source: bytes
    target: bytes
    read_only: bool = False


class Container(Struct, frozen=True, omit_defaults=True):
    """This is what each of a job's ranks runs in."""

    image: bytes
    """An image's full name in a registry, or the absolute path of a SIF file or a folder."""
    mounts: tuple[Mount, ...] = ()


class Span(Struct, frozen=True, omit_defaults=True):
    """A span is whole numbers as for `range`, each written with zeros before it up to `width` digits."""

    start: int
    stop: int
    step: int = 1
    width: int = 0


class Axis(Struct, frozen=True):
    """An axis is one parameter of `--grid`, with `size` values that are listed or are in spans."""

    name: str
    parts: tuple[Span | tuple[bytes, ...], ...]
    size: int


class Sweep(Struct, frozen=True, omit_defaults=True):
    """A sweep has a task for each row of `--each-row` and each combination of its axes' values."""

    columns: tuple[str, ...] = ()
    axes: tuple[Axis, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return self.columns + tuple([axis.name for axis in self.axes])


def filled_in(argv: Iterable[bytes], values: Mapping[bytes, bytes]) -> list[bytes]:
    """Return the arguments with each of these placeholders replaced, and any other left as it is."""
    return [PLACEHOLDER.sub(lambda match: values.get(match[0], match[0]), word) for word in argv]


class Batch(Struct, frozen=True, omit_defaults=True):
    """This is what a node needs in order to run a job as Slurm runs a batch script."""

    script: bytes | None = None
    """A copy of it is run in place of the command's first word."""
    variables: dict[bytes, bytes] = {}
    """Those of Slurm's variables that were known at submission."""
    tasks: int | None = None
    """How many tasks `srun` starts on all nodes together, if not one on each."""
    cpus_per_task: int = 1
    output: bytes | None = None
    """This, `error` and `input` are file names with Slurm's patterns."""
    error: bytes | None = None
    input: bytes | None = None
    open_mode: Literal["append", "truncate"] | None = None
    signal_steps: bool = False
    """The signal of `--signal` is for the tasks of its steps, and not for the script."""


class Command(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A command is what only the node needs of a job. It is bytes, as Linux's arguments and paths are."""

    argv: tuple[bytes, ...]
    cwd: bytes
    env: dict[bytes, bytes] = {}
    umask: int = 0o022
    limits: SoftLimits = ()
    """The submitter's soft resource limits. Those that it does not name are the keeper's."""
    niceness: int | None = None
    output: bytes | None = None
    error: bytes | None = None
    checkpoint_dir: bytes | None = None
    """The path is absolute, or else within each node's own folder of checkpoints."""
    resume_from: tuple[int, int | None] | None = None
    """The job, and perhaps the task of it, whose folder that is."""
    each_line: bool = False
    sweep: Sweep | None = None
    """No order carries this. Each task is sent its own parameters."""
    container: Container | None = None
    user: str | None = None
    """Whom it runs as, if that is not the pool's owner."""
    terminal: tuple[int, int] | None = None
    """It runs on a terminal, of so many rows and columns."""
    tag: str = ""
    """This tells the job from any other that ever has its id. It is part of the names of its folders."""
    notify: tuple[str, ...] = ()
    """The URLs of its notifications. They are secrets, and no order carries them."""
    commit: str | None = None
    """The git commit at submission. It is empty if the submitter could not look, and a node still may."""
    snapshot: Snapshot | None = None
    clean_env: bool = False
    """`env` is added to the node's login environment."""
    batch: Batch | None = None

    def arguments(
        self, index: int, line: bytes | None, parameters: Mapping[str, bytes], own: Mapping[bytes, bytes] = {}
    ) -> list[bytes]:
        """Return the arguments of one task of an array. `own` has its node's placeholders, such as `{port}`.

        All are filled in at once, so that a value which looks like a placeholder stays as it is.
        """
        values = {b"{%s}" % name.encode(): value for name, value in parameters.items()}
        values |= {b"{index}": b"%d" % index} | ({} if line is None else {b"{line}": line})
        return filled_in(self.argv, {**values, **own})

    def checkpoints(self, job: int, index: int | None) -> bytes:
        folder = self.checkpoint_dir or job_folder(job, self.tag).encode()
        return folder if index is None else b"%s/%d" % (folder, index)
