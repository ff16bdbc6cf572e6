"""These views show the disks that have run short, and what holds their space."""

from __future__ import annotations

from collections.abc import Iterator

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.model.disk_use import PRUNE_ADVICE, ShortDisk
from hirsel.model.gpus.cards import Finding
from hirsel.model.revisions import OUTPUT_REVISION
from hirsel.scheduling.resources.ledger import NodeLedger


def disk_views(node: NodeLedger) -> list[View]:
    return [
        {
            "path": disk.path,
            "size_bytes": disk.size,
            "free_bytes": disk.free,
            "full": disk.problem is not None,
            "text": str(disk),
            "holders": [
                {"job": str(each.job), "kind": each.kind, "user": each.user, "bytes": each.size}
                for each in disk.holders
            ],
            "users": disk.users,
            "other_bytes": disk.other_size,
        }
        for disk in node.short_disks
    ]


def disk_findings(controller: Controller, node: NodeLedger) -> Iterator[Finding]:
    for disk in node.short_disks:
        advice = _advice(controller, disk)
        yield Finding("error" if disk.problem else "warning", "logs", str(disk), advice)
    if node.disk_problem and not any(disk.problem for disk in node.short_disks):
        yield Finding("error", "logs", node.disk_problem, f"Mend that, or free some room: {PRUNE_ADVICE}.")
    info = node.record.info
    if info.max_log and any(revision < OUTPUT_REVISION for revision in info.older_keepers.values()):
        text = "max_log does not hold yet, because a keeper of an earlier release still has jobs"
        yield Finding("warning", "logs", text, "It is replaced once it has none.")


def full_disk_refusal(controller: Controller, problem: str) -> str:
    """Say why the controller takes no job, what holds its disk, and how to clear that."""
    node = controller.view.nodes.get(controller.own_node)
    disk = next((disk for disk in node.short_disks if disk.problem), None) if node else None
    holders = disk.holders_text() if disk else ""
    return f"no new job can be taken, as {problem}{holders}; to free some room, {PRUNE_ADVICE}"


def _advice(controller: Controller, disk: ShortDisk) -> str:
    """Say how to be rid of the largest holder."""
    if not disk.holders or (disk.other_size or 0) > 10 * (disk.jobs_size or 0):
        return f"Little of that is Hirsel's, so delete other files there. Besides, {PRUNE_ADVICE}."
    holder = disk.holders[0]
    job, command = (
        holder.job,
        f"hirsel prune {holder.job}" + " --checkpoints" * (holder.kind == "checkpoints"),
    )
    if job in controller.view.jobs:
        return f"Job {job} has not ended. After `hirsel cancel {job}`, `{command}` deletes its {holder.kind}."
    if controller.store.job(job) and controller.store.command(job).tag == holder.tag:
        return f"`{command}` deletes job {job} and its {holder.kind}."
    if holder.kind == "checkpoints":
        return f"Job {job} is gone, so `hirsel prune --checkpoints` deletes its checkpoints."
    return f"The pool no longer knows job {job}, so delete its folder under {disk.path} yourself."
