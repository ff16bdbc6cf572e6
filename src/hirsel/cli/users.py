"""These commands suspend and resume users, and show who changed what."""

from __future__ import annotations

import json

import click

from hirsel.cli.job_text import View
from hirsel.cli.options import reporting, the_pool
from hirsel.cli.printing import say, show_outcome, show_table
from hirsel.client.leasing import path_word
from hirsel.model.periods import period_fields
from hirsel.model.text import counted
from hirsel.model.times import format_time

_PAGE = 1000


@click.group()
def user() -> None:
    """Suspend, resume and list users."""


@user.command()
@click.argument("name", metavar="USER")
@click.option("--reason", metavar="TEXT", help="What the user is told.")
@reporting
def suspend(name: str, reason: str | None, as_json: bool) -> None:
    """Keep a user from submitting, and their jobs from starting.

    What already runs goes on, until `hirsel cancel --user USER`.
    """
    view = the_pool().request("POST", f"/v1/users/{path_word(name)}/suspend", {"reason": reason})
    jobs = f"; `hirsel cancel --user {name}` ends their {counted(view['jobs'], 'job')}" * bool(view["jobs"])
    _show_change(as_json, view, f"suspended {name}{jobs}")


@user.command()
@click.argument("name", metavar="USER")
@reporting
def resume(name: str, as_json: bool) -> None:
    """End a user's suspension."""
    view = the_pool().request("POST", f"/v1/users/{path_word(name)}/resume", {})
    _show_change(as_json, view, f"resumed {name}")


def _show_change(as_json: bool, view: View, words: str) -> None:
    show_outcome(as_json, view, words)
    for warning in view["warnings"]:
        say(f"warning: {warning}")


@user.command(name="list")
@reporting
def list_users(as_json: bool) -> None:
    """Show the users whom the pool has met."""
    views = the_pool().request("GET", "/v1/users")["users"]
    heading = ("USER", "STATE", "JOBS", "GROUPS", "NOTE")
    show_table(as_json, views, heading, map(_user_row, views), "nobody has used the pool")


def _user_row(view: View) -> tuple[object, ...]:
    note = ""
    if order := view["suspension"]:
        note = f"by {order['by']} at {format_time(order['at'])}" + f": {order['reason']}" * bool(
            order["reason"]
        )
    return view["user"], view["state"], view["jobs"], ",".join(view["groups"]) or None, note


@click.command()
@click.option("--user", "who", metavar="USER", help="Only what this user did.")
@click.option("--target", metavar="NAME", help="Only changes to this job, node, user, lease or the like.")
@click.option("--since", metavar="DURATION|TIME", help="The start, as in 30d or 2026-03-01.")
@click.option("--until", metavar="DURATION|TIME", help="The end.")
@click.option(
    "--limit", type=click.IntRange(1), default=100, metavar="N", help="The latest N. [default: 100]"
)
@reporting
def audit(
    who: str | None, target: str | None, since: str | None, until: str | None, limit: int, as_json: bool
) -> None:
    """Show who changed what, the latest last."""
    pool, entries = the_pool(), list[View]()
    filters = period_fields(since, until) | {"user": who, "target": target}
    while len(entries) < limit:
        page = pool.request("GET", "/v1/audit", filters | {"limit": min(limit - len(entries), _PAGE)})
        entries += page["entries"]
        filters["before"] = page["next"]
        if page["next"] is None:
            break
    entries.reverse()
    heading = ("TIME", "USER", "ACTION", "TARGET", "DETAILS")
    show_table(as_json, entries, heading, map(_audit_row, entries), "no such change is recorded")
    if filters["before"] is not None:
        say(f"these are the latest {limit:,}; --limit shows more")


def _audit_row(entry: View) -> tuple[object, ...]:
    fields = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in entry["fields"].items())
    notes = [f"(with token {entry['token']})"] * bool(entry["token"]) + ["(cut short)"] * (
        not entry["finished"]
    )
    owner = f" of {entry['owner']}" if entry["owner"] not in (None, entry["user"]) else ""
    target = entry["target"] and entry["target"] + owner
    details = " ".join([*fields, *notes])
    return format_time(entry["at"]), entry["user"], entry["action"], target, details
