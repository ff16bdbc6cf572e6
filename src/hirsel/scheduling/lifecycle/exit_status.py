"""This module decides the outcome of an attempt. One that the pool stopped never counts as succeeded."""

from __future__ import annotations

import re
import signal
from collections.abc import Callable
from typing import Literal, NamedTuple

from hirsel.model.records import Attempt, Exit
from hirsel.model.units import format_size
from hirsel.scheduling.lifecycle.ram_usage import requested_ram

_PEER_LOST = (14, 75)
"""Open MPI aborts a rank with these when a peer dies, at times before that death has been seen."""
_CONNECTION_LOST = re.compile(
    rb"gloo.*Connection (closed|reset) by peer|ncclRemoteError|remote process exited or there was a network"
)
"""PyTorch raises this in a rank whose peer has left the group, which may take longer to exit than it does."""
_EXCEPTION = re.compile(rb"^(\[rank\d+\]: ?)?[\w.]*(Error|Exception)\b", re.MULTILINE)


OutcomeKind = Literal["succeeded", "failed", "stopped", "fault", "cancelled"]


class Outcome(NamedTuple):
    """How an attempt ended, and which rank is to blame."""

    kind: OutcomeKind
    """`failed` is the job's own failure; `stopped` is one that a retry would only repeat."""
    reason: str | None = None
    exit_code: int | None = None
    rank: int | None = None
    planned: bool = False
    refused: bool = False
    """A node could not start its rank."""
    outgrown: bool = False
    """It needs a larger share than `--gpu auto` gave it."""


def is_clean(exit: Exit) -> bool:
    return exit.code == 0 and exit.halt is None and not exit.aborted


def _lost_a_peer(exit: Exit) -> bool:
    return exit.aborted and exit.code in _PEER_LOST


def _cause_of_lost_connection(exits: list[tuple[Exit, int]]) -> tuple[Exit, int] | None:
    """Return a rank that failed of something else: by itself, or else with an exception before its stop."""
    others = [(exit, at) for exit, at in exits if not _CONNECTION_LOST.search(exit.last_lines)]
    raised = (
        x for x in others if x[0].halt and x[0].halt.cause == "peer" and _EXCEPTION.search(x[0].last_lines)
    )
    return next((x for x in others if not x[0].halt), None) or next(raised, None)


def judge(attempt: Attempt, name_of: Callable[[str], str]) -> Outcome:
    exits = [
        (rank.exit, at) for at, rank in enumerate(attempt.ranks) if rank.exit and not is_clean(rank.exit)
    ]
    if not exits and attempt.progress and attempt.progress.stopped:
        return Outcome("failed", "it stopped on SIGTERM before its last step", 128 + signal.SIGTERM, 0)
    if not exits:
        return Outcome("succeeded", exit_code=0)
    exits.sort(key=lambda pair: (_lost_a_peer(pair[0]), pair[0].at))
    # The peers of a lost rank fail too, and are often heard of first.
    for exit, at in exits:
        if exit.halt and exit.halt.cause == "fault":
            return Outcome("fault", exit.halt.reason, exit.code, at, exit.halt.planned)
    if attempt.halt and attempt.halt.cause == "fault":
        return Outcome("fault", attempt.halt.reason, planned=attempt.halt.planned)
    own = [(exit, at) for exit, at in exits if not exit.halt or exit.halt.cause != "peer"]
    exit, at = (own or exits)[0]
    if _lost_a_peer(exit):  # the peer may still have been exiting when it was told to stop
        crashed = ((e, at) for e, at in exits if e.code and e.signal not in (signal.SIGTERM, signal.SIGKILL))
        exit, at = next(crashed, (exit, at))
    elif not exit.halt and _CONNECTION_LOST.search(exit.last_lines):
        code, witness = exit.code, at
        exit, at = _cause_of_lost_connection(exits) or (exit, at)
        if exit.halt:  # so its own status is only that of being stopped
            first = f"rank {at} on {name_of(attempt.ranks[at].place.node)} failed first"
            then = f"rank {witness} then lost its connection"
            return Outcome("failed", f"{first}: it raised an exception, and {then}", code, at)
    if aborted := (exit.halt and exit.halt.aborted) or (exit.aborted and not exit.halt and (at, exit.code)):
        at, code = aborted
        if not code:
            return Outcome("succeeded", exit_code=0)
        node = name_of(attempt.ranks[at].place.node)
        return Outcome("failed", f"rank {at} on {node} called MPI_Abort with code {code}", code, at)
    if exit.halt and exit.halt.cause != "peer":
        code = next((other.code for other, _ in exits if other.code), exit.code)
        if exit.halt.cause == "stall":
            return Outcome("failed", exit.halt.reason, code)
        return Outcome("cancelled" if exit.halt.cause == "cancel" else "stopped", exit.halt.reason, code)
    node = name_of(attempt.ranks[at].place.node)
    who = f"rank {at} " if len(attempt.ranks) > 1 and not attempt.ranks[-1].vacant else ""
    if exit.problem:
        return Outcome(
            "stopped", f"{who}could not start on {node}: {exit.problem}", exit.code, at, refused=True
        )
    where = f"rank {at} on {node} failed first: it " if who else ""
    if exit.oom_kills:
        kind: OutcomeKind = "stopped" if exit.at_memory_max else "failed"
        return Outcome(kind, where + _out_of_memory(exit, requested_ram(attempt, at), node), exit.code, at)
    return Outcome("failed", where + _ending(exit), exit.code, at)


def _out_of_memory(exit: Exit, requested: int, node: str) -> str:
    killed = "was killed by the kernel"
    if exit.code != 128 + signal.SIGKILL:
        killed = f"{_ending(exit)} after the kernel killed one of its processes"
    cause = "it was out of memory at its --mem" if exit.at_memory_max else f"node {node} ran out of memory"
    peak = f"its peak was {format_size(exit.peak_ram_bytes)}, and " if exit.peak_ram_bytes else ""
    asked = f"asked for {format_size(requested)} of RAM" if requested else "has no --mem"
    return f"{killed}, because {cause}: {peak}it {asked}"


def _ending(exit: Exit) -> str:
    if exit.signal is None:
        return f"exited with status {exit.code}"
    names = {member.value: member.name for member in signal.Signals}
    hint = ", as happens when a machine runs out of RAM" if exit.signal == signal.SIGKILL else ""
    return f"was killed by {names.get(exit.signal, f'signal {exit.signal}')}{hint}"
