"""These handlers invite, enrol and remove nodes."""

from __future__ import annotations

import asyncio
import re
from typing import TYPE_CHECKING

import distributed

import hirsel
from hirsel.config.settings import parse_name
from hirsel.controller.api.pool import node_named
from hirsel.controller.controller import Controller
from hirsel.controller.store.members import MemberRegistry
from hirsel.controller.views.jobs import View
from hirsel.model.addresses import DEFAULT_PORT, format_address, parse_address
from hirsel.model.errors import BadRequest, Conflict
from hirsel.model.versions import check_protocol
from hirsel.scheduling.lifecycle.nodes import check_name, check_removable
from hirsel.scheduling.state import events
from hirsel.transport.http_server import Call
from hirsel.trust.invitation import Invitation, new_secret

if TYPE_CHECKING:
    from hirsel.controller.listeners.tls import TlsListener

_LIFETIME = 3600.0


class EnrolmentHandlers:
    """The handlers that change which nodes are members of the pool."""

    def __init__(
        self, controller: Controller, registry: MemberRegistry, tls_listener: TlsListener | None
    ) -> None:
        self._controller, self._registry, self._tls_listener = controller, registry, tls_listener

    async def invite(self, call: Call) -> View:
        if (tls_listener := self._tls_listener) is None:
            raise Conflict(
                "this pool listens on no port, so no machine can join it\n"
                f"Run `hirsel down --keep-jobs`, and then `hirsel up --listen 0.0.0.0:{DEFAULT_PORT}`."
            )
        addresses = tls_listener.addresses()
        if given := call.fields.get("address"):
            host, port = parse_address(given, "--address")
            addresses = [format_address(host, port if str(given).endswith(f":{port}") else tls_listener.port)]
        lifetime = call.duration("expires")
        word, expires_at = self.new_invitation(_LIFETIME if lifetime is None else lifetime, addresses)
        loopback = not given and tls_listener.only_on_loopback()
        return {"invitation": word, "addresses": addresses, "expires_at": expires_at, "loopback": loopback}

    def new_invitation(self, lifetime: float, addresses: list[str]) -> tuple[str, float]:
        """Make an invitation, and return its text and the time at which it expires."""
        assert self._tls_listener is not None
        expires_at = self._registry.invite(secret := new_secret(), lifetime)
        fingerprint = self._tls_listener.authority.server_fingerprint
        return Invitation(addresses, fingerprint, secret).word(), expires_at

    async def revoke(self, call: Call) -> View:
        return {"revoked": self._registry.revoke_invitations()}

    async def knock(self, call: Call) -> View:
        """Check that a node is compatible before it speaks Dask, which would fail without saying why."""
        peer = f"node {name}" if (name := call.fields.get("name")) else "this node"
        check_protocol(peer, call.fields.get("protocol"), call.fields.get("version"))
        if self._controller.shared and call.fields.get("root") is False:
            raise Conflict("this pool is shared, and runs each job as its submitter; join it as root")
        return {
            "version": hirsel.__version__,
            "dask": distributed.__version__,
            "shared": self._controller.shared,
        }

    async def enrol(self, call: Call) -> View:
        from hirsel.trust.authority import fingerprint_of

        assert self._tls_listener is not None
        controller, node = self._controller, str(call.fields.get("node"))
        if not re.fullmatch(r"[0-9a-f]{12}", node):
            raise BadRequest("the node's id must be 12 hex digits")
        self._registry.check_invitation(str(call.fields.get("secret")), node)
        await self.knock(call)
        if node == controller.own_node or node in controller.sessions.by_node:
            raise Conflict(
                f"node {controller.pool.state.nodes[node].name} is in the pool with the same id; "
                "if this home was copied from there, set HIRSEL_HOME to a new folder"
            )
        check_name(controller.pool.state, node, parse_name(call.fields.get("name"), "the name"))
        certificate = self._tls_listener.authority.certify(node, str(call.fields.get("public_key")))
        self._registry.admit(node, fingerprint_of(certificate))
        return {"certificate": certificate.decode(), "authority": self._tls_listener.authority.certificate}

    async def remove(self, call: Call) -> View:
        controller = self._controller
        node = node_named(controller, call.target)
        check_removable(controller.pool.state, node)
        self._registry.remove(node.id)  # first, so that a crash in between leaves it shut out
        controller.apply_and_commit(events.Removed(node.id))
        if self._tls_listener is not None:
            # The node's connections are closed once this call is answered.
            asyncio.get_running_loop().call_soon(self._tls_listener.disconnect, node.id)
        return {"name": node.name, "state": "removed", "jobs": []}
