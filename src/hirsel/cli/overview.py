"""This module lays out the pool's overview for a terminal. `top` shows it live, and `status` once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from hirsel.cli import live_usage
from hirsel.cli.job_text import View, why
from hirsel.cli.printing import Line, fitted, table, width_of
from hirsel.model.dates import format_time
from hirsel.model.text import counted
from hirsel.model.units import format_duration, format_size

_BAR_WIDTH = 20
_MARKS = {"#": "blue", "=": "blue", "!": "red", ".": "dim", " ": ""}
LEGEND = "# used  = leased  ! foreign  . free"
_MODEL_WIDTH = 16


def _size(size: int | None) -> str:
    return "-" if size is None else format_size(size) if size else "0"


def _reading(value: float | None, unit: str) -> str:
    return "-" if value is None else f"{value:.0f}{unit}"


def summary(pool: View, width: int) -> Iterator[Line]:
    totals, tasks = pool["totals"], pool["tasks"]
    simulated = f" ({totals['cards_simulated']:,} simulated)" if totals["cards_simulated"] else ""
    yield [
        (f"{counted(totals['nodes'], 'node')}, {counted(totals['cards'], 'card')}{simulated}; ", ""),
        (f"{tasks['running']:,} running, {tasks['queued']:,} queued", "bold"),
    ]
    if totals["cards"]:
        rest = ", ".join(f"{_size(totals[f'{key}_bytes'])} {key}" for key in ("leased", "used", "foreign"))
        yield [
            (f"{_size(totals['free_bytes'])} free", "bold"),
            (f" of {_size(totals['memory_bytes'])}; {rest}", ""),
        ]
        if kept := totals.get("kept_bytes"):
            yield [(f"{_size(kept)} of what is free is kept for waiting jobs", "cyan")]
    if allocation := pool["allocation"]:
        left = allocation["ends_at"] and format_duration(max(0.0, allocation["ends_at"] - pool["now"]))
        yield [
            (f"in Slurm allocation {allocation['job']}" + (f", which has {left} left" if left else ""), "")
        ]
    if pool["paused"]:
        yield [(pool["paused"].partition(";")[0], "yellow")]
    if problem := pool["controller"]["problem"]:
        yield [(f"the controller {problem}", "red")]
    if ahead := pool["controller"].get("clock_ahead"):
        jump = f"{format_duration(abs(ahead))} {'ahead' if ahead > 0 else 'back'}"
        yield [(f"the controller's clock jumped {jump}; the pool follows only if that lasts", "yellow")]
    yield from _offerings(pool["offerings"], width)


def _offerings(offerings: Sequence[View], width: int) -> Iterator[Line]:
    line: Line = []
    used = 0
    for each in sorted(offerings, key=lambda each: not each["max"]):
        name, count = f"{each['name']} ", f"{each['used']} / {each['max']}"
        if line and used + len(name + count) > width:
            yield line
            line, used = [], 0
        line += [
            ("   " if line else "", ""),
            (name, "" if each["max"] else "dim"),
            (count, "bold" if each["max"] else "dim"),
        ]
        used += len(name + count) + 3
    if line:
        yield line


def attention(pool: View, most: int) -> Iterator[Line]:
    """Yield lines for alerts and for waiting jobs, with at most `most` of each."""
    for alert in pool["alerts"][:most]:
        where = alert["node"] + ("" if alert["card"] is None else f" card {alert['card']}")
        tone = "red" if alert["kind"] in ("lost", "unhealthy") else "yellow"
        yield [(f"{alert['kind']:<10}", tone), (f"{where}: {alert['text']}", "")]
    if pool["more_alerts"] or len(pool["alerts"]) > most:
        yield [(f"{'':<10}and more, which are marked below", "dim")]
    for job in pool["waiting"][:most]:
        yield [
            (f"{'waiting':<10}", "cyan"),
            (f"{job['id']} {job['name']} ({job['user']}): {why(job)}", ""),
        ]
    if not (pool["tasks"]["running"] or pool["tasks"]["queued"] or pool["totals"]["leased_bytes"]):
        gpu = " --gpu 1" * any(each["name"] == "gpu" for each in pool["offerings"])
        yield [("nothing runs; try: ", "dim"), (f"hirsel run{gpu} python train.py", "")]


def bar(card: View, cells: int = _BAR_WIDTH) -> str:
    """Draw a card's memory.

    Each part gets a cell, if there are enough, so a small one is not rounded away.
    """
    parts = []
    for each in card["slices"]:
        used = min(each["used_bytes"] or 0, each["memory_bytes"])
        parts += [("#", used), ("=", each["memory_bytes"] - used)]
    parts += [("!", card["foreign_bytes"] + card["excess_bytes"]), (".", card["free_bytes"])]
    parts = [(mark, size) for mark, size in parts if size]
    whole = max(1, card["memory_bytes"], sum(size for _, size in parts))
    text, total = "", 0
    for at, (mark, size) in enumerate(parts):
        total, end = total + size, round((total + size) * cells / whole)
        if len(parts) <= cells:
            end = min(max(end, len(text) + 1), cells - (len(parts) - at - 1))
        text += mark * (end - len(text))
    return text.ljust(cells)


def nodes(listed: Sequence[View], width: int) -> Iterator[Line]:
    names = {card["model"]: card["model"].removeprefix("NVIDIA ") for node in listed for card in node["gpus"]}
    column = min(max(map(width_of, names.values()), default=0), max(_MODEL_WIDTH, width - 64))
    for node in listed:
        yield []
        yield _node(node)
        yield from (
            [("  " + disk["text"], "yellow")] for disk in node.get("short_disks", ()) if not disk["full"]
        )
        if node.get("maintenance"):
            yield [("   ", ""), (_maintenance(node["maintenance"]), "yellow")]
        for card in node["gpus"]:
            model = fitted([(names[card["model"]], "")], column, pad=True)
            marks = [("".join(run), _MARKS[mark]) for mark, run in groupby(bar(card))]
            leased = f"{card['leased_bytes'] / 2**30:.0f} / {card['memory_bytes'] / 2**30:.0f} GiB"
            readings = (
                f"{_reading(card['utilization'], '%'):>4} {_reading(card['temperature_celsius'], ' C'):>5} "
                f"{_reading(card['power_watts'], ' W'):>6}"
            )
            yield [
                (f"{card['index']:>2} ", ""),
                *model,
                (" [", ""),
                *marks,
                (f"] {leased:>13} {readings}", ""),
            ]
            yield from ([("     ", ""), *line] for line in _holders(card))
        yield from live_usage.jobs_on(node)


def _node(node: View) -> Line:
    cards = node["gpus"]
    facts = [
        f"{node['leased_cpus']:g} / {node['cpus']:g} CPUs",
        f"{_size(node['leased_memory_bytes'])} / {_size(node['memory_bytes'])} RAM",
        *["simulated"] * any(card["simulated"] for card in cards),
        *sorted(
            {f"driver {c['driver_version']}, CUDA {c['cuda_version']}" for c in cards if c["driver_version"]}
        ),
        *(f"{key}={value}" for key, value in node["labels"].items()),
    ]
    state = node["state"] + (f", but {node['reason']}" if node["reason"] and node["state"] == "up" else "")
    state += f" since {format_time(node['left_at'])}" if node.get("left_at") else ""
    tone = "red" if node["state"] == "lost" else "yellow" if node["reason"] else "green"
    return [(node["name"], "bold"), (f"  {state}  ", tone), ("; ".join(facts), "dim")]


def _maintenance(plan: View) -> str:
    span = (
        f" {word} {format_time(plan[key])}" for word, key in (("from", "at"), ("until", "until")) if plan[key]
    )
    return "maintenance" + "".join(span) + (f": {plan['reason']}" if plan["reason"] else "")


def _holders(card: View) -> Iterator[Line]:
    if booking := card.get("reservation"):
        span = f"from {format_time(booking['from'])} until {format_time(booking['until'])}"
        yield [(f"reserved for {', '.join(booking['users'])} {span} ({booking['id']})", "cyan")]
    if card["problem"]:
        yield [(f"unhealthy: {card['problem']}", "red")]
    for each in card["slices"]:
        who = f"{each['holder']} {each['name']}" if each["holder"] in ("pod", "guest") else each["name"]
        who = f"{each['job']} {who} ({each['user']})" if each["job"] else who
        use = "holds" if each["used_bytes"] is None else f"uses {_size(each['used_bytes'])} of"
        names = "".join(f", {name}" for name in (each["profile"], each["lease"]) if name)
        idle = "" if each["idle_seconds"] is None else f"  idle {format_duration(each['idle_seconds'])}"
        over = "  over its share" * ((each["used_bytes"] or 0) > each["memory_bytes"])
        yield [
            (who, ""),
            (f" {use} {_size(each['memory_bytes'])}{names}", "dim"),
            (idle, "yellow"),
            (over, "red"),
        ]
    for each in card.get("kept_for", ()):
        part = f"{_size(each['memory_bytes'])} " * (each["memory_bytes"] < card["memory_bytes"])
        yield [(f"{part}kept for job {each['job']} {each['name']} ({each['user']}), which waits", "cyan")]
    if card["foreign_bytes"]:
        users = dict.fromkeys(
            p["user"] for p in card["processes"] if p["user"] and not (p["job"] or p["pod"])
        )
        yield [("foreign", "red"), (f" {_size(card['foreign_bytes'])} {', '.join(users)}", "dim")]
    if not card["slices"] and (card["mig_mode"] or card["for_guests"]):
        yield [("in MIG mode" if card["mig_mode"] else "for guests", "dim")]


def processes(listed: Sequence[View]) -> Iterator[Line]:
    rows = [
        (
            node["name"],
            card["index"],
            each["pid"],
            each["user"] or "unknown",
            _size(each["memory_bytes"]),
            each["job"] or each["pod"] or "foreign",
            each["command"],
        )
        for node in listed
        for card in node["gpus"]
        for each in card["processes"]
    ]
    if rows:
        head, *lines = table([("NODE", "CARD", "PID", "USER", "MEMORY", "HOLDER", "COMMAND"), *rows])
        yield from ([], [(head, "bold")], *([(line, "")] for line in lines))
