"""This module holds the driver that runs a rank as plain processes of the host."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from signal import SIGKILL

from hirsel.node.keeper import processes
from hirsel.node.keeper.batch import pid_variable
from hirsel.node.keeper.cgroups import Cgroup, cgroup_of, delegated_cgroup
from hirsel.node.keeper.conditions import conditions_for
from hirsel.node.keeper.driver import Execution
from hirsel.node.keeper.joining import Joiner, start_joiner
from hirsel.node.keeper.processes import Process
from hirsel.node.keeper.programs import find_program, run_program
from hirsel.node.keeper.rank import Leader, Rank
from hirsel.node.keeper.strangers import Strangers
from hirsel.node.launch.protocol import clock


class ProcessDriver:
    """This driver gives each rank a session, a mark and, where it can, a cgroup, and finds it by them."""

    find = staticmethod(find_program)

    def __init__(self, tree: str | None = None) -> None:
        """`tree` is the keeper's cgroup tree. Without one, a delegated cgroup still serves to hold ranks."""
        self._cgroups, self._own_cgroup = tree or delegated_cgroup(), cgroup_of("self") or ""
        self._start_times, self._strangers = processes.StartTimes(), Strangers()

    def start(self, execution: Execution) -> Leader:
        program, argv, command, setup, redirections, cores, mark = execution
        cgroup = Cgroup(f"{self._cgroups}/hirsel-{mark:x}") if self._cgroups else None
        conditions, before = conditions_for(command.limits, command.niceness), self._start_times.now()
        entered = cgroup.entered(self._own_cgroup) if cgroup else contextlib.nullcontext()
        try:
            with processes.marked(mark), processes.pinned(cores), entered:
                pid = run_program(program, argv, setup.env, redirections, conditions, pid_variable(command))
        except BaseException:
            if cgroup:
                cgroup.remove()
            raise
        if cgroup and cgroup.controlled:  # only now, or a small limit could kill the keeper
            cgroup.limit(setup.millicpus, setup.memory_max)
        return Leader(pid, self._start_times.of(pid, before), mark, cgroup)

    def join(self, rank: Rank, joiner: Joiner, running: Sequence[Rank]) -> int:
        with processes.marked(rank.leader.mark), processes.pinned(rank.cores):
            return start_joiner(joiner, rank.leader.cgroup)

    def processes(self, ranks: Sequence[Rank], running: Sequence[Rank]) -> dict[Rank, set[int]]:
        found: dict[Rank, set[int]] = {rank: set() for rank in ranks}
        if doubtful := [rank for rank in ranks if not _surely_left_nothing(rank, running)]:
            owners, roots = _Owners(running), dict[Rank | None, list[int]]()
            # A leader that has not been reaped is known to be the keeper's child, so it need not be read.
            children = self._strangers.read_others(skip=owners.leaders)
            for pid, leader in owners.leaders.items():
                roots[leader] = [pid]
            for child in children.get(os.getpid(), ()):
                roots.setdefault(owners.of(child), []).append(child.pid)
            for rank in doubtful:
                found[rank] = processes.with_descendants(roots.get(rank, ()), children)
                found[rank].update(rank.leader.cgroup.members() if rank.leader.cgroup else ())
        return found

    def identify(self, pids: Sequence[int], running: Sequence[Rank]) -> dict[int, tuple[int, int]]:
        own, owners, answer = os.getpid(), _Owners(running), {}
        for pid in pids:
            found = processes.process(pid)
            while found and found.parent not in (own, 0):
                found = processes.process(found.parent)
            if found and found.parent == own and (rank := owners.of(found)):
                answer[pid] = rank.key
        return answer

    def signal(self, rank: Rank, pids: set[int], number: int) -> None:
        # The first process goes first, so that it hears of the signal before it sees a child die.
        processes.send_signal(sorted(pids, key=rank.leader.pid.__ne__), number)
        if number == SIGKILL and rank.leader.cgroup:
            rank.leader.cgroup.kill()

    def release(self, rank: Rank) -> None:
        if rank.leader.cgroup:
            rank.leader.cgroup.remove()


class _Owners:
    """This index tells which running rank a child of the keeper belongs to."""

    def __init__(self, running: Sequence[Rank]) -> None:
        self.leaders = {rank.leader.pid: rank for rank in running if rank.status is None}
        self._running = running
        self._by_mark: dict[int, Rank | None] = {rank.leader.mark: rank for rank in running}
        self._by_mark[processes.NOBODYS_MARK] = None
        if running:  # the keeper's own helpers have the base of all marks
            self._by_mark[running[0].leader.mark >> 32 << 32] = None

    def of(self, child: Process) -> Rank | None:
        if child.pid in self.leaders:
            return self.leaders[child.pid]
        for mark in processes.marks_of(child.pid):
            if mark in self._by_mark:
                return self._by_mark[mark]
        for rank in self._running:
            cgroup = rank.leader.cgroup
            if rank.leader.pid == child.session or (cgroup and child.pid in cgroup.members()):
                return rank
        # It shed every mark, so it goes with the last of the ranks that it could have come from.
        older = [rank for rank in self._running if rank.leader.birth <= child.birth]
        return older[0] if len(older) == 1 else None


def _surely_left_nothing(rank: Rank, running: Sequence[Rank]) -> bool:
    """Answer quickly for a short task that has exited, from the few processes born during its life."""
    if not rank.status or clock() - rank.began > 1 or (born := processes.pids_since(rank.leader.pid)) is None:
        return False
    own, leaders = os.getpid(), {other.leader.pid for other in running}
    unknown = [pid for pid in born if pid not in leaders]
    if any((found := processes.process(pid)) and found.parent == own for pid in unknown):
        return False
    # One that forked and exited just now has left a child beyond the range.
    return not unknown or processes.newest_pid() < born.stop
