"""This module finds out whether the processes that a driver lists can be traced to this machine's own."""

from __future__ import annotations

import os

from msgspec.structs import replace

from hirsel.model.gpus.cards import NOT_ENFORCED, Card, Finding, Survey, shares_subject

_FIRST_PID_NAMESPACE = 0xEFFFFFFC
_ADVICE = "Jobs still get their caps, but none is stopped for an overrun."
_CONTAINER_ADVICE = "In a container, share the host's pids, as with `docker run --pid host`."


class Visibility:
    """This class adds findings on processes that cannot be traced to each survey, for `hirsel doctor`."""

    def __init__(self) -> None:
        self._local: set[int] = set()
        """These listed pids have been found here. One that has since exited is still known to be local."""

    def annotate(self, survey: Survey) -> Survey:
        pids = {process.pid for card in survey.cards for process in card.processes}
        self._local = {pid for pid in pids if pid in self._local or _is_local(pid)}
        cards = tuple(map(_as_seen_from_container, survey.cards)) if in_container() else survey.cards
        found = (_finding(card, self._local) for card in cards if card.healthy and card.undivided)
        return Survey(cards, (*survey.findings, *filter(None, found)))


def in_container() -> bool:
    """Say whether this process reaches Linux's NVIDIA driver from a pid namespace of its own."""
    return os.path.exists("/dev/nvidiactl") and os.stat("/proc/self/ns/pid").st_ino != _FIRST_PID_NAMESPACE


def is_namesake(pid: int) -> bool:
    """Say whether a local process only shares its number with a listed one.

    In a container the driver may give the host's pids, and one of ours may have the same number.
    """
    if not in_container():
        return False
    folder = f"/proc/{pid}/fd"
    return not any(os.path.realpath(f"{folder}/{fd}").startswith("/dev/nvidia") for fd in os.listdir(folder))


def _is_local(pid: int) -> bool:
    try:
        os.getpgid(pid)  # unlike /proc, this answers for every user's processes
        return pid > 0 and not is_namesake(pid)
    except PermissionError:
        return True
    except (OSError, OverflowError):
        return False


def _as_seen_from_container(card: Card) -> Card:
    whole_list = card.process_list == "complete" and not card.simulated
    return replace(card, process_list="partial") if whole_list else card


def _finding(card: Card, local: set[int]) -> Finding | None:
    subject = shares_subject(card)
    if card.process_list == "none":
        return Finding("warning", subject, f"{NOT_ENFORCED}: the driver lists no processes", _ADVICE)
    if any(each.pid not in local and not each.graphics for each in card.processes):
        text = f"{NOT_ENFORCED}: the driver lists pids that do not exist here"
        return Finding("warning", subject, text, f"{_ADVICE} {_CONTAINER_ADVICE}")
    if any(each.memory_bytes is None for each in card.processes):
        return Finding("warning", subject, f"{NOT_ENFORCED}: the driver gives no size for a process", _ADVICE)
    if card.process_list == "partial":
        text = "this node is in a container, where the driver may hide processes or give the host's pids"
        return Finding("note", subject, text, f"A job is warned if that affects it. {_CONTAINER_ADVICE}")
    return None
