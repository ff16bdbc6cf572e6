"""`squeue` lists the jobs that wait or run."""

from __future__ import annotations

import contextlib
import time

from hirsel.client.line import Line
from hirsel.model.batch import hostlists
from hirsel.model.errors import NotFound
from hirsel.slurm_commands.errors import SlurmError
from hirsel.slurm_commands.flags import Flags
from hirsel.slurm_commands.reports import steps
from hirsel.slurm_commands.reports.filters import filtered, read_filters
from hirsel.slurm_commands.reports.formats import Format
from hirsel.slurm_commands.reports.options import (
    Named,
    Options,
    caller,
    parse_ids,
    print_lines,
    split_list,
    user_names,
)
from hirsel.slurm_commands.reports.queue_fields import JOB_FIELDS, SORT_KEYS, STEP_FIELDS
from hirsel.slurm_commands.reports.states import MIN_JOB_AGE, UNFINISHED, parse_states
from hirsel.slurm_commands.reports.table import Value, existing_pool, fetch
from hirsel.slurm_commands.site import CLUSTER_NAME

FLAGS = Flags(
    "A|account|accounts= a|all r|array array-unique M|clusters|cluster= federation o|format= O|Format= help "
    "hide  i|iterate= j|jobs|job=? json L|licenses= local l|long me n|name= noconvert "
    "w|nodelist|nodes|node= h|noheader  p|partition|partitions= P|priority q|qos= R|reservation= sibling "
    "S|sort= start t|states|state=  s|steps|step=? usage u|user|users= v|verbose V|version yaml"
)
_VARIABLES = {
    "account": "SQUEUE_ACCOUNT",
    "array": "SQUEUE_ARRAY",
    "Format": "SQUEUE_FORMAT2",
    "format": "SQUEUE_FORMAT",
    "name": "SQUEUE_NAMES",
    "partition": "SQUEUE_PARTITION",
    "qos": "SQUEUE_QOS",
    "sort": "SQUEUE_SORT",
    "states": "SQUEUE_STATES",
    "user": "SQUEUE_USERS",
}
_REFUSED = dict.fromkeys(("json", "yaml"), "use `hirsel jobs --json`") | {
    "licenses": "a pool has no licenses"
}
_DEFAULT = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R"
_LONG = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R"
_START = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R"
_STEPS = "%.15i %.8j %.9P %.8u %.9M %N"
_FILTERS = {
    "account": "slurm_account",
    "qos": "slurm_qos",
    "reservation": "reservation",
}


def main(argv: list[str]) -> int:
    options = Options(FLAGS, argv, _VARIABLES)
    if options.printed_help("squeue [OPTIONS]"):
        return 0
    options.refuse(_REFUSED)
    options.ignore("array-unique", "federation", "sibling", "noconvert", "priority", "verbose")
    options.check_clusters()
    # The value of -j and -s may also be the next word.
    listed = [*options.listed("jobs"), *options.listed("steps")]
    if options.words and ("jobs" in options or "steps" in options):
        listed += split_list(options.words.pop(0))
    if options.words:
        raise SlurmError(f"Unrecognized option: {options.words[0]}")
    named, layout, line = parse_ids(listed), _format(options), existing_pool()
    if line and (nodes := hostlists.expand(options.get("nodelist") or "")):
        known = {node["name"] for node in line.request("GET", "/v1/status")["nodes"]}
        if unknown := [name for name in nodes if name not in known]:
            raise SlurmError(f"Invalid node name {unknown[0]}")
    options.repeat(lambda: print_lines(_report(line, options, named, layout)))
    return 0


def _format(options: Options) -> Format[Value]:
    of_steps = "steps" in options
    layout = Format(STEP_FIELDS, "job step") if of_steps else Format(JOB_FIELDS, "job")
    chosen = options.last_of("format", "Format", "long", "start")
    if chosen == "Format":
        return layout.read_long(options.get("Format") or "")
    if chosen == "format":
        return layout.read_short(options.get("format") or "")
    return layout.read_short(_STEPS if of_steps else {"long": _LONG, "start": _START, None: _DEFAULT}[chosen])


def _report(line: Line | None, options: Options, named: list[Named], layout: Format[Value]) -> list[str]:
    states = parse_states(options.listed("states")) or ({"PENDING"} if "start" in options else UNFINISHED)
    filters = read_filters(options, _FILTERS) | {"state_name": states}
    sort = options.get("sort") or ("P,i" if "steps" in options else "S" if "start" in options else "P,t,-p")
    keys = [(SORT_KEYS.get(field.spellings[0], field.value), down) for field, down in layout.read_sort(sort)]
    printed = [cell.field.value for cell in layout.cells]
    table = fetch(
        line,
        [*printed, *filters, *(value for value, _ in keys), *(steps.NEEDED if "steps" in options else ())],
        jobs=[str(each.ref) for each in named],
        users=[caller(line)] if "me" in options else user_names(options.listed("user")),
        names=options.listed("name"),
        ended_since=None if states <= UNFINISHED else time.time() - MIN_JOB_AGE,
    )
    if not len(table) and len(named) == 1 and not _is_known(line, named[0].ref.job):
        raise SlurmError("slurm_load_jobs error: Invalid job id specified")
    table = filtered(table, filters)
    if "steps" in options:
        table = steps.running_steps(table, set(named))
    elif "array" in options:
        table = table.unfolded()
    order, header = table.order(*keys), "noheader" not in options
    lines = layout.lines([table[value] for value in printed], header)
    above = [f"CLUSTER: {CLUSTER_NAME}"] * ("clusters" in options) + [time.ctime()] * (
        "long" in options or "iterate" in options
    )
    return above * header + lines[:header] + [lines[header + at] for at in order]


def _is_known(line: Line | None, job: int) -> bool:
    """Scripts wait for a job until `squeue -j` fails, so one that ended long ago must be unknown."""
    if line:
        with contextlib.suppress(NotFound):
            ended_at = line.request("GET", f"/v1/jobs/{job}")["ended_at"]
            return bool(ended_at is None or ended_at >= time.time() - MIN_JOB_AGE)
    return False
