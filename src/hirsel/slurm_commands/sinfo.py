"""`sinfo` lists partitions and nodes."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, NamedTuple

from hirsel.client.line import Line
from hirsel.model.batch import hostlists
from hirsel.slurm_commands.connection import connect
from hirsel.slurm_commands.errors import SlurmError
from hirsel.slurm_commands.flags import Flags
from hirsel.slurm_commands.reports.formats import Field, Format
from hirsel.slurm_commands.reports.nodes import SHORT_STATES, Cluster, Node, read_cluster
from hirsel.slurm_commands.reports.options import Options, print_lines
from hirsel.slurm_commands.reports.text import short_duration
from hirsel.slurm_commands.site import CLUSTER_NAME

FLAGS = Flags(
    "a|all M|clusters|cluster= d|dead e|exact federation o|format= O|Format= help hide i|iterate= json "
    "R|list-reasons local l|long N|Node n|nodes= noconvert h|noheader p|partition= T|reservation "
    "r|responding S|sort= t|states= s|summarize usage v|verbose V|version yaml"
)
_VARIABLES = {"format": "SINFO_FORMAT", "partition": "SINFO_PARTITION", "sort": "SINFO_SORT"}
_REFUSED = dict.fromkeys(("json", "yaml"), "use `hirsel status --json`") | {
    "reservation": "use `hirsel reservations`"
}
_STATE_FILTERS = {
    "idle": ("idle", "drained"),
    "alloc allocated": ("allocated", "mixed", "draining"),
    "mix mixed": ("mixed",),
    "drain": ("draining", "drained"),
    "drained": ("drained",),
    "drng draining": ("draining",),
    "down": ("down", "down*"),
    "no_respond": ("down*",),
    "all": tuple(SHORT_STATES),
    "comp completing fail future futr maint resv reserved planned unk unknown cloud power_down "
    "powered_down powering_down powering_up reboot perfctrs npc": (),
}


class Group(NamedTuple):
    """The nodes of one line."""

    cluster: Cluster
    partition: str
    nodes: list[Node]


Value = Callable[[Group], Any]


def _same(value: Callable[[Node], Any], none: str = "n/a") -> Value:
    return lambda group: value(group.nodes[0]) if group.nodes else none


def _least(value: Callable[[Node], int]) -> Value:
    def written(group: Group) -> str:
        amounts = {value(node) for node in group.nodes} or {0}
        return f"{min(amounts)}{'+' * (len(amounts) > 1)}"

    return written


def _span(value: Callable[[Node], float], spec: str) -> Value:
    def written(group: Group) -> str:
        amounts = [value(node) for node in group.nodes] or [0]
        return "-".join(dict.fromkeys(format(amount, spec) for amount in (min(amounts), max(amounts))))

    return written


def _node_counts(group: Group) -> list[int]:
    """Count the nodes that are allocated, idle and out of service, and all."""
    busy = sum(node.state in ("mixed", "allocated", "draining") for node in group.nodes)
    idle = sum(node.state == "idle" for node in group.nodes)
    return [busy, idle, len(group.nodes) - busy - idle, len(group.nodes)]


def _cpu_counts(group: Group) -> str:
    busy, total = sum(node.allocated_cpus for node in group.nodes), sum(node.cpus for node in group.nodes)
    idle = sum(node.cpus - node.allocated_cpus for node in group.nodes if node.in_service)
    return f"{busy}/{idle}/{total - busy - idle}/{total}"


def _marked_partition(group: Group) -> str:
    return group.partition + "*" * (group.partition == group.cluster.default_partition)


_DIVIDING: tuple[Field[Value], ...] = (
    Field("a available", "AVAIL", lambda _: "up"),
    Field("b features_act", "ACTIVE_FEATURES", _same(lambda node: node.features)),
    Field("E reason", "REASON", _same(lambda node: node.reason or "none")),
    Field("f features", "AVAIL_FEATURES", _same(lambda node: node.features)),
    Field("g groups", "GROUPS", lambda _: "all"),
    Field("G gres", "GRES", _same(lambda node: node.gres)),
    Field("h oversubscribe", "OVERSUBSCRIBE", lambda _: "NO"),
    Field("H timestamp", "TIMESTAMP", lambda _: "Unknown"),
    Field("l time", "TIMELIMIT", lambda group: short_duration(group.cluster.max_time, "infinite")),
    Field("L defaulttime", "DEFAULTTIME", lambda group: short_duration(group.cluster.default_time, "n/a")),
    Field("M preemptmode", "PREEMPT_MODE", lambda _: "OFF"),
    Field("n nodehost", "HOSTNAMES", _same(lambda node: node.name)),
    Field("o nodeaddr", "NODE_ADDR", _same(lambda node: node.address)),
    Field("p prioritytier", "PRIO_TIER", lambda _: 1),
    Field("P partition", "PARTITION", _marked_partition),
    Field("r root", "ROOT", lambda _: "no"),
    Field("R partitionname", "PARTITION", lambda group: group.partition),
    Field("s size", "JOB_SIZE", lambda _: "1-infinite"),
    Field("S allocnodes", "ALLOCNODES", lambda _: "all"),
    Field("t statecompact", "STATE", _same(lambda node: SHORT_STATES[node.state])),
    Field("T statelong", "STATE", _same(lambda node: node.state)),
    Field("u U user userlong", "USER", lambda _: "Unknown"),
    Field("v version", "VERSION", _same(lambda node: node.version)),
    Field("V cluster", "CLUSTER", lambda _: CLUSTER_NAME),
    Field("allocmem", "ALLOCMEM", _same(lambda node: node.allocated_memory)),
    Field("gresused", "GRES_USED", _same(lambda node: node.gres_used)),
)
"""Nodes that differ in one of these fields get separate lines, if the field is printed."""
_AMOUNTS: tuple[Field[Value], ...] = (
    Field("c cpus", "CPUS", _least(lambda node: node.cpus)),
    Field("d disk", "TMP_DISK", lambda _: 0),
    Field("e freemem", "FREE_MEM", _span(lambda node: node.free_memory, "d")),
    Field("m memory", "MEMORY", _least(lambda node: node.memory)),
    Field("O cpusload", "CPU_LOAD", _span(lambda node: node.load, ".2f")),
    Field("w weight", "WEIGHT", lambda _: 1),
    Field("X sockets", "SOCKETS", _least(lambda node: node.cpus)),
    Field("Y cores", "CORES", lambda _: 1),
    Field("Z threads", "THREADS", lambda _: 1),
    Field("z socketcorethread", "S:C:T", lambda group: f"{_least(lambda node: node.cpus)(group)}:1:1"),
)
"""These divide nodes only with `--exact`."""
_SUMS: tuple[Field[Value], ...] = (
    Field("A nodeai", "NODES(A/I)", lambda group: "/".join(map(str, _node_counts(group)[:2]))),
    Field("C cpusstate", "CPUS(A/I/O/T)", _cpu_counts),
    Field("D nodes", "NODES", lambda group: len(group.nodes)),
    Field("F nodeaiot", "NODES(A/I/O/T)", lambda group: "/".join(map(str, _node_counts(group)))),
    Field("N nodelist", "NODELIST", lambda group: hostlists.compress(node.name for node in group.nodes)),
)
_SORT_KEYS: dict[str, Value] = {
    "c": lambda group: min((node.cpus for node in group.nodes), default=0),
    "m": lambda group: min((node.memory for node in group.nodes), default=0),
    "e": lambda group: min((node.free_memory for node in group.nodes), default=0),
    "O": lambda group: min((node.load for node in group.nodes), default=0),
    "N": lambda group: [_natural(node) for node in group.nodes[:1]],
    **dict.fromkeys("tT", lambda group: [-list(SHORT_STATES).index(node.state) for node in group.nodes[:1]]),
}


def main(argv: list[str]) -> int:
    options = Options(FLAGS, argv, _VARIABLES)
    if options.printed_help("sinfo [OPTIONS]"):
        return 0
    if options.words:
        raise SlurmError(f"Unrecognized option: {options.words[0]}")
    options.refuse(_REFUSED)
    options.ignore("federation", "verbose")
    options.check_clusters()
    # Snakemake asks for the default partition before it submits, and so before a private pool runs.
    layout, line = _format(options), connect(start=True)
    options.repeat(lambda: print_lines(_report(line, options, layout)))
    return 0


def _format(options: Options) -> Format[Value]:
    layout, long = Format((*_DIVIDING, *_AMOUNTS, *_SUMS), "node"), "long" in options
    if chosen := options.last_of("format", "Format"):
        return (layout.read_short if chosen == "format" else layout.read_long)(options.get(chosen) or "")
    if "summarize" in options:
        return layout.read_short("%#P %.5a %.10l %.16F %N")
    if "Node" in options:
        return layout.read_short(
            "%#N %.6D %.#P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E" if long else "%#N %.6D %.#P %6t"
        )
    if "list-reasons" in options:
        return layout.read_short("%20E %12U %19H %6t %N" if long else "%20E %9u %19H %N")
    return layout.read_short(
        "%#P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N" if long else "%#P %.5a %.10l %.6D %.6t %N"
    )


def _report(line: Line, options: Options, layout: Format[Value]) -> list[str]:
    cluster = read_cluster(line, options.listed("partition"))
    fields = [cell.field for cell in layout.cells]
    groups = _groups(cluster, options, fields)
    if "sort" in options or "Node" in options:
        for field, descending in reversed(layout.read_sort(options.get("sort") or "N")):
            groups.sort(key=_SORT_KEYS.get(field.spellings[0], field.value), reverse=descending)
    header = "noheader" not in options
    above = [f"CLUSTER: {CLUSTER_NAME}"] * ("clusters" in options) + [time.ctime()] * (
        "long" in options or "iterate" in options
    )
    return above * header + layout.lines(
        [[field.value(group) for group in groups] for field in fields], header
    )


def _groups(cluster: Cluster, options: Options, fields: list[Field[Value]]) -> list[Group]:
    """Return a group for each line, in the order of partitions and then of states."""
    states, names = _states(options), set(hostlists.expand(options.get("nodes") or ""))
    nodes = [node for node in cluster.nodes if node.state in states and (not names or node.name in names)]
    nodes.sort(key=lambda node: (list(SHORT_STATES).index(node.state), _natural(node)))
    dividing = [
        field.value for field in fields if field in _DIVIDING or ("exact" in options and field in _AMOUNTS)
    ]
    groups: dict[tuple[Any, ...], tuple[str, dict[str, Node]]] = {}
    by_node, by_partition = "Node" in options, any(field.header == "PARTITION" for field in fields)
    for partition in cluster.partitions:
        if partition not in (options.listed("partition") or [partition]):
            continue
        members = [node for node in nodes if partition in node.partitions]
        if not members and by_partition and not by_node:
            groups[partition,] = partition, {}
        for node in members:
            alone = Group(cluster, partition, [node])
            key = (*(value(alone) for value in dividing), by_node and (node.name, partition))
            groups.setdefault(key, (partition, {}))[1][node.name] = node
    return [
        Group(cluster, partition, sorted(each.values(), key=_natural)) for partition, each in groups.values()
    ]


def _states(options: Options) -> set[str]:
    filters = {word: states for words, states in _STATE_FILTERS.items() for word in words.split()}
    chosen: set[str] = set()
    for word in options.listed("states") or (["down", "drain"] if "list-reasons" in options else ["all"]):
        if word.lower() not in filters:
            raise SlurmError(f'Bad state string: "{word}"; valid states: {",".join(filters)}')
        chosen.update(filters[word.lower()])
    if "dead" in options:
        return chosen & {"down*"}
    return chosen - {"down*"} if "responding" in options else chosen


def _natural(node: Node) -> tuple[str, int, str]:
    """Put `gpu9` before `gpu10`."""
    return node.name.rstrip("0123456789"), len(node.name), node.name
