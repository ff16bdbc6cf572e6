"""This module joins the ranks of an `--mpi` attempt into one world, and stops them when that world breaks.

Each rank is started with the variables of a placeholder that the DVM started in its stead.
"""

from __future__ import annotations

import math
import shutil
import signal
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from hirsel.dvm.wiring import DESERTED, rank_defaults, wiring_of
from hirsel.model import messages as m
from hirsel.model.mpi import NEVER_JOINED, OF_A_STEP
from hirsel.model.records import StopRequest
from hirsel.node.keeper import processes
from hirsel.node.keeper.mpi.daemons import Daemons, Scratch
from hirsel.node.keeper.mpi.pmi_host import PmiHost
from hirsel.node.keeper.mpi.relay import Relay
from hirsel.node.keeper.poller import Poller
from hirsel.node.keeper.processes import Process
from hirsel.node.keeper.rank import Rank
from hirsel.node.keeper.supervisor import Supervisor
from hirsel.node.launch.environment import add_default
from hirsel.node.launch.protocol import Launch, RankSetup, clock

_PLACEHOLDER_TIMEOUT = 30.0
POLL_INTERVAL = 1.0
_SETTLE = 3.0
"""A broken world is stopped after this long, since a DVM also ends placeholders just before it dies."""
DVM_DIED = "the MPI runtime (the DVM) died"
NO_PLACEHOLDERS = "the MPI runtime (the DVM) did not start its placeholders"


class Unwired(Exception):
    """An attempt's ranks cannot be joined into a world, through no fault of the job's."""


@dataclass(slots=True, eq=False)
class World:
    """This is this node's part of the `MPI_COMM_WORLD` of one attempt, or of one step."""

    start: m.Start
    pmi: PmiHost | None
    go: m.Go | None = None
    placeholders: dict[tuple[int, int], Process] = field(default_factory=dict)
    """These are keyed by secret and rank."""
    relays: dict[int, Relay] = field(default_factory=dict)
    shared_memory: str | None = None
    look_at: float = math.inf
    broken: bool = False

    def break_up(self) -> None:
        if not self.broken:
            self.broken, self.look_at = True, clock() + _SETTLE

    def has_just_broken(self) -> bool:
        """Check the placeholders if that is due, and say once that the ranks must now be stopped."""
        if self.look_at > clock():
            return False
        if self.broken:
            self.look_at = math.inf
            return True
        secret = self.go.wiring.secret if self.go and self.go.wiring else None
        own = (found for key, found in self.placeholders.items() if key[0] == secret)
        self.look_at = clock() + POLL_INTERVAL
        if self.relays and not all(map(_is_alive, own)):
            self.break_up()
        return False

    def note_clean_exit(self, rank: int) -> None:
        """End a rank's placeholder, so that the DVM sees the rank exit."""
        self.relays[rank].close()
        for key in [key for key in self.placeholders if key[1] == rank]:
            _end_placeholder(self.placeholders.pop(key))

    @property
    def joined(self) -> bool:
        """Say whether any rank has joined.

        Only the first node can tell that none has, as it holds the PMI port.
        """
        return self.pmi is None or self.pmi.used or any(relay.used for relay in self.relays.values())

    @property
    def initializing_since(self) -> float | None:
        """Say since when a rank has been waiting in `MPI_Init`, if one is."""
        parts: list[Relay | PmiHost] = [*self.relays.values(), *filter(None, [self.pmi])]
        return min(filter(None, (part.initializing_since for part in parts)), default=None)


class Worlds:
    """This class owns the world of each MPI attempt here, and the daemons that wire them."""

    def __init__(
        self, supervisor: Supervisor, poller: Poller, mark_base: int, tell: Callable[[m.DaemonEnded], None]
    ) -> None:
        self.by_ticket: dict[int, World] = {}
        self.of_steps: list[World] = []
        """These are the worlds of the steps that run. Each step's channel opens and closes its own."""
        self.unclaimed: dict[tuple[int, int], tuple[Process, float]] = {}
        """These placeholders wait for a step's tasks. They are keyed by secret and rank, and expire."""
        self._supervisor, self._poller, self._mark, self._tell = supervisor, poller, mark_base, tell
        self._scratch = Scratch(mark_base)
        self.daemons = Daemons(supervisor, poller, self._scratch, mark_base)
        self.daemons.on_placeholder, self.daemons.on_end = self._on_placeholder, self._on_daemon_end

    def open(self, start: m.Start, ticket: int) -> None:
        self.by_ticket[ticket] = self.new_world(start)

    def new_world(self, start: m.Start) -> World:
        first = start.node_rank == 0
        pmi = PmiHost(self._supervisor, self._poller, self._mark, start.node_count > 1) if first else None
        return World(start, pmi)

    def pmi_port(self, ticket: int) -> int | None:
        world = self.by_ticket.get(ticket)
        return world.pmi.port if world and world.pmi else None

    def release(self, go: m.Go) -> None:
        if (world := self.by_ticket.get(go.ticket)) and world.go is None:
            world.go, world.look_at = go, clock() + _PLACEHOLDER_TIMEOUT

    def wire(self, ticket: int, launch: Launch) -> bool:
        """Give the ranks their variables, or return False while their placeholders have yet to come."""
        if (world := self.by_ticket.get(ticket)) is None:
            return True
        go = world.go
        assert go is not None and go.wiring is not None
        if go.wiring.dvm not in self.daemons.running:
            raise Unwired(DVM_DIED)
        if any((go.wiring.secret, rank) not in world.placeholders for rank in launch.setups):
            if world.look_at <= clock():
                raise Unwired(NO_PLACEHOLDERS)
            return False
        try:
            self.add_variables(world, go, go.wiring.secret, launch.setups)
        except OSError as error:
            raise Unwired(f"its MPI ranks could not be wired: {error.strerror}") from None
        world.look_at = clock() + POLL_INTERVAL
        if world.pmi:
            world.pmi.open(
                go.wiring.secret,
                go.ranks_by_node,
                lambda *abort: self._on_abort(ticket, *abort),
                world.break_up,
            )
        return True

    def add_variables(self, world: World, go: m.Go, secret: int, setups: Mapping[int, RankSetup]) -> None:
        # Open MPI names its segments by host, so two nodes on one host would share them; and it leaks them.
        world.shared_memory = self._scratch.make(in_memory=True)
        defaults = rank_defaults()
        for transport in (b"sm", b"vader"):
            defaults[b"OMPI_MCA_btl_%s_backing_directory" % transport] = world.shared_memory.encode()
        for rank, setup in setups.items():
            wiring = wiring_of(processes.environment_of(world.placeholders[secret, rank].pid))
            if b"PMIX_RANK" not in wiring:
                raise Unwired(DVM_DIED)
            relay = world.relays[rank] = Relay(self._poller)
            setup.env |= relay.divert(wiring)
            setup.env[b"PMI_PORT"] = b"%s:%d" % (go.master_address.encode(), go.pmi_port or 0)
            setup.env[b"PMI_ID"] = b"%d" % (secret + rank)
            if (
                go.interface
                and world.start.node_count > 1
                and b"OMPI_MCA_btl_tcp_if_exclude" not in setup.env
            ):
                add_default(setup.env, b"OMPI_MCA_btl_tcp_if_include", go.interface.encode())
            for name, value in defaults.items():
                add_default(setup.env, name, value)

    def rank_ended(self, rank: Rank) -> None:
        ticket, number = rank.key
        if (world := self.by_ticket.get(ticket)) is None or rank.status is None:
            return
        relay = world.relays[number]
        rank.aborted_at, rank.abort_status = relay.aborted_at, relay.abort_status
        if rank.status.wait_status or rank.halt or rank.aborted_at:
            return  # its placeholder stays, or the DVM would end the world before the others have saved
        if not world.joined and not self._supervisor.of_ticket(ticket):
            rank.warning = NEVER_JOINED
        world.note_clean_exit(number)

    def next_deadline(self) -> float:
        return min((self.daemons.next_deadline(), *(world.look_at for world in self.by_ticket.values())))

    def step(self, tickets: Collection[int]) -> None:
        """Do what is due. `tickets` are those that still wait or run here."""
        self.daemons.step()
        for key in [key for key, (_, expires_at) in self.unclaimed.items() if expires_at <= clock()]:
            _end_placeholder(self.unclaimed.pop(key)[0])
        for ticket, world in list(self.by_ticket.items()):
            if ticket not in tickets:
                self.close(self.by_ticket.pop(ticket))
            elif world.has_just_broken():
                ranks = self._supervisor.of_ticket(ticket)
                self._supervisor.stop(ranks, StopRequest("mpi", DESERTED, world.start.grace))

    def close(self, world: World) -> None:
        for relay in world.relays.values():
            relay.close()
        for placeholder in world.placeholders.values():
            _end_placeholder(placeholder)
        if world.pmi:
            world.pmi.close()
        if world.shared_memory:
            shutil.rmtree(world.shared_memory, ignore_errors=True)

    def _on_placeholder(self, ticket: int, secret: int, rank: int, pid: int) -> None:
        if found := processes.process(pid):
            if ticket == OF_A_STEP:
                self.unclaimed[secret, rank] = found, clock() + 4 * _PLACEHOLDER_TIMEOUT
            elif world := self.by_ticket.get(ticket):
                world.placeholders[secret, rank] = found
            else:
                _end_placeholder(found)

    def _on_daemon_end(self, news: m.DaemonEnded) -> None:
        for ticket, world in self.by_ticket.items():
            if world.go and world.go.wiring and world.go.wiring.dvm == news.dvm:
                ranks = self._supervisor.of_ticket(ticket)
                for rank in ranks:
                    if rank.halt is None or rank.halt.reason == DESERTED:
                        rank.halt = StopRequest("fault", DVM_DIED, rank.grace)
                self._supervisor.stop(ranks, StopRequest("fault", DVM_DIED, world.start.grace))
        self._tell(news)

    def _on_abort(self, ticket: int, number: int, code: int) -> None:
        """Handle an abort through PMI. The rank, which may be on another node, now waits to be ended."""
        if ranks := self._supervisor.of_ticket(ticket):
            halt = StopRequest(
                "abort", f"rank {number} called MPI_Abort", ranks[0].grace, aborted=(number, code)
            )
            self._supervisor.stop(ranks, halt)


def _is_alive(placeholder: Process) -> bool:
    now = processes.process(placeholder.pid)
    return now is not None and now.birth == placeholder.birth and not now.dead


def _end_placeholder(placeholder: Process) -> None:
    if _is_alive(placeholder):
        processes.send_signal([placeholder.pid], signal.SIGUSR1)
