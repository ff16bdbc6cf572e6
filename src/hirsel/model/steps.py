"""A step is a set of tasks that run together within the ranks of a running job, as `srun` starts them."""

from __future__ import annotations

from typing import Annotated

from msgspec import Meta, Struct

from hirsel.model.limits import MAX_NAME_LENGTH, MAX_RANKS
from hirsel.model.records import Wiring

_Count = Annotated[int, Meta(ge=1, le=MAX_RANKS)]
_Amount = Annotated[int, Meta(ge=0, lt=2**62)]


class StepRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """This is what a step asks of its job. Amounts are for one rank unless they say otherwise."""

    name: Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
    tasks: _Count
    ranks: _Count
    """Its tasks are spread over this many ranks."""
    required: tuple[int, ...] = ()
    excluded: tuple[int, ...] = ()
    tasks_per_rank: _Count | None = None
    """This is the most."""
    cpus_per_task: _Amount = 1
    exact: bool = False
    """It takes only its tasks' CPUs, and not all of a rank's."""
    gpus_per_task: _Amount | None = None
    gpus: _Amount | None = None
    """With no count of GPUs at all, it takes all of a rank's."""
    total_gpus: _Amount | None = None
    memory_bytes: _Amount = 0
    memory_per_cpu: _Amount = 0
    overlap: bool = False
    """It neither waits for other steps nor makes them wait."""
    mpi: bool = False
    """Its tasks are joined into one MPI world."""


class StepPart(Struct, frozen=True):
    """This is what a step has of one rank."""

    rank: int
    tasks: int
    cpus: int
    memory_bytes: int
    cards: tuple[int, ...]
    """These are places in the rank's list of slices."""


class Step(Struct, kw_only=True, omit_defaults=True):
    """This is the stored record of a step."""

    job: int
    ticket: int
    number: int
    name: str
    token: str
    parts: list[StepPart]
    overlap: bool = False
    wiring: Wiring | None = None
    pmi_port: int | None = None
    """This is known once the tasks of an MPI step's first part have started."""
    started_at: float
    ended_at: float | None = None
    exit_code: int | None = None
    signal: int | None = None


def channel_name(step: int) -> str:
    """Return the name of a step's channel on each of its ranks."""
    return f"step{step}"
