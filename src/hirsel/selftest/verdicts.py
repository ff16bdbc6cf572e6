"""These functions judge what jobs and the monitor reported. They do no I/O.

Each `judge_` function returns the text of a check that passed, or raises `CheckFailed` or `CheckSkipped`.
"""

from __future__ import annotations

import re

from hirsel.model.text import counted
from hirsel.model.units import format_apart, format_size
from hirsel.selftest.results import CheckFailed, CheckSkipped, View


def judge_identity(lease: View, seen: View, count: int) -> str:
    """Compare the device that CUDA gave a rank with its lease. Its whole job was leased `count` devices."""
    variable = f"CUDA_VISIBLE_DEVICES={seen['visible']}"
    if seen["uuid"] is None:
        raise CheckSkipped("this libcuda has no cuDeviceGetUuid, so it cannot say which card a job has")
    # For a MIG instance, drivers before R470 give only its card's UUID, and NVML's name for it holds that.
    by_card = lease["kind"] == "mig" and (not seen["mig_aware"] or "/" in lease["uuid"])
    accepted = [lease["uuid"], lease["card_uuid"]] if by_card else [lease["uuid"]]
    matched = next((uuid for uuid in accepted if _bare(uuid) == seen["uuid"]), None)
    if matched is None:
        raise CheckFailed(
            f"the job was leased {lease['uuid']}, but with {variable} CUDA gave it {seen['uuid']}"
        )
    if seen["count"] not in (None, count):
        raise CheckFailed(
            f"the job was leased {counted(count, 'card')}, but with {variable} CUDA shows {seen['count']}"
        )
    if matched != lease["uuid"]:
        return f"CUDA gave the job an instance of {matched}, as leased; this driver cannot say which one"
    return f"CUDA gave the job {matched}, which it was leased"


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")


def attributed_bytes(card: View, job: str) -> int:
    """Return how much of the card's memory the monitor counts as this job's."""
    return sum(process["memory_bytes"] or 0 for process in card["processes"] if process["job"] == job)


def why_unattributed(card: View, job: str, pid: int) -> str:
    """Say what the monitor shows in place of a job's process and its memory."""
    if any(process["job"] == job for process in card["processes"]):
        seen = f"lists the job's process {pid} with no memory, as happens in containers and under WSL2"
    elif any(process["pid"] == pid for process in card["processes"]):
        seen = f"lists the process {pid}, but Hirsel does not count it as the job's"
    elif others := [str(process["pid"]) for process in card["processes"] if process["job"] is None]:
        seen = f"does not list the job's process {pid}, only {', '.join(others)}, as happens in containers"
    else:
        seen = f"does not list the job's process {pid}"
    return f"the monitor {seen}, so shares are not enforced on this card"


def judge_context(context_bytes: int, allowance_bytes: int) -> str:
    """Compare a CUDA context with the part of a share that Hirsel keeps outside the frameworks' caps."""
    context, allowance = format_apart(context_bytes, allowance_bytes)
    if context_bytes > allowance_bytes:
        raise CheckFailed(
            f"a CUDA context takes {context}, but Hirsel allows {allowance} for it, "
            "so a job that fills its memory cap goes over its share"
        )
    return (
        f"a CUDA context takes {format_size(context_bytes)}, and Hirsel allows {format_size(allowance_bytes)}"
    )


def overrun_notice(job: View) -> str | None:
    """Return the watchdog's reason for stopping the job, or else its warning, if it has given either."""
    texts = [job["reason"] or "", *job["warnings"]]
    return next((text for text in texts if re.search(r"over its .*share", text)), None)


def judge_resume(saved: View, resumed: View) -> str:
    """Compare the state that a job saved with the state that its next attempt began with."""
    if resumed["steps"] != saved["steps"]:
        raise CheckFailed(f"the job saved step {saved['steps']}, but resumed from step {resumed['steps']}")
    if resumed["digest"] != saved["digest"]:
        raise CheckFailed(f"the job resumed from step {resumed['steps']} with other values than it had saved")
    return f"a job that crashed resumed from step {resumed['steps']}, with the values that it had saved"
