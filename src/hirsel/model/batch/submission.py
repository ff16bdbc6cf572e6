"""This module checks a submission's `batch` field, which makes the job behave as a batch job of Slurm's."""

from __future__ import annotations

from typing import Annotated, Any

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from hirsel.model import limits
from hirsel.model.batch.ids import MAX_ARRAY_SIZE
from hirsel.model.batch.programs import interpreter_of
from hirsel.model.errors import BadRequest
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.options import check_joinable, check_names
from hirsel.model.jobs.spec import Batch, Command, Condition, JobSpec, needing_keeper
from hirsel.model.revisions import BATCH_REVISION
from hirsel.model.units import parse_integer

_FIELDS = (*Batch.__struct_fields__, "gpus", "after_failure", "after_each", "conditions", "any_condition")
_JobIds = Annotated[
    tuple[Annotated[int, Meta(ge=0, lt=10**18)], ...], Meta(max_length=limits.MAX_LIST_LENGTH)
]
_Conditions = Annotated[tuple[Condition, ...], Meta(max_length=limits.MAX_LIST_LENGTH)]


def with_batch(spec: JobSpec, command: Command, fields: dict[str, Any]) -> tuple[JobSpec, Command]:
    """Return the job as a batch job. `fields` has been through `parse_submission`, so its text is bytes."""
    check_names(fields, _FIELDS)
    needs, gpus = spec.needs, parse_integer(fields.pop("gpus", 1), "gpus", 1, limits.MAX_OFFERING_COUNT)
    try:
        spec = _with_dependencies(spec, fields)
        batch = msgspec.convert(fields, Batch)
    except msgspec.ValidationError as error:
        raise BadRequest(f"batch: {error}") from None
    if batch.script is not None and not (batch.script.startswith(b"#!") and interpreter_of(batch.script)):
        raise BadRequest("a batch script begins with #! and the path of its interpreter")
    if len(batch.script or b"") > limits.MAX_SCRIPT_BYTES:
        raise BadRequest(f"a batch script may have {limits.MAX_SCRIPT_BYTES:,} bytes at most")
    if needs.most_ranks or needs.each_node:
        raise BadRequest("a batch job has a fixed number of ranks")
    check_joinable(needs)
    if needs.mpi or spec.launcher or command.container or command.each_line or command.sweep:
        raise BadRequest("a batch job takes none of --mpi, --launcher, --image, --each-line and --grid")
    if batch.tasks is not None and batch.tasks < needs.ranks:
        raise BadRequest(f"a batch job of {needs.ranks} ranks needs at least as many tasks")
    parse_integer(batch.cpus_per_task, "cpus_per_task", 1, 10**9)
    if spec.array and spec.array[-1][1] > MAX_ARRAY_SIZE:
        raise BadRequest(f"the indices of a batch job's array must be below {MAX_ARRAY_SIZE:,}")
    gpu = needs.gpu and replace(needs.gpu, cards=needs.gpu.cards * gpus)
    spec = replace(spec, needs=replace(needs, gpu=gpu), batch=True)
    return needing_keeper(spec, "sbatch", BATCH_REVISION), replace(command, batch=batch)


def with_only_conditions(spec: JobSpec, fields: object) -> JobSpec:
    """Return the job after an update's `dependencies`, which replace whatever it waited for."""
    if not isinstance(fields, dict):
        raise BadRequest("dependencies must be an object")
    check_names(fields, ("conditions", "any_condition"))
    try:
        new = _with_dependencies(replace(spec, after=(), after_any=()), dict(fields))
    except msgspec.ValidationError as error:
        raise BadRequest(f"dependencies: {error}") from None
    return replace(new, after_each=spec.after_each)


def _with_dependencies(spec: JobSpec, fields: dict[str, Any]) -> JobSpec:
    failures = msgspec.convert(fields.pop("after_failure", ()), _JobIds)
    arrays = tuple(dict.fromkeys(msgspec.convert(fields.pop("after_each", ()), _JobIds)))
    conditions = msgspec.convert(fields.pop("conditions", ()), _Conditions)
    if not all(0 <= number < 10**18 for x in conditions for number in (x.job, x.task or 0, x.delay)):
        raise BadRequest("batch: a condition's job, task and delay must be from 0 to below 10^18")
    if arrays and not 0 < len(arrays) * array_indices.count(spec.array or []) <= limits.MAX_TASK_DEPENDENCIES:
        raise BadRequest(
            "only an array can follow others task by task, as with aftercorr, and its tasks may wait for "
            f"{limits.MAX_TASK_DEPENDENCIES:,} others at most; afterok waits for a whole array"
        )
    return replace(
        spec,
        after_any=tuple(dict.fromkeys(spec.after_any + failures)),
        after_failure=failures,
        after_each=arrays,
        conditions=conditions,
        any_condition=msgspec.convert(fields.pop("any_condition", False), bool),
    )
