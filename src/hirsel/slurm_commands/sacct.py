"""`sacct` lists jobs and their steps, with how they ended."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from hirsel.slurm_commands.errors import SlurmError, note
from hirsel.slurm_commands.flags import Flags
from hirsel.slurm_commands.reports import steps, text
from hirsel.slurm_commands.reports.accounting_fields import FIELDS, AccountingField, Bytes
from hirsel.slurm_commands.reports.filters import filtered, read_filters
from hirsel.slurm_commands.reports.formats import MAX_WIDTH
from hirsel.slurm_commands.reports.options import Options, caller, parse_ids, print_lines, user_names
from hirsel.slurm_commands.reports.states import UNFINISHED, parse_states
from hirsel.slurm_commands.reports.table import Table, Value, existing_pool, fetch
from hirsel.slurm_commands.units import parse_begin

FLAGS = Flags(
    "A|accounts|account= a|allusers L|allclusters X|allocations array B|batch-script b|brief "
    "M|clusters|cluster=  c|completion C|constraints= delimiter= D|duplicates E|endtime= env-vars "
    "federation f|file= o|format|fields=  h|help e|helpformat j|jobs= json local l|long name= noconvert "
    "N|nodelist= n|noheader p|parsable  P|parsable2 r|partition= q|qos= R|reason= S|starttime= s|state= "
    "T|truncate u|user|uid= units= usage  v|verbose V|version W|wckeys= whole-hetjob=? yaml g|gid|group= "
    "i|nnodes= I|ncpus= k|timelimit-min= K|timelimit-max= x|associations= F|flags="
)
_REFUSED = {
    **dict.fromkeys(("json", "yaml"), "use `hirsel jobs --all --json`"),
    **dict.fromkeys(("completion", "file"), "the pool's store is the only record of its jobs"),
    **dict.fromkeys(("batch-script", "env-vars"), "the pool does not give them out"),
    **dict.fromkeys(
        ("gid", "nnodes", "ncpus", "timelimit-min", "timelimit-max", "associations", "flags"),
        "jobs cannot be chosen by that",
    ),
    "duplicates": "`hirsel show ID` lists a job's earlier attempts",
}
_DEFAULT = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode"
_PRESETS = {
    "brief": "JobID,State,ExitCode",
    "long": "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,"
    "MaxRSSNode,MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,"
    "AveCPU,NTasks,AllocCPUS,Elapsed,State,ExitCode,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,"
    "ReqMem,ConsumedEnergy,MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,"
    "MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite,ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,"
    "TRESUsageInMaxNode,TRESUsageInMaxTask,TRESUsageInMin,TRESUsageInMinNode,TRESUsageInMinTask,"
    "TRESUsageInTot,TRESUsageOutMax,TRESUsageOutMaxNode,TRESUsageOutMaxTask,TRESUsageOutAve,TRESUsageOutTot",
}
_FILTERS = {
    "accounts": "slurm_account",
    "constraints": "slurm_constraint",
    "qos": "slurm_qos",
    "reason": "reason_code",
    "wckeys": "slurm_wckey",
}


class Window(NamedTuple):
    """A job is listed if it was unfinished at some time in this span, or in one of `states` then."""

    start: float
    end: float
    states: Collection[str]

    def holds(
        self, state: str, submitted_at: float, started_at: float | None, ended_at: float | None
    ) -> bool:
        if ended_at is None and state not in UNFINISHED:  # as for elements that were cancelled as they waited
            ended_at = submitted_at
        end = math.inf if ended_at is None else ended_at
        spans = {"PENDING": (submitted_at, started_at or end), "RUNNING": (started_at or math.inf, end)}
        spans.setdefault(state, (end, end) if ended_at else (submitted_at, end))
        wanted = (
            [spans[name] for name in self.states if name in spans] if self.states else [(submitted_at, end)]
        )
        return any(first < math.inf and first <= self.end and last >= self.start for first, last in wanted)


def main(argv: list[str]) -> int:
    options = Options(FLAGS, argv)
    if options.printed_help("sacct [OPTIONS]"):
        return 0
    if "helpformat" in options:
        names = sorted((field.name for field in FIELDS), key=str.lower)
        print_lines(["".join(f"{name:20}" for name in names[at : at + 4]) for at in range(0, len(names), 4)])
        return 0
    if options.words:
        raise SlurmError(f"Unknown arguments: {' '.join(options.words)}")
    options.refuse(_REFUSED)
    options.ignore("federation", "verbose", "whole-hetjob")
    options.check_clusters()
    fields = _fields(options)
    table = _table(options, [field.value for field in fields if field.value])
    print_lines(_lines(options, fields, [_texts(options, table, field) for field in fields]))
    return 0


def _fields(options: Options) -> list[AccountingField]:
    chosen = [
        _PRESETS.get(flag, value) or "" for flag, value in options.given if flag in ("format", *_PRESETS)
    ]
    fields = []
    for item in filter(
        None, re.split(r"[, ]", ",".join(chosen) or os.environ.get("SACCT_FORMAT") or _DEFAULT)
    ):
        name, _, width = item.lower().partition("%")
        found = sorted(
            (x for x in FIELDS if name and x.name.lower().startswith(name)), key=lambda x: x.name.lower()
        )
        found = [field for field in FIELDS if field.value] if name == "all" else found[:1]
        if not found or not re.fullmatch(r"(-?[0-9]{1,9})?", width) or abs(int(width or 0)) > MAX_WIDTH:
            raise SlurmError(f'Invalid field requested: "{item}"')
        fields += [field._replace(width=int(width or 0) or field.width) for field in found]
    if unmeasured := [field.name for field in fields if field.value is None]:
        more = f" and {len(unmeasured) - 5} more" * (len(unmeasured) > 5)
        note(f"these stay empty, since the pool does not record them: {', '.join(unmeasured[:5])}{more}")
    return fields


def _window(options: Options) -> Window:
    """Return the span of time, with Slurm's defaults."""
    now, states = time.time(), parse_states(options.listed("state", adds_up=True))
    start, end = (_past_time(options, flag, now) for flag in ("starttime", "endtime"))
    if states and "jobs" not in options:
        return Window(start or now, end or start or math.inf, states)
    midnight = time.mktime((*time.localtime(now)[:3], 0, 0, 0, 0, 0, -1))
    return Window(start or (0 if "jobs" in options else midnight), end or math.inf, states)


def _past_time(options: Options, flag: str, now: float) -> float | None:
    if (typed := options.get(flag)) is None:
        return None
    if typed.lower() == "now" and flag == "endtime":  # the pool's clock may be ahead of this machine's
        return math.inf
    at = parse_begin(typed, f"--{flag}", now)
    if re.fullmatch(
        r"[0-9]{1,2}:[0-9:]+ ?([ap]m)?|[0-9]{1,2} ?[ap]m|midnight|noon|fika|teatime", typed.lower()
    ):
        return time.mktime((*time.localtime(now)[:3], *time.localtime(at)[3:6], 0, 0, -1))  # today's
    if re.fullmatch(r"[0-9]{2}[/.]?[0-9]{2}([-T].*:.*)?", typed) and at > now + 86400:  # this year's
        return time.mktime((time.localtime(now)[0], *time.localtime(at)[1:6], 0, 0, -1))
    return max(at, 1.0)


def _table(options: Options, printed: list[Value]) -> Table:
    named, window = set(parse_ids(options.listed("jobs", adds_up=True))), _window(options)
    if window.start > window.end:
        raise SlurmError(
            f"Start time ({text.timestamp(window.start)}) is after end time ({text.timestamp(window.end)})"
        )
    filters = read_filters(options, _FILTERS, adds_up=True)
    filters[
        lambda recorded_state, submitted_at, started_at, ended_at: window.holds(
            recorded_state, submitted_at, started_at, ended_at
        )
    ] = (True,)
    line, users = existing_pool(), user_names(options.listed("user", adds_up=True))
    if not (users or named or "allusers" in options or os.geteuid() == 0):
        users = [caller(line)]
    table = fetch(
        line,
        [*printed, *filters, *(() if "allocations" in options else steps.NEEDED)],
        jobs=[str(each.ref) for each in named],
        users=[] if options.last_of("user", "allusers") == "allusers" else users,
        names=options.listed("name", adds_up=True),
        ended_since=window.start,
    )
    table = filtered(table, filters)
    table = table.unfolded() if "array" in options else table
    table = table.rows_at(table.order())
    if "allocations" not in options:
        table = steps.with_steps(table).where(
            lambda job, index, step: steps.is_named(named, job, index, step)
        )
    return _truncated(table, window) if "truncate" in options else table


def _truncated(table: Table, window: Window) -> Table:
    """Leave out the part of each run that is outside the window."""
    last = min(window.end, time.time())
    starts = [at and min(max(at, window.start), last) for at in table["started_at"]]
    return Table(
        table.columns
        | {"started_at": starts, "ended_at": [min(at or last, last) for at in table["ended_at"]]}
    )


def _texts(options: Options, table: Table, field: AccountingField) -> list[str]:
    if field.value is None:
        return [""] * len(table)
    unit = (options.get("units") or "").upper()
    if unit and unit not in tuple(text.UNITS):
        raise SlurmError(f"Invalid --units {options.get('units')}; choose one of {', '.join(text.UNITS)}")

    def written(value: Any) -> str:
        if not isinstance(value, Bytes):
            return str(value)
        if chosen := unit or ("noconvert" in options and value.least):
            amount = value / 1024 ** (text.UNITS.index(chosen) + 1)
            return f"{amount:.{0 if amount.is_integer() else 2}f}{chosen}"
        return text.size(value, value.least)

    rows = zip(table[field.value], table["step"], strict=True)
    return [written(value) if field.on_steps or step is None else "" for value, step in rows]


def _lines(options: Options, fields: list[AccountingField], columns: list[list[str]]) -> list[str]:
    rows, header = list(zip(*columns, strict=True)), "noheader" not in options
    if style := options.last_of("parsable", "parsable2"):
        delimiter = options.get("delimiter") or "|"
        rows[:0] = [tuple(field.name for field in fields)] * header
        return [delimiter.join(row) + delimiter * (style == "parsable") for row in rows]
    widths = [field.width for field in fields]
    rows[:0] = [tuple(x.name[: abs(x.width)] for x in fields), tuple("-" * abs(x) for x in widths)] * header
    return ["".join(map(_fitted, row, widths)) for row in rows]


def _fitted(value: str, width: int) -> str:
    value = value if len(value) <= abs(width) else value[: abs(width) - 1] + "+"
    return (value.ljust(-width) if width < 0 else value.rjust(width)) + " "
