"""These commands add machines to a pool, and take them out."""

from __future__ import annotations

import os
import re
import time
from typing import Any

import click

from hirsel.cli.lifecycle import bring_down, bring_up, node_flags, own_home
from hirsel.cli.options import given, node_options, pool_option, reporting, the_pool
from hirsel.cli.printing import say, show_json, show_lines, show_outcome
from hirsel.client.endpoints import read_membership
from hirsel.client.leasing import path_word
from hirsel.config.files import read_text
from hirsel.home.records import saved_flags
from hirsel.model.errors import BadRequest
from hirsel.model.text import counted, quoted
from hirsel.model.times import for_the_pool, format_time, in_own_zone
from hirsel.trust.invitation import Invitation, parse_invitation


@click.command()
@click.option("--expires", metavar="DURATION", help="How long it can be used. [default: 1h]")
@click.option(
    "--address", metavar="HOST[:PORT]", help="Where others reach the controller, if not as it listens."
)
@click.option("--revoke", is_flag=True, help="Make every open invitation void instead.")
@reporting
def invite(expires: str | None, address: str | None, revoke: bool, as_json: bool) -> None:
    """Print a word with which machines can join.

    Whoever holds it can join, and then run jobs on every node. It serves any number of machines.
    """
    path = "/v1/invitations" + "/revoke" * revoke
    answer = the_pool().request("POST", path, {"expires": expires, "address": address})
    if as_json:
        show_json(answer)
    elif revoke:
        say(f"revoked {counted(answer['revoked'], 'invitation')}")
    else:
        show_lines([answer["invitation"]])
        if answer["loopback"]:
            say(
                f"warning: the pool listens only on loopback ({answer['addresses'][0]}), so no other machine "
                "can reach it\nGive --listen an address on the network, or 0.0.0.0."
            )
        if os.isatty(1):
            until = time.strftime("%Y-%m-%d %H:%M", time.localtime(answer["expires_at"]))
            say(f"until {until}, run `hirsel join` with this word on each machine")


@click.command()
@click.argument("words", metavar="[INVITATION]", nargs=-1)
@node_options
@reporting
def join(words: tuple[str, ...], foreground: bool, as_json: bool, **options: Any) -> None:
    """Add this machine to a pool.

    INVITATION is the word from `hirsel invite`, a file that holds it, or - for standard input. A machine
    that has joined before needs none: its agent is started again.
    """
    from hirsel.daemon.enrolment import enrol

    pool, flags = the_pool(), node_flags(options)
    home = own_home(pool)
    if not words and not os.path.exists(home.membership) and not os.isatty(0):
        words = ("-",)
    if not words:
        read_membership(home)
    else:
        invitation = _invitation(" ".join(words))  # a shell splits a word that was folded
        if os.path.exists(home.membership):
            flags = saved_flags(home) | flags
        if kept := enrol(home, invitation, flags):
            say(f"the jobs and logs of this home's earlier pool are now in {kept}")
    bring_up(pool, flags, foreground, as_json)


def _invitation(word: str) -> Invitation:
    path = word.removeprefix("@")
    if path == "-" or os.path.exists(path):
        return parse_invitation(read_text(path, 2**16))
    if re.search(r"hirsel[0-9]", word, re.IGNORECASE):
        return parse_invitation(word)
    raise BadRequest(
        f"{quoted(word)} is not an invitation, and there is no such file\n"
        "`hirsel invite` prints one, on any machine of the pool."
    )


@click.command()
@click.option("--force", is_flag=True, help="End the ranks that run here; their jobs are requeued.")
@pool_option
def leave(force: bool) -> None:
    """Stop this node, and forget the pool that it joined."""
    from hirsel.daemon.enrolment import set_aside

    pool = the_pool()
    home = own_home(pool)
    if not os.path.exists(home.membership):
        advice = "\n`hirsel down` stops the pool that was started in this home." * os.path.exists(home.store)
        raise BadRequest(f"this machine has joined no pool in {home.path}, so it has none to leave{advice}")
    bring_down(pool, {"force": force})
    kept = set_aside(home, whole=not os.path.exists(home.store))
    say(f"this machine has left; its logs are in {kept}\n`hirsel node remove` takes it off the list.")


@click.group(no_args_is_help=False)
def node() -> None:
    """Drain, resume or remove a node, or declare it dead."""


def _node_command(verb: str, help: str, outcome: str) -> None:
    @node.command(verb, help=help)
    @click.argument("name")
    @reporting
    def command(name: str, as_json: bool) -> None:
        answer = the_pool().request("POST", f"/v1/nodes/{path_word(name)}/{verb}")
        _show_node(as_json, answer, outcome)


def _show_node(as_json: bool, answer: dict[str, Any], outcome: str) -> None:
    still = f"; it still runs {counted(len(answer['jobs']), 'job')}" if answer["jobs"] else ""
    show_outcome(as_json, answer, f"node {answer['name']} {outcome}{still}")


@node.command()
@click.argument("name")
@click.option("--at", metavar="TIME", help="Have it empty by then, as in 'friday 09:00' or +2h.")
@click.option("--until", metavar="TIME", help="Resume it then. [default: on `hirsel node resume`]")
@click.option("--reason", metavar="TEXT", help="Why. Everyone can see this.")
@reporting
def drain(name: str, at: str | None, until: str | None, reason: str | None, as_json: bool) -> None:
    """Start nothing more on a node. What runs there goes on.

    With --at, the node takes only jobs that will end by then, and the rest are stopped in time and requeued.
    """
    start, end = for_the_pool(at, until, ("--at", "--until"))
    body = given({"at": start, "until": end, "reason": reason})
    answer = the_pool().request("POST", f"/v1/nodes/{path_word(name)}/drain", body)
    if body and "maintenance" not in answer:
        raise BadRequest(
            f"the controller's release is too old to plan, so {answer['name']} is drained now\n"
            f"`hirsel node resume {answer['name']}` undoes that."
        )
    plan = answer.get("maintenance") or {}
    outcome = "takes no new jobs"
    if at is not None and answer["state"] != "draining":
        outcome = f"takes only jobs that will end by {format_time(plan['at'])}"
    if plan.get("until"):
        outcome += f", and resumes at {format_time(plan['until'])}"
    _show_node(as_json, answer, outcome)
    for warning in answer.get("warnings", ()):
        say(f"warning: {in_own_zone(warning)}")


_node_command(
    "resume", "Let a drained node take jobs again, and call off any planned drain.", "takes jobs again"
)
_node_command(
    "dead",
    "Requeue a lost node's jobs at once.\n\nUse it only when the node is off, or its ranks may run twice.",
    "is taken for dead, and its jobs are requeued",
)
_node_command(
    "end-unknown",
    "End the ranks that the store does not know.\n\nAfter a restore, such ranks are left to finish.",
    "is ending the ranks that the store does not know",
)
_node_command(
    "remove", "Take a node out of the pool, so that its certificate no longer works.", "was removed"
)
