"""These commands book cards for a time."""

from __future__ import annotations

from typing import Any

import click

from hirsel.cli.job_text import View
from hirsel.cli.options import given, reporting, the_pool
from hirsel.cli.printing import say, show_json, show_lines, show_outcome, show_table
from hirsel.model.errors import BadRequest
from hirsel.model.times import format_time, in_own_zone


@click.command()
@click.option("--gpu", metavar="SPEC", required=True, help="How many cards, or an offering.")
@click.option("--from", "start", metavar="TIME", help="As in 'friday 09:00' or +2h. [default: now]")
@click.option("--until", metavar="TIME", required=True, help="When it ends.")
@click.option("--user", "users", metavar="NAME|@GROUP", multiple=True, help="Who may use it. [default: you]")
@click.option("--gpu-model", metavar="MODELS", multiple=True, help="Only these cards, as in a100,h100.")
@click.option("--on", metavar="NODE|LABEL=VALUE", multiple=True, help="Only these nodes.")
@click.option("--reason", metavar="TEXT", help="What it is for. Everyone can see this.")
@reporting
def reserve(as_json: bool, **options: Any) -> None:
    """Book cards between two times, and print the reservation's id.

    In that time, only jobs with --reservation run on them.
    """
    pool = the_pool()
    pool.line.reach(start=True)
    try:
        view = pool.reserve(**given(options))
    except BadRequest as refusal:
        raise type(refusal)(in_own_zone(str(refusal))) from None
    if as_json:
        show_json(view)
        return
    show_lines([view["id"]])
    span = f"from {format_time(view['from'])} until {format_time(view['until'])}"
    say(
        f"booked {_cards(view)} for {', '.join(view['users'])} {span}; submit with --reservation {view['id']}"
    )
    for warning in view["warnings"]:
        say(f"warning: {warning}")


@click.command()
@reporting
def reservations(as_json: bool) -> None:
    """Show the reservations that have not ended."""
    views = the_pool().reservations()
    heading = ("ID", "STATE", "FROM", "UNTIL", "USERS", "CARDS", "NOTE")
    show_table(as_json, views, heading, map(_row, views), "there are no reservations")


def _row(view: View) -> tuple[object, ...]:
    note = "; ".join(filter(None, [view["reason"], view["problem"] and in_own_zone(view["problem"])]))
    times = format_time(view["from"]), format_time(view["until"])
    return view["id"], view["state"], *times, ",".join(view["users"]), _cards(view), note


def _cards(view: View) -> str:
    """List the cards, as in `cards 0,1 on gpu1`."""
    indices: dict[str, list[str]] = {}
    for card in view["cards"]:
        indices.setdefault(card["node"], []).append("?" if card["index"] is None else str(card["index"]))
    return ", ".join(
        f"card{'s' * (len(each) > 1)} {','.join(each)} on {node}" for node, each in indices.items()
    )


@click.command()
@click.argument("id")
@reporting
def unreserve(id: str, as_json: bool) -> None:
    """End a reservation now. Its jobs become ordinary ones."""
    view = the_pool().unreserve(id)
    show_outcome(as_json, view, f"ended reservation {view['id']}")
