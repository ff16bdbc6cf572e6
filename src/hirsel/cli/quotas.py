"""These commands set, list and remove quotas."""

from __future__ import annotations

from typing import Any

import click

from hirsel.cli.job_text import View
from hirsel.cli.options import as_table, given, reporting, the_pool
from hirsel.cli.printing import say, show_outcome, show_table
from hirsel.client.leasing import path_word
from hirsel.model.quotas import format_cards
from hirsel.model.units import format_cpus, format_size


def limits_of(view: View) -> str:
    """Put a quota's limits into words."""
    gpus, cpus, ram = view["gpus"], view.get("cpus"), view.get("memory_bytes")
    limits = [
        gpus is not None and format_cards(round(gpus * 1000)),
        cpus is not None and format_cpus(round(cpus * 1000)),
        ram is not None and f"{format_size(ram)} of RAM",
        *(f"{count} of {name}" for name, count in view["offerings"].items()),
    ]
    return ", ".join(each for each in limits if isinstance(each, str)) or "any amount"


@click.group()
def quota() -> None:
    """Limit what a user or a group holds at once."""


@quota.command(name="set")
@click.argument("user", metavar="USER|@GROUP")
@click.option("--gpus", metavar="N", help="Cards in all. A slice counts as its part of a card.")
@click.option("--cpus", metavar="N", help="CPUs in all.")
@click.option("--mem", metavar="SIZE", help="RAM in all, as jobs ask for it with --mem.")
@click.option("--offering", metavar="NAME=COUNT", multiple=True, help="The most of one offering.")
@reporting
def set_quota(user: str, offering: tuple[str, ...], as_json: bool, **limits: Any) -> None:
    """Set limits of a quota, and keep its others.

    A limit of `none` is lifted. The quota of `default` holds for each user who has none, and that of a
    group for all its members together.
    """
    body = given(limits) | {"offerings": as_table(offering, "--offering", "1g.10gb=3")}
    view = the_pool().request("POST", f"/v1/quotas/{path_word(user)}", body)
    who = f"the members of {user} together" if user.startswith("@") else view["user"]
    show_outcome(as_json, view, f"{who} may hold {limits_of(view)}")
    for warning in view.get("warnings", ()):
        say(f"warning: {warning}")


@quota.command(name="remove")
@click.argument("user", metavar="USER|@GROUP")
@reporting
def remove_quota(user: str, as_json: bool) -> None:
    """Remove a quota."""
    view = the_pool().request("POST", f"/v1/quotas/{path_word(user)}/remove", {})
    show_outcome(as_json, view, f"removed the quota of {user}")


@quota.command(name="list")
@reporting
def list_quotas(as_json: bool) -> None:
    """Show the quotas."""
    views = the_pool().request("GET", "/v1/quotas")["quotas"]
    rows = ((view["user"], limits_of(view), view["source"]) for view in views)
    show_table(as_json, views, ("USER", "QUOTA", "SET BY"), rows, "nobody has a quota")
    for warning in () if as_json else (each for view in views for each in view.get("warnings", ())):
        say(f"warning: {warning}")
