"""These commands manage offerings, and leases for holders that are not jobs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import click

from hirsel.cli.job_text import View
from hirsel.cli.options import given, reporting, the_pool
from hirsel.cli.printing import say, show_json, show_lines, show_outcome, show_table
from hirsel.model.units import format_size


@click.command()
@click.argument("names", nargs=-1, metavar="[NAME]...")
@reporting
def offerings(names: tuple[str, ...], as_json: bool) -> None:
    """Show what can be asked for, with used / max."""
    views = the_pool().offerings(*names)
    heading = ("OFFERING", "KIND", "MEMORY", "USED / MAX", "BY NODE", "DETAILS")
    if_empty = "this pool has no GPU to offer; `hirsel doctor` says why"
    show_table(as_json, views, heading, _rows(views), if_empty)


def _rows(views: list[View]) -> Iterator[tuple[object, ...]]:
    for view in views:
        nodes = [f"{node['name']} {node['used']} / {node['max']}" for node in view["nodes"]] or ["-"]
        sizes = filter(None, (view["memory_bytes"], view.get("most_memory_bytes")))
        size = " to ".join(dict.fromkeys(map(format_size, sizes))) or None
        yield view["name"], view["kind"], size, f"{view['used']} / {view['max']}", nodes[0], _details(view)
        yield from (("", "", "", "", node, "") for node in nodes[1:])


def _details(view: View) -> str:
    vgpu = view["vgpu"] or {}
    parts: list[Any] = [
        (view["source"] != "found" or view["name"] == "passthrough") and view["gives"],
        vgpu.get("name"),
        vgpu.get("heads") and f"{vgpu['heads']} head{'s' * (vgpu['heads'] > 1)}",
        vgpu.get("max_resolution"),
        vgpu.get("frame_rate_limit") and f"{vgpu['frame_rate_limit']} fps",
        vgpu.get("max_instances") and f"{vgpu['max_instances']} a card",
        view["gpu_model"] and f"only {' or '.join(view['gpu_model'])}",
        view["cap"] is not None and f"cap {view['cap']}",
        view["simulated"] and "simulated",
    ]
    return ", ".join(filter(None, parts))


@click.group()
def offering() -> None:
    """Define or remove a named offering."""


@offering.command()
@click.argument("name")
@click.option("--gpu", metavar="SPEC", help="Cards (2), a fraction, a size, a MIG profile, or passthrough.")
@click.option("--vgpu", metavar="TYPE", help="A vGPU type, as in nvidia-357 or V100D-4Q.")
@click.option("--count", metavar="N", help="How many of them each holder gets. [default: 1]")
@click.option("--gpu-model", metavar="MODELS", multiple=True, help="Only these cards, as in a100,h100.")
@click.option("--isolated", is_flag=True, help="Meet a size only with a MIG instance.")
@click.option("--cap", metavar="N", help="The most holders at once.")
@reporting
def add(name: str, as_json: bool, **options: Any) -> None:
    """Define an offering, or redefine it."""
    view = the_pool().add_offering(name, **given(options))
    show_outcome(as_json, view, f"{view['name']} gives {view['gives']}: {view['used']} / {view['max']} used")


@offering.command()
@click.argument("name")
@reporting
def remove(name: str, as_json: bool) -> None:
    """Remove an offering. Those who hold it, or wait for it, keep what they asked for."""
    the_pool().remove_offering(name)
    show_outcome(as_json, {"name": name}, f"removed the offering {name}")


@click.command()
@click.option("--offering", required=True, metavar="NAME", help="What to lease.")
@click.option("--holder", metavar="TEXT", help="Whom it is for, as others will see it.")
@click.option("--count", metavar="N", help="Take the offering N times, on one node. [default: 1]")
@click.option("--node", help="Only on this node.")
@click.option("--uuid", metavar="UUID", help="The UUID that the vGPU is to have.")
@click.option("--token", metavar="TEXT", help="A call with the same token gives the same lease.")
@reporting
def lease(offering: str, as_json: bool, **options: Any) -> None:
    """Take a slice until it is released.

    The device is made. The lease's id is printed, and then the hostdev XML, or else the slices' UUIDs.
    """
    view = the_pool().lease(offering, **given(options))
    if as_json:
        show_json(view)
    else:
        show_lines([view["id"], *(view["hostdev"] or ",".join(x["uuid"] for x in view["gpus"])).split("\n")])
        say(f"lease {view['id']} holds {view['offering']} on {view['node']}{simulated(view)}")


@click.command()
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
@click.option("--force", is_flag=True, help="Even one that Kubernetes holds.")
@reporting
def release(ids: tuple[str, ...], force: bool, as_json: bool) -> None:
    """End leases, and remove the vGPUs made for them."""
    pool = the_pool()
    views = []
    for id in ids:
        views.append(pool.release(id, force))
        if not as_json:
            say(released(views[-1]))
    if as_json:
        show_json(views)


@click.command()
@reporting
def leases(as_json: bool) -> None:
    """List the leases of guests and other holders."""
    views = the_pool().leases()
    heading = ("LEASE", "OFFERING", "NODE", "HOLDER", "STATE", "DEVICES")
    show_table(as_json, views, heading, map(_lease_row, views), "there are no leases but those of jobs")


def _lease_row(view: View) -> tuple[object, ...]:
    state = view["state"] + (f": {view['problem']}" if view["problem"] else "")
    holder = ("guest " if view["kind"] == "guest" else "") + view["holder"]
    return view["id"], view["offering"], view["node"], holder, state, devices(view) + simulated(view)


def devices(view: View) -> str:
    return ", ".join(each["pci_address"] or each["uuid"] for each in view["gpus"])


def simulated(view: View) -> str:
    return " (simulated)" * any(each["simulated"] for each in view["gpus"])


def released(view: View) -> str:
    if view["state"] == "released":
        return f"lease {view['id']} is released"
    why = view["problem"] or "its node is at work on it"
    return f"lease {view['id']} will be released when it can be: {why}"
