"""These functions follow a request for a lease to its end. The work goes on if the client disconnects."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Sequence

from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.controller.views.leases import lease_view
from hirsel.model.errors import Conflict, HirselError, NotFound, Unavailable, did_you_mean
from hirsel.model.external_leases import ExternalLease
from hirsel.model.guests import Guest
from hirsel.model.messages import Look, Looked
from hirsel.model.records import DeviceAssignment
from hirsel.model.text import printable, quoted
from hirsel.scheduling.resources.ledger import NodeLedger
from hirsel.scheduling.state import events
from hirsel.scheduling.state.pool_state import PoolState

_TIMEOUT = 60.0
UNNAMED = "unnamed"


async def look(
    controller: Controller, only: NodeLedger | None, unplug: tuple[str, list[DeviceAssignment]] | None = None
) -> None:
    """Have nodes that serve guests report them anew."""

    async def ask(node: NodeLedger) -> None:
        asking = controller.sessions.ask(node.id, lambda call: Look(call, unplug))
        with contextlib.suppress(*(() if unplug else (Unavailable, TimeoutError))):
            looked: Looked = await asyncio.wait_for(asking, _TIMEOUT if unplug else _TIMEOUT / 3)
            if looked.problem:
                raise HirselError(looked.problem)

    await asyncio.gather(
        *map(ask, [only] if only else filter(_serves_guests, controller.pool.state.members()))
    )


def _serves_guests(node: NodeLedger) -> bool:
    return any(card.for_guests for card in node.record.cards) or any(x.guest for x in node.loans.values())


async def find_guest(
    controller: Controller, name: str, on: str | None, or_remembered: bool = False
) -> tuple[NodeLedger, Guest]:
    """Find a guest by name or UUID. `or_remembered` also finds one that only a lease still names."""
    await look(controller, None)
    members = controller.pool.state.members()
    if on is not None and all(node.name != on for node in members):
        raise NotFound(f"there is no node {quoted(on)}{did_you_mean(on, sorted(n.name for n in members))}")
    nodes = [node for node in members if on in (None, node.name) and _serves_guests(node)]
    troubles = {n.id: f"it is {n.state}" if n.keeper is None else n.guest_problem for n in nodes}
    known = [(node, guest) for node in nodes for guest in node.guests if not troubles[node.id]]
    found = [(node, guest) for node, guest in known if name == guest.name or name.lower() == guest.uuid]
    if not found and or_remembered:
        leases = (x for node in nodes for x in node.loans.values() if x.guest and name in (x.holder, x.guest))
        remembered = {(x.node, x.guest): Guest(uuid=x.guest or "", name=x.holder) for x in leases}
        found = [(controller.pool.state.nodes[node], guest) for (node, _), guest in remembered.items()]
    if len(found) > 1:
        places = " and ".join(node.name for node, _ in found)
        raise Conflict(f"there is a guest {quoted(name)} on {places}; choose one with --node")
    if found:
        return found[0]
    if unheard := [f"on {node.name}, {troubles[node.id]}" for node in nodes if troubles[node.id]]:
        raise Unavailable(f"cannot look for guest {quoted(name)} everywhere: {'; '.join(unheard[:3])}")
    hint = printable(did_you_mean(name, sorted(guest.name for _, guest in known)))
    raise NotFound(f"there is no guest {quoted(name)} on a node with cards for guests{hint}")


def earlier_lease(state: PoolState, event: events.LeaseRequested) -> ExternalLease | None:
    """Return the lease that the same request made before, known by its token, or its holder and UUID."""
    for lease in state.loans.values():
        has_uuid = any(each.uuid == event.uuid for each in lease.leases)
        again = has_uuid and lease.holder == event.holder != UNNAMED
        if lease.guest is None and (again or (event.token is not None and lease.token == event.token)):
            taken = f"that {'UUID' if again else 'token'} is taken by lease {lease.name}"
            if lease.state == "returning":
                raise Conflict(f"{taken}, which is being released")
            same = (lease.offering, lease.holder) == (event.offering, event.holder)
            same &= len(lease.places) == event.times
            if not same or event.node not in (None, lease.node) or (event.uuid and not has_uuid):
                raise Conflict(f"{taken}, which was asked for differently; `hirsel leases` shows it")
            return lease
    return None


def next_id(controller: Controller) -> int:
    return int(controller.store.number("last_loan")) + 1


async def made(controller: Controller, wanted: ExternalLease | events.LeaseRequested) -> ExternalLease:
    """Wait until a lease, new or not, is whole. If it cannot be, raise once all of it has been undone."""
    if isinstance(wanted, events.LeaseRequested):
        wanted.id = next_id(controller)
        controller.apply_and_commit(wanted)
        wanted = controller.pool.state.loans[wanted.id]
    lease, gone = await _follow(controller, wanted, _is_settled)
    if lease.refusal:
        raise HirselError(lease.refusal + ("" if gone else f"; lease {lease.name} is still being undone"))
    if lease.state == "returning":
        raise Conflict(f"lease {lease.name} was released while it was being made")
    if lease.state == "making":
        node = controller.pool.state.nodes[lease.node].name
        raise Unavailable(
            f"node {node} has not finished making lease {lease.name}, and will go on when it can\n"
            f"`hirsel leases` shows how far it is, and `hirsel release {lease.name}` calls it off."
        )
    if lease.problem:
        raise HirselError(f"lease {lease.name} is held, but is not whole: {lease.problem}")
    return lease


def _is_settled(lease: ExternalLease) -> bool:
    return lease.state == "held" or (lease.state == "returning" and bool(lease.problem))


async def release(controller: Controller, leases: Sequence[ExternalLease]) -> list[View]:
    """Release leases. One that a running guest keeps, or whose node is away, goes as soon as it can."""
    for lease in leases:
        controller.apply_and_commit(events.LeaseReleased(lease.id))
    views = []
    for lease in leases:
        lease, gone = await _follow(controller, lease, lambda now: now.state == "held" or bool(now.problem))
        if lease.state == "held" and not gone:
            raise HirselError(f"lease {lease.name} stays as it was: {lease.problem}")
        view = lease_view(controller.pool.state, lease)
        views.append(view | {"state": "released", "problem": None} if gone else view)
    return views


async def _follow(
    controller: Controller, lease: ExternalLease, enough: Callable[[ExternalLease], bool]
) -> tuple[ExternalLease, bool]:
    """Return the lease as last seen, and whether it is gone. Give up if the node is lost or too slow."""
    deadline = asyncio.get_running_loop().time() + _TIMEOUT
    while now := controller.pool.state.loans.get(lease.id):
        lease, left = now, deadline - asyncio.get_running_loop().time()
        if enough(lease) or left <= 0 or controller.pool.state.nodes[lease.node].keeper is None:
            return lease, False
        await controller.wait_for_change(None, min(left, 0.5))
    return lease, True
