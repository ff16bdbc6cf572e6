"""This module makes the machine a member of a pool, or ends that. Nothing that the home held is lost."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from typing import Any

import hirsel
from hirsel.client.endpoints import InvitedEndpoint, member_endpoint, read_membership
from hirsel.client.http import ask
from hirsel.config.settings import load_settings
from hirsel.daemon.local_node import default_name
from hirsel.daemon.shared_socket import stop_sharing
from hirsel.devices.registry import check_settings
from hirsel.home.files import lock_holder, read_json, write_file, write_json
from hirsel.home.layout import Home
from hirsel.home.prepare import make_folders, node_id, remove_socket_folder
from hirsel.home.records import is_elsewhere
from hirsel.model.errors import Conflict, HirselError, Removed, Unavailable, Unlisted
from hirsel.model.versions import PROTOCOL
from hirsel.trust.authority import fingerprint_of, new_key
from hirsel.trust.invitation import Invitation

KNOCK = {"protocol": PROTOCOL, "version": hirsel.__version__, "root": os.geteuid() == 0}


def enrol(home: Home, invitation: Invitation, flags: dict[str, Any]) -> str | None:
    """Get this node a certificate, unless it has one. Return where an earlier pool's files were put."""
    settings = load_settings(flags)
    check_settings(settings.devices)
    membership = read_json(home.membership) or {}
    name = settings.node.name or default_name(home)
    known = membership.get("fingerprint") == invitation.fingerprint
    if known and _still_a_member(home, invitation, name):
        return None
    ours = _holds_controller(home, invitation)
    stranger = not known and (os.path.exists(home.node_id) or (os.path.exists(home.store) and not ours))
    if stranger:
        _check_unused(home, ours)
    node = os.urandom(6).hex() if stranger or not os.path.exists(home.node_id) else node_id(home)
    key, public_key = new_key()
    endpoint = InvitedEndpoint(invitation)
    request = {"secret": invitation.secret, "node": node, "name": name, "public_key": public_key}
    answer = ask(endpoint, "POST", "/v1/enrol", request | KNOCK)
    kept = set_aside(home, whole=not ours) if stranger else None
    make_folders(home)
    write_file(home.node_id, node.encode())
    write_file(home.node_key, key + answer["certificate"].encode())
    facts = {"addresses": endpoint.addresses, "fingerprint": invitation.fingerprint}
    write_json(home.membership, facts | {"authority": answer["authority"]})
    return kept


def _still_a_member(home: Home, invitation: Invitation, name: str) -> bool:
    membership = read_membership(home)
    addresses = list(dict.fromkeys(invitation.addresses + membership["addresses"]))
    if set(addresses) != set(membership["addresses"]):  # the controller has moved
        write_json(home.membership, membership := membership | {"addresses": addresses[:16]})
    try:
        ask(member_endpoint(home, membership), "POST", "/v1/knock", KNOCK | {"name": name})
    except (Removed, Unlisted):
        return False
    except Unavailable:
        pass
    return True


def _holds_controller(home: Home, invitation: Invitation) -> bool:
    """Say whether the home is shared with the controller that made the invitation."""
    with contextlib.suppress(OSError, ValueError), open(f"{home.authority}/controller.pem", "rb") as file:
        return fingerprint_of(file.read()) == invitation.fingerprint
    return False


def _check_unused(home: Home, ours: bool) -> None:
    record = read_json(home.controller_record) or {}
    elsewhere = is_elsewhere(home, record)
    if ours and not elsewhere:
        raise Conflict("this machine is that pool's controller; run `hirsel join` on the machine to be added")
    if lock_holder(home.daemon_lock) or lock_holder(home.keeper_lock):
        raise Conflict(f"another pool runs in {home.path}; stop it with `hirsel down`, or set HIRSEL_HOME")
    if not ours and elsewhere:
        raise Conflict(
            f"{home.path} is the home of a pool on {record['host']}; set HIRSEL_HOME to another folder"
        )


def set_aside(home: Home, whole: bool) -> str:
    """Move the last pool's logs and checkpoints out of the way, since job ids begin anew in another."""
    kept = os.path.join(home.path, f"earlier-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
    paths = [home.host]
    if whole and len(os.listdir(os.path.dirname(home.host))) <= 1:
        paths += [*glob.glob(glob.escape(home.store) + "*"), home.controller_record, home.authority]
        paths += [home.checkpoints, home.high_water, home.backups]
    remove_socket_folder(home)
    stop_sharing(home)
    try:
        os.makedirs(os.path.join(kept, "hosts"), 0o700)
        for path in filter(os.path.exists, paths):
            os.rename(path, os.path.join(kept, os.path.relpath(path, home.path)))
    except OSError as error:
        raise HirselError(f"cannot move the earlier pool's files to {kept}: {error.strerror}") from None
    return kept
