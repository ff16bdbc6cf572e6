"""This module joins a step's tasks into an MPI world, as `worlds` does for the ranks of an attempt."""

from __future__ import annotations

import math

from msgspec.structs import replace

from hirsel.model import messages as m
from hirsel.model.channels import Execute
from hirsel.node.keeper.joining import StillStarting
from hirsel.node.keeper.mpi.worlds import (
    DVM_DIED,
    NO_PLACEHOLDERS,
    POLL_INTERVAL,
    Unwired,
    Worlds,
)
from hirsel.node.launch.protocol import RankSetup, clock


class StepWorld:
    """This is one node's part of a step's `MPI_COMM_WORLD`. It claims the placeholders that wait for it."""

    def __init__(self, worlds: Worlds, start: m.Start, go: m.Go, request: Execute) -> None:
        assert go.wiring is not None
        self.go = go
        self.abort_status: int | None = None
        """A task has called `MPI_Abort` through PMI, and waits to be ended with this status."""
        self._worlds, self._secret, self._first = worlds, go.wiring.secret, request.first_mpi_rank
        keys = [(self._secret, self._first + local) for local in range(len(request.processes))]
        if go.wiring.dvm not in worlds.daemons.running:
            raise Unwired(DVM_DIED)
        if not all(key in worlds.unclaimed for key in keys):
            raise StillStarting(NO_PLACEHOLDERS)
        self._world = worlds.new_world(
            replace(start, node_rank=self._first, node_count=len(go.ranks_by_node))
        )
        self._world.go = go
        self._world.placeholders = {key: worlds.unclaimed.pop(key)[0] for key in keys}
        self._closed = False
        worlds.of_steps.append(self._world)

    @property
    def look_at(self) -> float:
        return math.inf if self._closed else self._world.look_at

    def wire(self, envs: list[dict[bytes, bytes]]) -> None:
        """Add to each task's variables those that lead it to the others."""
        if pmi := self._world.pmi:
            self.go.pmi_port = pmi.port
            pmi.open(self._secret, self.go.ranks_by_node, self._on_abort, self._world.break_up)
        setups = {self._first + local: RankSetup(env) for local, env in enumerate(envs)}
        try:
            self._worlds.add_variables(self._world, self.go, self._secret, setups)
        except BaseException:
            self.close()
            raise
        self._world.look_at = clock() + POLL_INTERVAL

    def task_ended(self, local: int, wait_status: int) -> None:
        """Let the DVM see a clean exit. After any other, `srun` stops the step."""
        if not wait_status:
            self._world.note_clean_exit(self._first + local)

    def has_just_broken(self) -> bool:
        """Say whether the tasks must now be killed, since one has left the others to wait for ever."""
        return not self._closed and self._world.has_just_broken()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._worlds.of_steps.remove(self._world)
            self._worlds.close(self._world)

    def _on_abort(self, rank: int, code: int) -> None:
        self.abort_status, self._world.broken, self._world.look_at = code, True, 0.0
