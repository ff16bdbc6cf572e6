"""`scancel` cancels or signals jobs and their steps."""

from __future__ import annotations

import signal
import sys
from typing import Any, NamedTuple

from hirsel.client.line import Line
from hirsel.model.batch.ids import display_id
from hirsel.model.errors import BadRequest, Conflict, Denied, NotFound
from hirsel.model.jobs.job_ids import Ref
from hirsel.model.jobs.signals import parse_signal
from hirsel.slurm_commands.errors import SlurmError, say
from hirsel.slurm_commands.flags import Flags
from hirsel.slurm_commands.reports.filters import filtered, read_filters
from hirsel.slurm_commands.reports.options import Named, Options, caller, parse_ids, split_list, user_names
from hirsel.slurm_commands.reports.states import parse_states
from hirsel.slurm_commands.reports.table import existing_pool, fetch

FLAGS = Flags(
    "A|account= b|batch M|clusters|cluster= ctld f|full help H|hurry i|interactive me n|name|jobname= "
    "w|nodelist= p|partition= q|qos= Q|quiet R|reservation= sibling= s|signal= t|state= usage u|user= "
    "v|verbose V|version wckey="
)
_VARIABLES = {
    flag: f"SCANCEL_{flag.upper()}"
    for flag in ("account", "name", "partition", "qos", "state", "user", "wckey")
}
_FILTERS = {
    "account": "slurm_account",
    "name": "name",
    "qos": "slurm_qos",
    "reservation": "reservation",
    "wckey": "slurm_wckey",
}


class Target(NamedTuple):
    """A job, an element or a step that is to be cancelled or signalled."""

    ref: Ref
    step: str | None
    name: str
    command: str | None
    """Which of Slurm's commands submitted it, if one did."""
    waits: bool = False
    """It is a task that is queued, or an array that has such tasks."""

    def __str__(self) -> str:
        return display_id(*self.ref) + (f".{self.step}" if self.step else "")


def main(argv: list[str]) -> int:
    options = Options(FLAGS, argv, _VARIABLES)
    if options.printed_help("scancel [OPTIONS] [JOB[_INDEX][.STEP]]..."):
        return 0
    options.refuse({"sibling": "a pool is no federation"})
    options.ignore("ctld", "hurry")
    options.check_clusters()
    named = parse_ids(item for word in options.words for item in split_list(word))
    chosen_by = [flag for flag in (*_FILTERS, "partition", "nodelist", "state", "user") if flag in options]
    if not (named or chosen_by or "me" in options):
        raise SlurmError("No job identification provided")
    for flag in chosen_by:
        if not options.listed(flag):  # as from a variable that is not set, which must not choose every job
            raise SlurmError(f"--{flag} is empty")
    number = parse_signal(options.get("signal")) if "signal" in options else None
    line = existing_pool()
    targets, unknown = _targets(line, options, named, number in (None, signal.SIGKILL))
    status = 0
    for each in unknown:
        if (number is not None or "verbose" in options) and "quiet" not in options:
            say(f"error: Kill job error on job id {display_id(*each.ref)}: Invalid job id specified")
            status |= number is not None
    # A script that cancels its own job is sent SIGTERM, with this process, before the others are done.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for target in targets:
        assert line is not None
        if "interactive" not in options or _confirmed(target):
            try:
                _act(line, options, target, number)
            except (BadRequest, Conflict, Denied, NotFound) as error:
                say(f"error: Kill job error on job id {target}: {error}")
                status = 1
    return status


def _targets(
    line: Line | None, options: Options, named: list[Named], ends: bool
) -> tuple[list[Target], list[Named]]:
    """Return what to act on, and those of the named jobs that have ended or never were."""
    filters = read_filters(options, _FILTERS)
    if "name" in options:  # which may have a comma in it
        filters["name"] = [options.get("name")]
    if states := parse_states(options.listed("state")):
        filters["recorded_state"] = states
    if users := [caller(line)] if "me" in options else user_names(options.listed("user")):
        filters["user"] = users
    elif line and not named and not (me := line.request("GET", "/v1/me"))["admin"]:
        filters["user"] = [me["user"]]
    table = fetch(line, [*filters, "name", "state", "slurm_command"], jobs=[str(each.ref) for each in named])
    steps: dict[Ref, list[str | None]] = {}
    for each in named:
        steps.setdefault(each.ref, []).append(each.step)
    found = {
        Ref(job, index)
        for job, task in zip(table["job"], table["index"], strict=True)
        for index in (task, None)
    }
    table = filtered(table, filters)
    # What waits goes first, so that none of it starts on the resources that the rest frees.
    waiting: dict[Target, None] = {}
    running: dict[Target, None] = {}
    by_element = bool("nodelist" in options or states or not ends)
    columns = (table[name] for name in ("job", "index", "indices", "name", "state", "slurm_command"))
    for job, index, indices, name, state, command in zip(*columns, strict=True):
        for ref in dict.fromkeys([Ref(job), Ref(job, index)]):
            for step in steps.get(ref, [None] * (not named and ref.task is None)):
                if state != "queued":
                    running[Target(Ref(job, index) if by_element or step else ref, step, name, command)] = (
                        None
                    )
                elif (ends and not step) or (ref.task == index and not indices and named):
                    waiting[Target(ref, step, name, command, waits=True)] = None
    return list(dict.fromkeys([*reversed(waiting), *running])), [
        each for each in named if each.ref not in found
    ]


def _confirmed(target: Target) -> bool:
    print(f"Cancel job_id={target} name={target.name} [y/n]? ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _act(line: Line, options: Options, target: Target, number: int | None) -> None:
    def post(verb: str, **fields: Any) -> Any:
        return line.request("POST", f"/v1/jobs/{target.ref}/{verb}", fields)

    ends = number in (None, signal.SIGKILL)
    if "verbose" in options:
        say(f"Terminating job {target}" if ends else f"Signal {number} to job {target}")
    if target.step and target.step.isdecimal():
        if not post("steps/signal", signal=number or signal.SIGKILL, step=int(target.step))["signalled"]:
            raise NotFound("Invalid job id specified")
    elif target.step == "extern":
        raise NotFound("a job has no extern step")
    elif ends:
        post("cancel", grace=None if number is None else 0, only_queued=target.waits and "state" in options)
    elif target.waits:
        raise Conflict("Job is pending execution")
    elif target.command is None:  # it has no script and no steps, so its ranks stand for both
        post("signal", signal=number)
    else:
        to_script = target.step == "batch" or "batch" in options or "full" in options
        if to_script and target.command == "sbatch":
            post("signal", signal=number)
        if "full" in options or not to_script:
            heard = post("steps/signal", signal=number)["signalled"]
            if not heard and not to_script and "quiet" not in options:
                say(f"job {target} has no running step to signal; --batch signals its script")
