"""These handlers serve offerings, and the leases of cloud managers, Kubernetes and guests."""

from __future__ import annotations

import uuid
from typing import cast
from urllib.parse import unquote

import msgspec

from hirsel.controller.api import guest_flows, lease_flows
from hirsel.controller.api.pool import node_named
from hirsel.controller.controller import Controller
from hirsel.controller.views.jobs import View
from hirsel.controller.views.leases import guest_views, lease_view, offering_views
from hirsel.model.errors import BadRequest, Conflict, NotFound
from hirsel.model.external_leases import ExternalLease, HolderKind, parse_lease_id
from hirsel.model.guests import parse_uuid
from hirsel.model.jobs.options import check_names, parse_text
from hirsel.model.limits import MAX_LOANS, MAX_OFFERING_COUNT
from hirsel.model.offerings import parse_offering
from hirsel.model.pods import PodUse
from hirsel.model.text import quoted
from hirsel.scheduling.leases.acquire import lease_request
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call


async def offerings(controller: Controller, call: Call) -> View:
    return {"offerings": offering_views(controller.pool.state)}


async def define(controller: Controller, call: Call) -> View:
    offering = parse_offering(unquote(call.target), call.fields)
    controller.apply_and_commit(events.Offered(offering.name, offering))
    return next(view for view in offering_views(controller.pool.state) if view["name"] == offering.name)


async def remove(controller: Controller, call: Call) -> View:
    name = unquote(call.target).strip().lower()
    controller.apply_and_commit(events.Offered(name, None))
    return {"name": name}


async def leases(controller: Controller, call: Call) -> View:
    state = controller.pool.state
    return {"leases": [lease_view(state, state.loans[id]) for id in sorted(state.loans)]}


async def show(controller: Controller, call: Call) -> View:
    if (lease := _named_lease(controller, call)) is None:
        raise NotFound(f"lease {call.target} has been released")
    return lease_view(controller.pool.state, lease)


async def lease(controller: Controller, call: Call) -> View:
    check_names(call.fields, ("offering", "holder", "kind", "count", "node", "uuid", "token", "wanted"))
    kind = _text(call, "kind") or "other"
    if kind not in ("other", "kubernetes"):
        raise BadRequest(f"kind {quoted(kind)} must be other or kubernetes")
    node = node_named(controller, name).id if (name := _text(call, "node")) else None
    event = _request(controller, call, cast(HolderKind, kind), _text(call, "holder") or lease_flows.UNNAMED)
    event.node, event.token = node, _text(call, "token")
    if call.fields.get("wanted") is not None:
        if kind != "kubernetes":
            raise BadRequest("wanted is only for a lease of the kind kubernetes")
        event.wanted = call.integer("wanted", 1, 1, MAX_LOANS)
    if event.uuid:
        await lease_flows.look(controller, None)
    earlier = lease_flows.earlier_lease(controller.pool.state, event)
    return lease_view(controller.pool.state, await lease_flows.made(controller, earlier or event))


async def release(controller: Controller, call: Call) -> View:
    if (lease := _named_lease(controller, call)) is None:
        return {"id": f"L{parse_lease_id(call.target)}", "state": "released", "problem": None}
    if lease.kind == "kubernetes" and not call.flag("force"):
        pod = next((use.pod for use in controller.pods.on(lease.node) if lease.name in use.leases), None)
        raise Conflict(
            f"lease {lease.name} is "
            + (f"held by pod {pod}" if pod else "Kubernetes', and a pod may hold it")
            + "\nLower the count that the plugin offers. If the plugin is gone for good, use --force."
        )
    return (await lease_flows.release(controller, [lease]))[0]


async def pods(controller: Controller, call: Call) -> View:
    """Record what a node's device plugin says that its pods hold. Return its leases, and any drain."""
    node = node_named(controller, call.target)
    try:
        uses = msgspec.convert(call.fields.get("pods"), list[PodUse])
    except msgspec.ValidationError as error:
        raise BadRequest(f"pods is wrong: {error}") from None
    controller.pods.hear(node.id, uses)
    controller.apply(events.PodsSeen(node.id, uses))
    leases = (lease for lease in node.loans.values() if lease.kind == "kubernetes")
    drained = f"node {node.name} is drained{node.plan_in_words}" if node.record.draining else None
    return {"leases": [lease_view(controller.pool.state, lease) for lease in leases], "drained": drained}


async def guests(controller: Controller, call: Call) -> View:
    await lease_flows.look(controller, None)
    state = controller.pool.state
    problems = {node.name: node.guest_problem for node in state.members() if node.guest_problem}
    return {"guests": guest_views(state), "problems": problems}


async def attach(controller: Controller, call: Call) -> View:
    check_names(call.fields, ("guest", "offering", "count", "node", "uuid"))
    event = _request(controller, call, "guest", "")
    node, guest = await lease_flows.find_guest(controller, _required(call, "guest"), _text(call, "node"))
    return await guest_flows.attach(controller, event, node, guest)


async def detach(controller: Controller, call: Call) -> View:
    check_names(call.fields, ("guest", "offering", "node", "uuid"))
    name, device = _text(call, "offering"), _uuid(call)
    node, guest = await lease_flows.find_guest(
        controller, _required(call, "guest"), _text(call, "node"), True
    )
    return await guest_flows.detach(controller, node, guest, name, device)


def _request(controller: Controller, call: Call, kind: HolderKind, holder: str) -> events.LeaseRequested:
    name, _ = lease_request(controller.pool.state, _required(call, "offering"), kind == "guest")
    return events.LeaseRequested(
        id=0,
        offering=name,
        kind=kind,
        holder=holder,
        new_uuid=lambda: str(uuid.uuid4()),
        times=call.integer("count", 1, 1, MAX_OFFERING_COUNT),
        uuid=_uuid(call),
    )


def _named_lease(controller: Controller, call: Call) -> ExternalLease | None:
    """Return the lease, or `None` if it was released. No id is reused, so a late call finds nothing."""
    number = parse_lease_id(call.target)
    if not 0 < number <= controller.store.number("last_loan"):
        raise NotFound(f"there is no lease L{number}; `hirsel leases` lists them")
    return controller.pool.state.loans.get(number)


def _text(call: Call, name: str) -> str | None:
    return None if call.fields.get(name) is None else parse_text(call.fields[name], f"--{name}")


def _required(call: Call, name: str) -> str:
    if (text := _text(call, name)) is None:
        raise BadRequest(f"the request names no {name}")
    return text


def _uuid(call: Call) -> str | None:
    return None if call.fields.get("uuid") is None else parse_uuid(call.fields["uuid"], "--uuid")
