"""These are the fields that `sacct` can print."""

from __future__ import annotations

from typing import Any, NamedTuple

from hirsel.slurm_commands.reports.table import Value
from hirsel.slurm_commands.reports.text import account_of, cpu_time, duration, timestamp
from hirsel.slurm_commands.reports.values import exit_pair
from hirsel.slurm_commands.site import CLUSTER_NAME


class AccountingField(NamedTuple):
    """One field of `sacct`."""

    name: str
    width: int
    """It is below 0 for a field that is justified to the left."""
    value: Value | None
    """It is `None` for something that the pool does not measure."""
    on_steps: bool = True
    """It is printed in the rows of steps too."""


class Bytes(int):
    """This is a size, which `sacct` writes in the unit that was asked for, and else in at least `least`."""

    least = "M"


class MeasuredBytes(Bytes):
    least = "K"


def _worst_step(steps: list[dict[str, Any]] | None) -> str:
    """As in Slurm, a step that was cancelled does not count."""
    counted = [step for step in steps or () if step["state"] != "cancelled"]
    worst = max(counted or [{}], key=lambda step: step.get("exit_code") or 0)
    return exit_pair(worst.get("exit_code"), worst.get("signal"))


def _by_name(tres: str) -> str:
    return ",".join(sorted(tres.split(",")))


def _peak(peak_ram_bytes: int | None, step: str | None) -> MeasuredBytes | str:
    return MeasuredBytes(peak_ram_bytes) if peak_ram_bytes and step else ""


def _total_cpu(cpu_seconds: float | None, step: str | None) -> str:
    """The pool measures a job as a whole, so nothing is known of one step of `srun`."""
    return cpu_time(cpu_seconds) if step in (None, "batch") else ""


def _start(started_at: float | None, state: str) -> str:
    return timestamp(started_at, "Unknown" if state == "queued" else "None")


_F = AccountingField
_UNMEASURED = {
    10: "AveCPU AveCPUFreq AvePages AveRSS AveVMSize MaxVMSize MinCPU MinCPUNode MinCPUTask MaxRSSNode "
    "MaxRSSTask SystemCPU UserCPU ReqCPUFreq DBIndex ResvCPU ResvCPURAW WCKeyID",
    6: "QOSRAW",
    7: "AssocID",
    8: "MaxPages ReservationId",
    9: "Layout",
    12: "MaxDiskRead MaxDiskWrite MaxPagesNode McsLabel",
    13: "ReqCPUFreqMin ReqCPUFreqMax ReqCPUFreqGov",
    14: "AveDiskRead AveDiskWrite ConsumedEnergy MaxPagesTask MaxVMSizeNode MaxVMSizeTask TRESUsageInAve "
    "TRESUsageInMax TRESUsageInMin TRESUsageInTot",
    15: "AdminComment MaxDiskReadNode MaxDiskReadTask SystemComment TRESUsageOutAve TRESUsageOutMax "
    "TRESUsageOutMin TRESUsageOutTot",
    16: "BlockID MaxDiskWriteNode MaxDiskWriteTask",
    17: "ConsumedEnergyRaw",
    18: "TRESUsageInMaxNode TRESUsageInMaxTask TRESUsageInMinNode TRESUsageInMinTask",
    19: "Container Flags TRESUsageOutMaxNode TRESUsageOutMaxTask TRESUsageOutMinNode TRESUsageOutMinTask",
}
FIELDS = (
    _F("Account", 10, lambda slurm_account: slurm_account or ""),
    _F("AllocCPUS", 10, "cpu_count"),
    _F("AllocNodes", 10, "node_count"),
    _F("AllocTRES", 10, lambda allocated_tres: _by_name(allocated_tres)),
    _F("Cluster", 10, lambda: CLUSTER_NAME),
    _F("Comment", 14, lambda slurm_comment: slurm_comment or "", False),
    _F("Constraints", 19, lambda slurm_constraint: slurm_constraint or "", False),
    _F("CPUTime", 10, lambda cpu_count, elapsed: duration(cpu_count * elapsed)),
    _F("CPUTimeRAW", 10, lambda cpu_count, elapsed: cpu_count * elapsed),
    _F("DerivedExitCode", 15, _worst_step, False),
    _F("Elapsed", 10, lambda elapsed: duration(elapsed)),
    _F("ElapsedRaw", 10, "elapsed"),
    _F("Eligible", 19, lambda eligible_time: timestamp(eligible_time)),
    _F("End", 19, lambda ended_at: timestamp(ended_at)),
    _F("ExitCode", 8, "recorded_exit_pair"),
    _F("GID", 6, lambda user: account_of(user)[2], False),
    _F("Group", 9, lambda user: account_of(user)[1], False),
    _F("JobID", -12, "step_id"),
    _F("JobIDRaw", -12, "raw_id"),
    _F("JobName", 10, "name"),
    _F("MaxRSS", 10, _peak),
    _F("NCPUS", 10, "cpu_count"),
    _F("NNodes", 8, "node_count"),
    _F("NodeList", 15, lambda node_list: node_list or "None assigned"),
    _F("NTasks", 8, lambda task_count, step: task_count if step else ""),
    _F("Partition", 10, "partition", False),
    _F("Planned", 10, lambda time_waited: duration(time_waited), False),
    _F("Priority", 10, "queue_priority", False),
    _F("QOS", 10, lambda slurm_qos: slurm_qos or "normal", False),
    _F("Reason", 22, "reason_code", False),
    _F("ReqCPUS", 8, lambda requested_cpus, cpu_count, step: cpu_count if step else requested_cpus),
    _F("ReqMem", 10, lambda requested_memory: Bytes(requested_memory), False),
    _F("ReqNodes", 8, lambda nodes, node_count, step: node_count if step else nodes or 1),
    _F("ReqTRES", 10, lambda requested_tres: _by_name(requested_tres), False),
    _F("Reservation", 20, lambda reservation: reservation or "", False),
    _F("Reserved", 10, lambda time_waited: duration(time_waited), False),
    _F("Restarts", 8, "restarts", False),
    _F("Start", 19, _start),
    _F("State", 10, "state_and_canceller"),
    _F("StdErr", 20, "stderr_path", False),
    _F("StdIn", 20, "stdin_path", False),
    _F("StdOut", 20, "stdout_path", False),
    _F("Submit", 19, lambda submitted_at: timestamp(submitted_at)),
    _F("SubmitLine", 20, None),
    _F("Suspended", 10, lambda: duration(0)),
    _F("Timelimit", 10, lambda time: duration(time), False),
    _F("TimelimitRaw", 10, lambda time: "UNLIMITED" if time is None else int(-(-time // 60)), False),
    _F("TotalCPU", 10, _total_cpu),
    _F("UID", 6, lambda user: account_of(user)[0], False),
    _F("User", 9, "user", False),
    _F("WCKey", 10, lambda slurm_wckey: slurm_wckey or "", False),
    _F("WorkDir", 20, "work_dir", False),
    *(_F(name, width, None) for width, names in _UNMEASURED.items() for name in names.split()),
)
