"""Looking at the pool, and tidying it."""

from __future__ import annotations

import time
from collections.abc import Iterator

import click

from hirsel.cli.options import reporting, the_pool
from hirsel.cli.printing import cut, say, show_json, show_lines, table
from hirsel.cli.wording import View
from hirsel.model.text import counted
from hirsel.model.units import format_duration, format_size


@click.command()
@reporting
def status(as_json: bool) -> None:
    """Show nodes, cards, and who uses them."""
    report = the_pool().status()
    if as_json:
        show_json(report)
    else:
        show_lines(_status_lines(report))


def _status_lines(report: View) -> Iterator[str]:
    nodes = report["nodes"]
    cards = [(node["name"], card) for node in nodes for card in node["gpus"]]
    yield from table([("NODE", "STATE", "CPUS", "RAM", "CARDS", "NOTE"), *map(_node_row, nodes)])
    if cards:
        head = (
            "NODE",
            "CARD",
            "MODEL",
            "LEASED",
            "USED",
            "FOREIGN",
            "UTIL",
            "TEMP",
            "POWER",
            "HOLDERS",
            "HEALTH",
        )
        yield ""
        yield from table([head, *(_card_row(node, card) for node, card in cards)])
    processes = [
        (
            node,
            card["index"],
            p["pid"],
            p["user"] or "unknown",
            _size(p["memory_bytes"]),
            p["job"] or p["pod"] or "foreign",
            p["command"],
        )
        for node, card in cards
        for p in card["processes"]
    ]
    if pods := [_pod_row(node, card, pod) for node, card in cards for pod in card["pods"]]:
        yield ""
        yield from table([("NODE", "CARD", "POD", "RESOURCE", "MEMORY", "USED", "NOTE"), *pods])
    if processes:
        yield ""
        yield from table([("NODE", "CARD", "PID", "USER", "MEMORY", "HOLDER", "COMMAND"), *processes])
    yield ""
    yield f"{report['tasks']['running']:,} running, {report['tasks']['queued']:,} queued"
    if allocation := report["allocation"]:
        left = allocation["ends_at"] and format_duration(max(0.0, allocation["ends_at"] - time.time()))
        yield f"in Slurm allocation {allocation['job']}" + (f", which has {left} left" if left else "")
    if report["paused"]:
        yield report["paused"].partition(";")[0]
    if problem := report["controller"]["problem"]:
        yield f"the controller {problem}"


def _node_row(node: View) -> tuple[object, ...]:
    drivers = {
        f"driver {c['driver_version']}, CUDA {c['cuda_version']}" for c in node["gpus"] if c["driver_version"]
    }
    labels = [f"{key}={value}" for key, value in node["labels"].items()]
    reason = [node["reason"]] if node["reason"] and node["state"] == "up" else []
    return (
        node["name"],
        node["state"],
        f"{node['leased_cpus']:g} / {node['cpus']:g}",
        f"{_size(node['leased_memory_bytes'])} / {_size(node['memory_bytes'])}",
        len(node["gpus"]),
        "; ".join([*reason, *sorted(drivers), *labels]),
    )


def _card_row(node: str, card: View) -> tuple[object, ...]:
    return (
        node,
        card["index"],
        card["model"]
        + " (simulated)" * card["simulated"]
        + " (MIG mode)" * card["mig_mode"]
        + " (for guests)" * card["for_guests"],
        f"{_size(card['leased_bytes'])} / {_size(card['memory_bytes'])}",
        _size(card["used_bytes"]),
        _size(card["foreign_bytes"]),
        _reading(card["utilization"], "%"),
        _reading(card["temperature_celsius"], " C"),
        _reading(card["power_watts"], " W"),
        cut(",".join(card["jobs"] + card["leases"]), 30) or None,
        "ok" if card["healthy"] else f"unhealthy: {card['problem']}",
    )


def _pod_row(node: str, card: View, pod: View) -> tuple[object, ...]:
    name, note = f"{pod['namespace']}/{pod['name']}", "over its share" * pod["over_share"]
    return (
        node,
        card["index"],
        name,
        pod["resource"],
        _size(pod["memory_bytes"]),
        _size(pod["used_bytes"]),
        note,
    )


def _size(size: int | None) -> str | None:
    return None if size is None else format_size(size) if size else "0"


def _reading(value: float | None, unit: str) -> str | None:
    return None if value is None else f"{value:.0f}{unit}"


@click.command()
@click.option("--config", metavar="FILE", help="Check this config, and probe this machine with it.")
@reporting
def doctor(config: str | None, as_json: bool) -> None:
    """Say what was found, and what to do about what was not."""
    from hirsel.daemon.doctor import examine

    findings = examine(the_pool(), config)
    if as_json:
        show_json({"findings": findings})
        return
    rows: list[tuple[object, ...]] = []
    for finding in findings:
        rows.append(
            (finding["level"], " ".join(filter(None, [finding["node"], finding["subject"]])), finding["text"])
        )
        if finding["advice"]:
            rows.append(("", "", finding["advice"]))
    show_lines(table(rows))


@click.command()
@click.argument("card")
@click.option("--node", help="The card's node, where its index alone does not tell.")
@reporting
def clear(card: str, node: str | None, as_json: bool) -> int:
    """Clear a card's fault, and try it again.

    CARD is its index, its UUID or the start of it, or its PCI address.
    """
    answer = the_pool().request("POST", "/v1/cards/clear", {"card": card, "node": node})
    if as_json:
        show_json(answer)
    else:
        outcome = f"is still unhealthy: {answer['problem']}" if answer["problem"] else "has no fault now"
        say(f"card {answer['uuid']} on {answer['node']} {outcome}")
    return int(bool(answer["problem"]))


@click.command()
@click.option("--older-than", metavar="DURATION", help="In place of the config's keep_for. [default: 30d]")
@reporting
def prune(older_than: str | None, as_json: bool) -> None:
    """Delete old jobs and their logs now.

    Checkpoints and --output files are never touched.
    """
    answer = the_pool().request("POST", "/v1/prune", {"older_than": older_than}, None)
    if as_json:
        show_json(answer)
    else:
        say(f"pruned {counted(answer['pruned'], 'job')}")
