"""`srun` starts tasks on the nodes of the job that it is called in. Outside a job, it first submits one."""

from __future__ import annotations

import os
import time
from typing import Any

from hirsel.client.jobs import path_of
from hirsel.client.line import Line
from hirsel.client.submission import submitters_environment
from hirsel.model.batch.ids import parse_id
from hirsel.model.batch.variables import identity_variables, placement_variables
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.text import quoted
from hirsel.slurm_commands import connection
from hirsel.slurm_commands.errors import SlurmError, note
from hirsel.slurm_commands.job_flags import Options, from_variables
from hirsel.slurm_commands.steps import flags, tasks
from hirsel.slurm_commands.steps.request import wants_mpi
from hirsel.slurm_commands.steps.step import Step, rules_of


def main(argv: list[str]) -> int:
    typed, command = flags.FLAGS.parse(argv, interspersed=False)
    options = flags.options_in(os.environ) | dict(typed)
    if "help" in options or "usage" in options:
        print(flags.help_text())
        return 0
    if options.get("mpi") == "list":
        print("MPI plugin types are...\n\tnone\n\tpmi2\n\tpmix")
        return 0
    if not command:
        raise SlurmError("No command given to execute.")
    if ":" in command:
        raise SlurmError("heterogeneous steps (:) are not supported: start each part with an srun of its own")
    of_job, own = flags.split(options)
    _check(own)
    if id := options.get("jobid") or os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID"):
        flags.check_within_job(of_job)
        job = _running_job(line := connection.line(), id)
        if order := job.get("annotations", {}).get("slurm.distribution"):
            own.setdefault("distribution", order)
        return Step(line, job, of_job | own, command, _environment_in(job)).run()
    return _in_new_job(of_job, own, command)


def _check(own: Options) -> None:
    """Refuse a wrong value before a job is submitted for it."""
    tasks.distribution_of(own, wants_mpi(own))
    tasks.binding_of(own, None, None)
    rules_of(own)
    if (mode := own.get("open-mode")) and mode.lower()[0] not in "at":
        raise SlurmError(f"Invalid --open-mode specification {quoted(mode)}; write append or truncate")
    if "pty" in own and not os.isatty(0):
        note("Not using a pseudo-terminal, disregarding --pty option")
        del own["pty"]
    for flag in ("input", "output", "error") if "pty" in own else ():
        if flag in own:
            raise SlurmError(f"--{flag} is incompatible with --pty")


def _running_job(line: Line, id: str) -> dict[str, Any]:
    try:
        job: dict[str, Any] = line.persist("GET", path := path_of(str(parse_id(id))))
        # A script may get here before the controller has heard that all of the job's ranks have started.
        while job["state"] == "queued" and job["ranks"]:
            time.sleep(0.02)
            job = line.persist("GET", path)
    except BadRequest as error:
        raise SlurmError(f"Unable to confirm allocation for job {id}: {error}") from None
    if job["state"] != "running" or not job.get("ranks"):
        state = "an array" if "tasks" in job else job["state"]
        raise SlurmError(f"Unable to confirm allocation for job {id}: it is {state}")
    return job


def _environment_in(job: dict[str, Any]) -> dict[str, str]:
    """Return this process's variables, with those that name the job where it has lost them or another's."""
    env = {os.fsdecode(name): os.fsdecode(value) for name, value in submitters_environment().items()}
    identity = identity_variables(*parse_ref(job["id"]), job["attempt"])
    if env.get("SLURM_JOB_ID") != identity["SLURM_JOB_ID"]:
        env = {name: value for name, value in env.items() if not name.startswith(("SLURM_", "SLURMD_"))}
    cpus = [max(1, int(rank["cpus"])) for rank in job["ranks"]]
    placed = placement_variables([rank["node"] for rank in job["ranks"]], cpus, None)
    lasting = ("SLURM_JOB_NODELIST", "SLURM_NODELIST", "SLURM_JOB_CPUS_PER_NODE", "SLURM_JOB_NUM_NODES")
    return {name: placed[name] for name in lasting} | {"SLURM_JOB_NAME": job["name"]} | env | identity


def _in_new_job(of_job: Options, own: Options, command: list[str]) -> int:
    from hirsel.slurm_commands.allocation import allocated
    from hirsel.slurm_commands.salloc import environment_in

    line, inherited = connection.line(), dict(from_variables("SLURM_", flags.FLAGS))
    asked = flags.split(inherited)[0] | of_job | {name: own[name] for name in own.keys() & {"immediate"}}
    with allocated(line, "srun", asked, os.path.basename(command[0])) as held:
        env = {os.fsdecode(name): os.fsdecode(value) for name, value in environment_in(line, held).items()}
        kept = {name: asked[name] for name in asked.keys() & {"chdir", "overcommit", "quiet"}}
        held.status = Step(line, held.job, own | kept, command, env).run()
    return held.status
