"""These findings say that a node is away, or what a restore or a lost store has left to be decided."""

from __future__ import annotations

from collections.abc import Iterator

from hirsel.controller.controller import Controller
from hirsel.controller.store.backup_folder import BackupFolder
from hirsel.model.dates import format_time
from hirsel.model.gpus.cards import Finding
from hirsel.model.jobs.folders import job_folder
from hirsel.model.text import counted, first_of
from hirsel.scheduling.resources.ledger import NodeLedger

_LOSS_SHOWN_FOR = 7 * 86400.0


def no_answer(node: NodeLedger) -> str:
    since = f", and has not since {format_time(node.left_at, zone=True)}" if node.left_at else ""
    return f"it does not answer{since}"


def unknown_ranks(node: NodeLedger) -> str | None:
    """Say what the node runs that the store does not know, worded to follow the node's name."""
    attempts = node.unknown_running()
    if not attempts or node.keeper is None:
        return None
    names = [
        f"{'job ' * bool(each.order)}{each.name}" + "".join(f" (pid {x.pid})" for x in each.running[:1])
        for each in attempts
    ]
    return f"runs ranks that the store does not know, of {first_of(names)}; they are left to finish"


def recovery_findings(controller: Controller) -> Iterator[tuple[str | None, Finding]]:
    if controller.store.number("lost_at") > controller.clock.now() - _LOSS_SHOWN_FOR:
        text = "it was found deleted, emptied or replaced by an older copy, so it lacks some jobs"
        pinned = [x.path for x in BackupFolder(controller.home.backups).backups() if x.kind == "before-loss"]
        advice = (
            f"To go back to the last backup before that, `hirsel restore {pinned[-1]}`." if pinned else None
        )
        yield None, Finding("warning", "store", text, advice)
    if held := sorted(id for id, entry in controller.view.jobs.items() if entry.job.restored):
        text = f"it holds {counted(len(held), 'job')} from before the store was restored ({first_of(held)})"
        advice = "Once every node is up, cancel those that must not run, and then `hirsel resume --restored`."
        yield None, Finding("warning", "queue", text, advice)
    if controller.backup_problem:
        yield None, Finding("warning", "backups", controller.backup_problem)
    for node in controller.view.members():
        if ranks := unknown_ranks(node):
            orders = (each.order for each in node.unknown_running() if each.order)
            folders = list(dict.fromkeys(job_folder(order.job, order.tag) for order in orders))
            advice = f"The folders of their logs and checkpoints are named {first_of(folders)}. " * bool(
                folders
            )
            advice += f"`hirsel node end-unknown {node.name}` ends them."
            yield node.name, Finding("warning", "unknown ranks", f"it {ranks}", advice)
