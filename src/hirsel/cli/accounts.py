"""These commands manage tokens."""

from __future__ import annotations

import time
from typing import Any

import click

from hirsel.cli.job_text import View
from hirsel.cli.options import given, reporting, the_pool
from hirsel.cli.printing import say, show_json, show_lines, show_outcome, show_table
from hirsel.client.leasing import path_word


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
