"""`scontrol` shows and changes jobs, nodes and partitions."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable
from urllib.parse import quote

from hirsel.model.batch import hostlists
from hirsel.slurm_commands import VERSION, job_changes
from hirsel.slurm_commands.connection import connect
from hirsel.slurm_commands.errors import SlurmError, say
from hirsel.slurm_commands.flags import Flags
from hirsel.slurm_commands.reports import records, steps
from hirsel.slurm_commands.reports.options import Options, parse_ids, print_lines, split_list
from hirsel.slurm_commands.reports.states import MIN_JOB_AGE
from hirsel.slurm_commands.reports.table import existing_pool, fetch

FLAGS = Flags(
    "a|all M|clusters|cluster= d|details federation F|future h|help hide json local o|oneliner Q|quiet "
    "sibling  u|uid= usage v|verbose V|version yaml"
)
_USAGE = """scontrol [OPTIONS] COMMAND
  show job|step|node|partition [NAME], show config, show hostnames|hostlist|hostlistsorted [LIST]
  hold|uhold|release|requeue|requeuehold JOBS, update JobId=ID KEY=VALUE..., update NodeName=NAME State=STATE
  ping, version"""
_REFUSED = dict.fromkeys(("json", "yaml"), "use `hirsel show --json` or `hirsel status --json`") | {
    "uid": "you can act only as yourself"
}
_VERBS = ("show", "update", "hold", "uhold", "release", "requeue", "requeuehold", "ping", "version", "help")
_ENTITIES = (
    "jobs",
    "jobid",
    "nodes",
    "nodename",
    "partitions",
    "partitionname",
    "configuration",
    "hostnames",
    "hostlist",
    "hostlistsorted",
    "steps",
)
_IN_PLACE = {
    "suspend": "`scontrol requeuehold` stops a job and keeps it",
    "resume": "`scontrol release` lets a held job start",
    "top": "use `scontrol update JobId=ID Nice=N`",
    "create": "`hirsel reserve` books cards, and partitions are in the config",
    "delete": "`hirsel unreserve` ends a reservation, and partitions are in the config",
    "shutdown": "use `hirsel down`",
}
_SHOWN_ELSEWHERE = {"reservations": "use `hirsel reservations`"}


def main(argv: list[str]) -> int:
    options = Options(FLAGS, argv)
    if options.printed_help(_USAGE):
        return 0
    options.refuse(_REFUSED)
    options.ignore("federation", "future", "sibling", "verbose")
    options.check_clusters()
    if not options.words:
        raise SlurmError("there is no interactive mode; name a command, as in `scontrol show job`")
    verb, words = _keyword(options.words[0], _VERBS, _IN_PLACE, "keyword"), options.words[1:]
    if verb in ("version", "help"):
        print(VERSION if verb == "version" else f"Usage: {_USAGE}")
        return 0
    if verb == "ping":
        print(f"Slurmctld(primary) at {connect().request('GET', '/v1/status')['controller']['host']} is UP")
        return 0
    if not words:
        raise SlurmError(f"too few arguments for keyword:{verb}")
    if verb == "show":
        return _show(words, options)
    if verb == "update":
        return _update(words)
    line = connect()
    refs = job_changes.find_jobs(line, words)
    if verb.startswith("requeue"):
        return job_changes.requeue(line, refs, hold=verb == "requeuehold")
    return job_changes.set_hold(line, refs, held=verb != "release")


def _keyword(word: str, known: Iterable[str], advice: dict[str, str], what: str) -> str:
    """Return the first keyword that the word is, or is short for."""
    for keyword in (*known, *advice) if len(word) >= 3 or word.lower() == "sh" else ():
        if keyword.startswith(word.lower()):
            if keyword in advice:
                raise SlurmError(f"{word} is not supported: {advice[keyword]}")
            return keyword
    raise SlurmError(f"{what} {word} is not supported; `scontrol --help` lists those that are")


def _show(words: list[str], options: Options) -> int:
    typed, equals, attached = words[0].partition("=")
    entity = _keyword(typed, _ENTITIES, _SHOWN_ELSEWHERE, "entity")
    names = [attached] * bool(equals) + words[1:]
    if len(names) > (entity != "configuration"):
        raise SlurmError("too many arguments for keyword:show")
    name = names[0] if names else None
    if entity.startswith("host"):
        print_lines(_hosts(entity, name))
    elif entity == "configuration":
        print_lines(records.config_lines())
    else:
        found = (
            _jobs(name, entity == "steps", "details" in options)
            if entity.startswith(("job", "step"))
            else _places(entity, name)
        )
        print_lines(
            [" ".join(each) if "oneliner" in options else "\n   ".join(each) + "\n" for each in found]
        )
    return 0


def _hosts(entity: str, text: str | None) -> list[str]:
    if entity == "hostnames":
        if not (text := text or os.environ.get("SLURM_JOB_NODELIST") or os.environ.get("SLURM_NODELIST")):
            say("error: host list is empty")
        return hostlists.expand(text or "")
    if text is None:
        raise SlurmError("too few arguments for keyword:show hostlist")
    if text == "-":
        text = sys.stdin.read()
    elif text.startswith("/"):
        with open(text, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read()
    names = hostlists.expand(text)
    if entity == "hostlistsorted":
        names.sort(key=lambda name: (name.rstrip("0123456789"), len(name), name))
    return [hostlists.compress(names)]


def _jobs(text: str | None, of_steps: bool, details: bool) -> list[records.Record]:
    named = set(parse_ids(split_list(text or "")))
    values: tuple[str, ...] = records.STEP_VALUES if of_steps else records.JOB_VALUES
    values += ("rank_nodes", "rank_holdings") * details
    table = fetch(
        existing_pool(),
        (*values, *(steps.NEEDED if of_steps else ())),
        jobs=[str(each.ref) for each in named],
        ended_since=None if of_steps else time.time() - MIN_JOB_AGE,
    )
    table = steps.running_steps(table, named) if of_steps else table.rows_at(table.order())
    if not len(table):
        if named:
            raise SlurmError("slurm_load_jobs error: Invalid job id specified")
        print(f"No {'job steps' if of_steps else 'jobs'} in the system")
    return list(map(records.step_record if of_steps else records.job_record, records.rows_of(table, values)))


def _places(entity: str, text: str | None) -> list[records.Record]:
    from hirsel.slurm_commands.reports.nodes import read_cluster

    names = hostlists.expand(text or "")
    if entity.startswith("partition"):
        cluster = read_cluster(connect(start=True), names)
        return [records.partition_record(cluster, name) for name in names or cluster.partitions]
    nodes = {node.name: node for node in read_cluster(connect(start=True)).nodes}
    if missing := [name for name in names if name not in nodes]:
        raise SlurmError(f"Node {missing[0]} not found")
    return [records.node_record(nodes[name]) for name in names or nodes]


def _update(words: list[str]) -> int:
    if len(words) > 1 and words[0].lower() in ("job", "jobid", "node", "nodename") and "=" not in words[1]:
        words = [f"{words[0]}={words[1]}", *words[2:]]
    if stray := [word for word in words if "=" not in word]:
        raise SlurmError(f"Invalid input: {stray[0]}; write KEY=VALUE")
    settings = {key.lower(): value for key, _, value in (word.partition("=") for word in words)}
    for keys in (("jobid", "job"), ("nodename", "node"), ("jobname", "name")):
        if key := next((key for key in keys if key in settings), None):
            target = settings.pop(key)
            if key.startswith("node"):
                return _update_nodes(hostlists.expand(target), settings)
            line = connect()
            return job_changes.update(line, job_changes.find_jobs(line, [f"{key}={target}"]), settings)
    raise SlurmError("only jobs and nodes can be updated; name one with JobId= or NodeName=")


def _update_nodes(names: list[str], settings: dict[str, str]) -> int:
    state, reason = settings.pop("state", "").lower(), settings.pop("reason", None)
    for key, value in settings.items():
        raise SlurmError(f"Update of this parameter is not supported: {key}={value}")
    if state not in ("drain", "resume", "undrain", "idle"):
        raise SlurmError(f"State={state} is not supported; a node can be set to DRAIN or RESUME")
    line = connect()
    for name in names:
        verb, fields = ("drain", {"reason": reason}) if state == "drain" else ("resume", {})
        for warning in line.request("POST", f"/v1/nodes/{quote(name, safe='')}/{verb}", fields).get(
            "warnings", ()
        ):
            say(f"warning: {warning}")
    return 0
