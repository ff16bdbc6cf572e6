"""These commands show usage, and manage quotas and tokens."""

from __future__ import annotations

import time
from typing import Any

import click

from hirsel.cli.job_text import View
from hirsel.cli.options import as_table, given, reporting, the_pool
from hirsel.cli.printing import say, show_json, show_lines, show_outcome, show_table
from hirsel.client.leasing import path_word


@click.command()
@click.option("--since", metavar="DURATION", help="How far to look back, in whole hours. [default: 7d]")
@reporting
def usage(since: str | None, as_json: bool) -> None:
    """Show GPU-hours by user: leased, idle, and outside any lease."""
    report = the_pool().usage(since)
    heading = ("USER", "GPU-HOURS", "IDLE", "OUTSIDE LEASES", "GPUS NOW", "QUOTA")
    rows = map(_usage_row, report["users"])
    show_table(as_json, report, heading, rows, f"no GPU was used in the last {since or '7d'}")


def _usage_row(view: View) -> tuple[object, ...]:
    hours, idle = view["gpu_hours"], view["idle_gpu_hours"]
    return (
        view["user"] or "(unknown)",
        f"{hours:,.2f}",
        f"{idle:,.2f} ({idle / hours:.0%})" if hours else None,
        f"{view['outside_gpu_hours']:,.2f}",
        f"{view['gpus_now']:g}",
        view["quota"] and _limits(view["quota"]),
    )


def _limits(view: View) -> str:
    gpus = [] if view["gpus"] is None else [f"{view['gpus']:g} GPU{'s' * (view['gpus'] != 1)}"]
    return ", ".join([*gpus, *(f"{count} of {name}" for name, count in view["offerings"].items())])


@click.group()
def quota() -> None:
    """Limit what a user holds at once."""


@quota.command(name="set")
@click.argument("user")
@click.option("--gpus", metavar="N", help="Cards in all. A slice counts as its part of a card.")
@click.option("--offering", metavar="NAME=COUNT", multiple=True, help="The most of one offering.")
@reporting
def set_quota(user: str, gpus: str | None, offering: tuple[str, ...], as_json: bool) -> None:
    """Set a user's quota. That of `default` holds for all who have none."""
    body = {"gpus": gpus, "offerings": as_table(offering, "--offering", "1g.10gb=3")}
    view = the_pool().request("POST", f"/v1/quotas/{path_word(user)}", body)
    show_outcome(as_json, view, f"{view['user']} may hold {_limits(view)}")


@quota.command(name="remove")
@click.argument("user")
@reporting
def remove_quota(user: str, as_json: bool) -> None:
    """Remove a user's quota."""
    view = the_pool().request("POST", f"/v1/quotas/{path_word(user)}/remove", {})
    show_outcome(as_json, view, f"removed the quota of {user}")


@quota.command(name="list")
@reporting
def list_quotas(as_json: bool) -> None:
    """Show the quotas."""
    views = the_pool().request("GET", "/v1/quotas")["quotas"]
    rows = ((view["user"], _limits(view), view["source"]) for view in views)
    show_table(as_json, views, ("USER", "QUOTA", "SET BY"), rows, "nobody has a quota")


@click.group()
def token() -> None:
    """Let a script or another machine act as you."""


@token.command()
@click.option("--name", help="What it is for.")
@click.option("--expires", metavar="DURATION", help="[default: never]")
@click.option("--user", help="For administrators: whom it is for.")
@click.option("--read-only", is_flag=True, help="It can look, as Prometheus does, and change nothing.")
@reporting
def create(as_json: bool, **options: Any) -> None:
    """Print a new token, for HIRSEL_TOKEN or a Bearer header."""
    view = the_pool().request("POST", "/v1/tokens", given(options))
    if as_json:
        show_json(view)
        return
    show_lines([view["token"]])
    verb = "looks" if view["read_only"] else "acts"
    where = "" if view["addresses"] else "; the pool listens on no port, so it works only on this machine"
    say(f"token {view['id']} {verb} as {view['user']}, and is not shown again{where}")


@token.command(name="list")
@reporting
def list_tokens(as_json: bool) -> None:
    """Show your tokens, or to an administrator, everyone's."""
    views = the_pool().request("GET", "/v1/tokens")["tokens"]
    heading = ("ID", "USER", "NAME", "MADE", "EXPIRES", "MAY")
    show_table(as_json, views, heading, map(_token_row, views), "there are no tokens")


def _token_row(view: View) -> tuple[object, ...]:
    may = "look" if view["read_only"] else "act"
    return view["id"], view["user"], view["name"], _day(view["made_at"]), _day(view["expires_at"]), may


def _day(at: float | None) -> str:
    return "never" if at is None else time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


@token.command()
@click.argument("id")
@reporting
def revoke(id: str, as_json: bool) -> None:
    """End a token at once."""
    view = the_pool().request("POST", f"/v1/tokens/{path_word(id)}/revoke", {})
    show_outcome(as_json, view, f"revoked token {id}")
