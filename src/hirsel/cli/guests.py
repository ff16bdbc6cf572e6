"""These commands give vGPUs and whole cards to KVM guests."""

from __future__ import annotations

import os
from typing import Any

import click

from hirsel.cli.job_text import View
from hirsel.cli.offerings import devices, released, simulated
from hirsel.cli.options import given, reporting, the_pool
from hirsel.cli.printing import say, show_json, show_table
from hirsel.model.text import quoted

_node_option = click.option("--node", help="The guest's node, where two have a guest of that name.")


@click.group()
def vm() -> None:
    """Give vGPUs to KVM guests, and take them back."""


@vm.command()
@click.argument("guest")
@click.option("--offering", required=True, metavar="NAME", help="A vGPU type, passthrough, or a named one.")
@click.option("--count", metavar="N", help="How often the guest is to have it in all. [default: 1]")
@click.option("--uuid", metavar="UUID", help="The UUID that the vGPU is to have.")
@_node_option
@reporting
def attach(guest: str, offering: str, as_json: bool, **options: Any) -> None:
    """Lease a device, make it, and add it to a guest.

    GUEST is its name or UUID. A guest that has the offering already is left as it is. Another guest's
    devices of the same kind, and vGPUs that do not exist, are taken out of its definition.
    """
    answer = the_pool().attach(guest, offering, **given(options))
    if as_json:
        show_json(answer)
        return
    who = f"guest {quoted(answer['guest'])} on {answer['node']}"
    for device in answer.get("unplugged", ()):
        say(f"took {device} out of {who}, since it is another guest's or does not exist")
    for device in answer.get("unleased", ()):
        say(f"{who} already has {device}, which was given to it by hand, and is left as it is")
    for view in answer["leases"]:
        has = "has" if answer["changed"] else "already has"
        say(f"{who} {has} {view['offering']}: {devices(view)}{simulated(view)}, under lease {view['id']}")
    if answer["needs_restart"]:
        say("the guest is running, and needs a restart: shut it down and start it, as a reboot is not enough")


@vm.command()
@click.argument("guest")
@click.option("--offering", metavar="NAME", help="Only this offering.")
@click.option("--uuid", metavar="UUID", help="Only this vGPU.")
@_node_option
@reporting
def detach(guest: str, as_json: bool, **options: Any) -> None:
    """Take a guest's devices out, and end their leases."""
    answer = the_pool().detach(guest, **given(options))
    if as_json:
        show_json(answer)
        return
    for device in answer["unplugged"]:
        say(f"took {device}, which it has no lease for, out of the definition of {quoted(answer['guest'])}")
    for view in answer["leases"]:
        say(released(view))
    if not answer["leases"] and not answer["unplugged"]:
        say(f"guest {quoted(answer['guest'])} has no such lease, so nothing changed")


@vm.command(name="list")
@reporting
def list_guests(as_json: bool) -> None:
    """Show which guest has which device."""
    answer = the_pool().request("GET", "/v1/guests", None, None)
    for node, problem in answer["problems"].items():
        say(f"on {node}, {problem}")
    heading = ("GUEST", "NODE", "STATE", "OFFERING", "DEVICE", "LEASE", "NOTE")
    rows = (_row(guest, device) for guest in answer["guests"] for device in guest["gpus"])
    show_table(as_json, answer["guests"], heading, rows, "no guest has a device of the pool")


def _row(guest: View, device: View) -> tuple[object, ...]:
    state = {True: "running", False: "shut off", None: "unknown"}[guest["running"]]
    notes = "; ".join(filter(None, [device["problem"], device["needs_restart"] and "needs a restart"]))
    return guest["name"], guest["node"], state, device["offering"], device["device"], device["lease"], notes


@vm.command()
@click.option("--config", metavar="FILE", help="The node's config, if `up` or `join` is given one.")
def restore(config: str | None) -> int:
    """Make this node's leased vGPUs again, after a reboot.

    It needs no running pool, and no libvirt. Run it at boot, before libvirt starts guests.
    """
    from hirsel.daemon.restore_vgpus import restore_vgpus
    from hirsel.home.layout import default_home

    problems = restore_vgpus(default_home(os.environ), config)
    for lease, problem in problems.items():
        say(f"lease {lease}, " + (f"could not be restored: {problem}" if problem else "is in place"))
    if not problems:
        say("this node has no leased vGPU")
    return int(any(problems.values()))
