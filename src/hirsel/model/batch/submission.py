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
from hirsel.model.jobs.options import check_joinable, check_names
from hirsel.model.jobs.spec import Batch, Command, JobSpec, KeeperNeed
from hirsel.model.revisions import BATCH_REVISION
from hirsel.model.units import parse_integer

_FIELDS = (*Batch.__struct_fields__, "gpus", "after_failure")
_JobIds = Annotated[
    tuple[Annotated[int, Meta(ge=0, lt=10**18)], ...], Meta(max_length=limits.MAX_LIST_LENGTH)
]


def with_batch(spec: JobSpec, command: Command, fields: dict[str, Any]) -> tuple[JobSpec, Command]:
    """Return the job as a batch job. `fields` has been through `parse_submission`, so its text is bytes."""
    check_names(fields, _FIELDS)
    needs, gpus = spec.needs, parse_integer(fields.pop("gpus", 1), "gpus", 1, limits.MAX_OFFERING_COUNT)
    try:
        failures = msgspec.convert(fields.pop("after_failure", ()), _JobIds)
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
    needs = replace(needs, gpu=gpu, keeper=KeeperNeed("sbatch", BATCH_REVISION))
    spec = replace(spec, after_any=tuple(dict.fromkeys(spec.after_any + failures)), after_failure=failures)
    return replace(spec, needs=needs, batch=True), replace(command, batch=batch)
