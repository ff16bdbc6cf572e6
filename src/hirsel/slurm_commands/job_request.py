"""This module turns the flags of `sbatch`, `salloc` or `srun` into a submission."""

from __future__ import annotations

import os
import pwd
import re
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hirsel.client.line import Line
from hirsel.client.submission import submission
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.signals import parse_signal
from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import SlurmError, UsageError, note
from hirsel.slurm_commands.exports import exports
from hirsel.slurm_commands.gres import GpuKind, kind_of
from hirsel.slurm_commands.job_flags import check_flags
from hirsel.slurm_commands.mail import mail_options
from hirsel.slurm_commands.node_choice import NodeChoice, whole_cards
from hirsel.slurm_commands.resources import Layout, Resources, choose_layout, megabytes_for, read_resources
from hirsel.slurm_commands.site import CLUSTER_NAME, read_site
from hirsel.slurm_commands.units import parse_begin, parse_count, parse_time

_MIB = 2**20
_DEFAULTS_KEPT = ("time", "grace", "priority", "preemptible", "exclude", "notify", "notify_on")
"""Of `[job]` in the config, only these apply. The rest would change what a script means."""
_NEVER_FITS = re.compile("can n?ever (hold|be met)")
_AS_TYPED: tuple[str, ...] = (
    "account",
    "qos",
    "comment",
    "wckey",
    "constraint",
    "dependency",
    "gres",
    "nice",
    "open-mode",
)
_AS_TYPED += ("distribution",)
_VARIABLES = {
    "account": "JOB_ACCOUNT",
    "qos": "JOB_QOS",
    "dependency": "JOB_DEPENDENCY",
    "reservation": "JOB_RESERVATION",
    "constraint": "JOB_CONSTRAINTS",
    "gpus": "GPUS",
    "gpus-per-node": "GPUS_PER_NODE",
    "gpus-per-task": "GPUS_PER_TASK",
    "export": "EXPORT_ENV",
    "distribution": "DISTRIBUTION",
}


class Request(NamedTuple):
    body: dict[str, Any]
    layout: Layout
    choice: NodeChoice
    kind: GpuKind


def job_request(
    line: Line, command: str, options: Mapping[str, str | None], name: str, argv: Sequence[str]
) -> Request:
    """Return the submission of a batch job. `name` is its name unless a flag gives another."""
    check_flags(options)
    site, asked, name = read_site(), read_resources(options), options.get("job-name") or name
    choice = NodeChoice(options, site, lambda: _ask(line, "/v1/status")["nodes"])
    kind = kind_of(asked.gpus.type, lambda: [x["name"] for x in _ask(line, "/v1/offerings")["offerings"]])
    if (scope := options.get("exclusive")) in ("user", "mcs"):
        note(f"--exclusive={scope} is ignored: other users' jobs may have the rest of the node")
    elif scope not in (None, "", "exclusive", "topo"):
        raise UsageError(f"Invalid --exclusive specification {quoted(scope)}")
    exclusive = "exclusive" in options and scope not in ("user", "mcs")
    divisible = kind.gpu == "1" and not exclusive
    layout = choose_layout(asked, lambda one: choice.has_room(one, kind), len(choice.named), divisible)
    where = choice.options(layout.nodes)
    if exclusive or asked.counts.get("mem") == 0:
        layout, names = _whole_nodes(layout, asked, choice, kind, exclusive)
        where |= {"on": names} if names else {}
    exported = exports(options)
    body = submission(argv, options.get("chdir"), None, {}, chosen_env=exported.variables)
    job = {key: value for key, value in body["options"].items() if key in _DEFAULTS_KEPT}
    job |= where | _rules(options) | mail_options(options, site.mail, job.get("notify"))
    job |= {"name": name, "cpus": layout.cpus, "mem": layout.megabytes * _MIB, "retries": 0}
    job |= {"nodes": layout.nodes} if layout.nodes > 1 else {}
    job |= {"ranks": layout.tasks} if layout.by_task else {}
    job |= {"gpu": kind.gpu, "gpu_model": kind.model} if layout.gpus else {}
    job |= {"clean_env": True} if exported.onto_login else {}
    batch: dict[str, Any] = {"tasks": layout.tasks, "gpus": layout.gpus or 1}
    batch["cpus_per_task"] = asked.counts.get("cpus-per-task", 1)
    batch["variables"] = _variables(options, asked, layout, name, choice.partition)
    if options.get("signal"):
        job["signal"], batch["signal_steps"] = _timed_signal(options["signal"] or "", job.get("time"))
    body |= {"options": {key: value for key, value in job.items() if value is not None}, "batch": batch}
    if dependency := options.get("dependency"):
        from hirsel.slurm_commands.dependencies import add_dependencies

        line.reach(start=True)
        add_dependencies(body, dependency, line, user_name(), bool(options.get("array")))
    body["annotations"] = _annotations(command, options, asked, layout, choice.partition, body["cwd"])
    return Request(body | {"held": "hold" in options}, layout, choice, kind)


def submit(line: Line, body: dict[str, Any], failure: str) -> str:
    """Return the new job's id. `failure` is how the command's message begins if the pool refuses."""

    def check() -> None:
        from hirsel.model.jobs.submission import parse_submission

        parse_submission(body)

    try:
        line.reach(start=True, before_starting=check)  # a mistyped flag is no reason to start a pool
        id, warnings = line.submit(body)
    except BadRequest as error:
        if re.match("unknown option '(batch|annotations|held)'", str(error)):
            raise SlurmError(f"{failure}: the pool's controller is of an earlier release") from None
        too_large = "Requested node configuration is not available: " * bool(_NEVER_FITS.search(str(error)))
        raise SlurmError(f"{failure}: {too_large}{error}") from None
    for warning in warnings:
        note(f"warning: {warning}")
    return id


def user_name() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        return str(os.geteuid())


def _ask(line: Line, path: str) -> Any:
    line.reach(start=True)
    return line.request("GET", path)


def _whole_nodes(
    layout: Layout, asked: Resources, choice: NodeChoice, kind: GpuKind, exclusive: bool
) -> tuple[Layout, list[str]]:
    """Return a layout with all of a node's CPUs or RAM, and the nodes that it fills, unless it fills all.

    A job holds the same on each node, so it is kept to nodes of one size: that of which there are the most.
    If those are too few, it takes the largest nodes, and holds on each what the least of them has.
    """
    fitting, all_memory = choice.fitting(layout, kind), asked.counts.get("mem") == 0
    takes_cards = exclusive and not any(count is not None for count in asked.gpus[1:])
    alike = defaultdict(list)
    for node in fitting:
        alike[int(node["cpus"]) * exclusive, len(whole_cards(node)) * takes_cards].append(node)
    if not fitting:
        return layout, []
    (cpus, cards), nodes = max(alike.items(), key=lambda each: (len(each[1]), each[0]))
    if len(nodes) < layout.nodes <= len(fitting):
        sizes = [
            size for size in sorted(alike, key=lambda size: size[::-1], reverse=True) for _ in alike[size]
        ]
        cpus, cards = map(min, zip(*sizes[: layout.nodes], strict=True))
        nodes = [node for size in alike if size[0] >= cpus and size[1] >= cards for node in alike[size]]
        note(
            f"--exclusive: no {layout.nodes} nodes are alike, so the job holds {cpus} CPUs on each, and "
            "other jobs may have the rest of a larger one"
        )
    layout = layout._replace(cpus=cpus or layout.cpus, gpus=cards or layout.gpus)
    least = min(node["memory_bytes"] for node in nodes) // _MIB
    megabytes = least if all_memory else min(least, megabytes_for(asked, layout.cpus, layout.gpus))
    names = [node["name"] for node in nodes] if len(nodes) < len(fitting) else []
    return layout._replace(megabytes=megabytes), names


def _rules(options: Mapping[str, str | None]) -> dict[str, Any]:
    rules: dict[str, Any] = {}
    if "time" in options:
        rules["time"] = parse_time(options["time"] or "") or "none"
    if options.get("begin") and (begin := parse_begin(options["begin"] or "")) > time.time():
        rules["begin"] = begin
    if reservation := options.get("reservation"):
        rules["reservation"] = reservation
    if "priority" in options or "nice" in options:
        nice = options.get("nice", "0") or "100"
        rules["priority"] = parse_count(options.get("priority") or "0", "--priority", 0)
        rules["priority"] += parse_count(nice.removeprefix("-"), "--nice", 0) * (1 if nice[0] == "-" else -1)
    return rules


def _timed_signal(text: str, limit: object) -> tuple[str, bool]:
    """Return Hirsel's `--signal`, and whether it is for the steps rather than for the script."""
    if not (match := re.fullmatch(r"(?i)(?:([RB]{1,2}):)?(\w+)(?:@([0-9]{1,5}))?", text.strip())):
        raise UsageError(f"Invalid --signal specification {quoted(text)}; write it like B:USR1@60")
    try:
        number = parse_signal(match[2])
    except BadRequest as error:
        raise UsageError(f"Invalid --signal specification: {error}") from None
    seconds, whom = max(1, int(match[3] or 60)), (match[1] or "").upper()
    if "R" in whom:
        note("R: in --signal is ignored: a job does not run into a reservation")
    if isinstance(limit, int) and seconds >= limit:
        seconds = limit // 2
        note(f"--signal would come as the job starts, so it comes {seconds} s before the time limit")
    return f"{number}@{seconds}s", "B" not in whom


def _variables(
    options: Mapping[str, str | None], asked: Resources, layout: Layout, name: str, partition: str
) -> dict[str, str]:
    values: dict[str, object] = {
        "JOB_NAME": name,
        "JOB_PARTITION": partition.partition(",")[0],
        "JOB_USER": user_name(),
        "JOB_UID": os.geteuid(),
        "JOB_GID": os.getegid(),
        "CLUSTER_NAME": CLUSTER_NAME,
        "SUBMIT_DIR": os.getcwd(),
        "SUBMIT_HOST": os.uname().nodename,
    }
    values |= {variable: options[flag] for flag, variable in _VARIABLES.items() if options.get(flag)}
    values |= {flag.upper().replace("-", "_"): n for flag, n in asked.counts.items() if "-per-" in flag}
    if layout.tasks:
        values |= dict.fromkeys(("NTASKS", "NPROCS"), layout.tasks)
    if asked.counts.get("mem"):
        values["MEM_PER_NODE"] = asked.counts["mem"]
    if asked.overcommit:
        values["OVERCOMMIT"] = 1
    return {f"SLURM_{variable}": str(value) for variable, value in values.items()}


def _annotations(
    command: str,
    options: Mapping[str, str | None],
    asked: Resources,
    layout: Layout,
    partition: str,
    cwd: str,
) -> dict[str, str]:
    values: dict[str, object] = {flag: options.get(flag) for flag in _AS_TYPED}
    values |= asked.counts | {"gpus-per-task": asked.gpus.per_task, "gpus": layout.gpus * layout.ranks}
    values |= {"command": command, "partition": partition, "nodes": layout.nodes, "ntasks": layout.tasks}
    values |= {"workdir": cwd, "submit-host": os.uname().nodename, "overcommit": int(asked.overcommit)}
    if asked.gpus.per_task and "cpus-per-gpu" in asked.counts:
        values["cpus-per-task"] = asked.gpus.per_task * asked.counts["cpus-per-gpu"]
    return {f"slurm.{key.replace('-', '_')}": str(value) for key, value in values.items() if value}
