"""This module turns `--mail-type` and `--mail-user` into a job's notifications."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from hirsel.model.text import quoted
from hirsel.slurm_commands.errors import UsageError, note

_EVENTS = {
    "NONE": (),
    "BEGIN": ("start",),
    "END": ("end",),
    "FAIL": ("fail",),
    "INVALID_DEPEND": ("fail",),
    "TIME_LIMIT": ("fail",),
    "REQUEUE": ("preempt",),
    "ALL": ("start", "end", "fail", "preempt"),
}
_NO_SUCH_EVENT = ("ARRAY_TASKS", "STAGE_OUT", "TIME_LIMIT_50", "TIME_LIMIT_80", "TIME_LIMIT_90")


def mail_options(options: Mapping[str, str | None], url: str | None, default: object) -> dict[str, Any]:
    """Return `notify` and `notify_on`. `url` is `[slurm]`'s `mail`, and `default` is `[job]`'s `notify`."""
    address = options.get("mail-user")
    if "mail-type" not in options:
        if address:
            note("--mail-user is ignored: no --mail-type says what to tell")
        return {}
    types = list(dict.fromkeys((options["mail-type"] or "").upper().split(",")))
    if not any(each in (*_EVENTS, *_NO_SUCH_EVENT) for each in types):
        raise UsageError(f"Invalid --mail-type specification {quoted(options['mail-type'])}")
    if (
        not (events := sorted({event for each in types for event in _EVENTS.get(each, ())}))
        and "NONE" in types
    ):
        return {"notify": None, "notify_on": None}
    usable = url and (address or "{address}" not in url)
    if not usable and default in (None, "none", ["none"], []):
        advice = "give --mail-user" if url else "set mail under [slurm], or notify under [job], in the config"
        note(f"--mail-type is ignored: there is nowhere to send to; {advice}")
        return {}
    if others := [each for each in types if each not in _EVENTS]:
        note(f"--mail-type={','.join(others)} is ignored: Hirsel tells of no such event")
    if address and "{address}" not in (url or ""):
        note("--mail-user is ignored: the config says where notifications go")
    chosen: dict[str, Any] = {"notify_on": events} if events else {}
    if url and usable and events:
        from urllib.parse import quote

        chosen["notify"] = url.replace("{address}", quote(address or "", safe="@,"))
    return chosen
