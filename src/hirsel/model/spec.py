"""What a user asks for: the job's needs, its rules, and the command to run."""

from __future__ import annotations

from msgspec import Struct

from hirsel.model.cards import MigInstance
from hirsel.model.indices import Runs
from hirsel.model.text import counted
from hirsel.model.units import format_size

MILLION = 1_000_000
WHOLE_CARD_OFFERING = "gpu"


class GpuRequest(Struct, frozen=True, omit_defaults=True):
    """One rank's GPU: whole cards, or else part of one card by size, by fraction or by MIG profile."""

    cards: int = 1
    memory_bytes: int | None = None
    millionths: int | None = None
    profile: str | None = None

    @property
    def whole(self) -> bool:
        return self.memory_bytes is None and self.millionths is None and self.profile is None

    def bytes_on(self, card_bytes: int) -> int:
        """How much of a card of this size the request takes."""
        if self.millionths is not None:
            return card_bytes * self.millionths // MILLION
        return card_bytes if self.memory_bytes is None else self.memory_bytes

    def is_met_by(self, instance: MigInstance) -> bool:
        if self.memory_bytes is not None:
            return instance.owns_its_memory and self.memory_bytes <= instance.memory_bytes
        return self.profile == instance.profile

    def describe(self) -> str:
        if self.profile is not None:
            return f"a MIG instance of {self.profile}"
        if self.millionths is not None:
            return f"{self.millionths / MILLION:g} of a card"
        if self.memory_bytes is not None:
            return f"{format_size(self.memory_bytes)} on one card"
        return counted(self.cards, "whole card")


class Needs(Struct, frozen=True, kw_only=True, omit_defaults=True, cache_hash=True):
    """Everything that decides where a job fits. Jobs with equal needs wait in one line."""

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
    share_cards: bool = False
    mpi: bool = False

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


class JobSpec(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What the scheduler knows of a job."""

    name: str
    needs: Needs = Needs()
    time_limit: float | None = None
    grace: float = 60.0
    retries: int | None = None
    """`None` leaves it to whether the job has checkpoints."""
    stall_after: float | None = None
    requeue: bool = True
    priority: int = 0
    after: tuple[int, ...] = ()
    after_any: tuple[int, ...] = ()
    array: Runs | None = None
    max_parallel: int | None = None
    preemptible: bool = False
    own_dvm: bool = False
    launcher: bool = False
    """The command runs once, as rank 0, and starts the other ranks itself."""
    attached: bool = False
    """Its submitter follows it, as `hirsel run` does."""
    stdin: bool = False
    """Its submitter feeds standard input to rank 0 of the first attempt."""


class Command(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What only the node needs of a job. It is bytes, because Linux's arguments and paths are."""

    argv: tuple[bytes, ...]
    cwd: bytes
    env: dict[bytes, bytes] = {}
    umask: int = 0o022
    output: bytes | None = None
    error: bytes | None = None
    checkpoint_dir: bytes | None = None
    """Absolute, or else within each node's own folder of checkpoints."""
    resume_from: tuple[int, int | None] | None = None
    """The job, and perhaps the task of it, whose folder that is."""
    each_line: bool = False

    def checkpoints(self, job: int, index: int | None) -> bytes:
        folder = self.checkpoint_dir or b"%d" % job
        return folder if index is None else b"%s/%d" % (folder, index)
