"""This module carries out one order that touches jobs' files, with the rights of the calling process."""

from __future__ import annotations

from hirsel.home import logs
from hirsel.home.disk_use import delete_checkpoints, list_folders, short_disk
from hirsel.home.layout import Home
from hirsel.home.log_cutting import cut_from
from hirsel.model import messages as m
from hirsel.model.jobs.folders import job_folder
from hirsel.node.files.preparation import PrepareCommand, Prepared, UnpackPart, prepare
from hirsel.snapshots import trees


class CutLogs(m.Message, tag="CutLogs"):
    """If their disk is short, cut one user's logs of this size or more."""

    size: int | None


class LogsCut(m.Message, tag="LogsCut"):
    largest: int
    """This is the size of the largest log that could still be cut, or 0 if the disk is not short."""


FileOrder = m.FileOrder | CutLogs | PrepareCommand | UnpackPart
Answer = m.LogsRead | m.Shards | m.Folders | m.TreeTold | LogsCut | Prepared | None


def carry_out(home: Home, order: FileOrder) -> Answer:
    if isinstance(order, m.ReadLogs):
        return m.LogsRead(order.call, logs.read_logs(home.logs, order))
    if isinstance(order, m.ReleaseLogs):
        logs.release_logs(home.logs, order)
        return m.LogsRead(order.call, [])
    if isinstance(order, m.AskShards):
        from hirsel.node.files import checkpoints  # it loads NumPy, which most agents never need

        return checkpoints.serve(home.checkpoints, order)
    if isinstance(order, m.ListFolders):
        return m.Folders(order.call, list_folders(home, order.measure))
    if isinstance(order, m.DeleteCheckpoints):
        return m.Folders(order.call, *delete_checkpoints(home, order.folders))
    if isinstance(order, CutLogs):
        return LogsCut(_cut_while_short(home, order.size))
    if isinstance(order, m.AskTree):
        return m.TreeTold(
            order.call, trees.serve(home.trees, job_folder(order.job, order.tag), order.request)
        )
    if isinstance(order, PrepareCommand | UnpackPart):
        return prepare(home, order)
    logs.forget_logs(home.logs, order.jobs)
    trees.forget_trees(home.trees, order.jobs)
    return None


def _cut_while_short(home: Home, size: int | None) -> int:
    try:
        return cut_from(home.logs, size) if short_disk(home.logs) else 0
    except OSError:
        return 0
