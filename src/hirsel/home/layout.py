"""This module says where everything lives in a home.

What belongs to one machine is under `hosts/<host name>/`, so that machines which share a home over
NFS never collide. Every command imports this, so it keeps to `os.path`, which costs nothing to load.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

API_SOCKET = "api.sock"
NODE_SOCKET = "node.sock"
KEEPER_SOCKET = "keeper.sock"
SHARED_SOCKET = "/run/hirsel/api.sock"
SHARED_HOME = "/run/hirsel/home"
"""This is a link, by which root finds the home behind the shared socket."""


class Home:
    """This holds the paths of every file in a home, as this machine sees them. It creates none."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(os.path.expanduser(path))
        self.hostname = os.uname().nodename
        self.reached_at = self.path
        """A rank gives this to `Pool` to reach the controller."""
        self.shared_mark = os.path.join(self.path, "shared")
        self.store = os.path.join(self.path, "pool.db")
        self.high_water = os.path.join(self.path, "high-water")
        self.card_history = os.path.join(self.path, "readings.db")
        self.backups = os.path.join(self.path, "backups")
        self.controller_lock = os.path.join(self.path, "controller.lock")
        self.controller_record = os.path.join(self.path, "controller.json")
        self.authority = os.path.join(self.path, "authority")
        self.authority_certificate = os.path.join(self.authority, "authority.crt")
        self.owner_key = os.path.join(self.authority, "owner.pem")
        """This key lets another machine that shares this home reach the controller."""
        self.checkpoints = os.path.join(self.path, "checkpoints")
        self.snapshots = os.path.join(self.path, "snapshots")
        self.nodes = os.path.join(self.path, "nodes")
        """In a Slurm pool, each node's agent has a home of its own in here."""

        self.host = os.path.join(self.path, "hosts", self.hostname.replace("/", "_"))
        self.node_id = os.path.join(self.host, "node-id")
        self.daemon_lock = os.path.join(self.host, "daemon.lock")
        self.daemon_options = os.path.join(self.host, "options.json")
        self.daemon_log = os.path.join(self.host, "hirsel.log")
        self.membership = os.path.join(self.host, "membership.json")
        self.node_key = os.path.join(self.host, "node.pem")
        self.keeper_lock = os.path.join(self.host, "keeper.lock")
        self.user_locks = os.path.join(self.host, "keepers")
        self.users_link = os.path.join(self.host, "users")
        """This is a link to `[node] users_folder`, if that is set."""
        self.keeper_journal = os.path.join(self.host, "keeper.journal")
        self.node_high_water = os.path.join(self.host, "high-water")
        self.attempt_history = os.path.join(self.host, "attempts.history")
        self.card_faults = os.path.join(self.host, "card-faults.json")
        self.device_journal = os.path.join(self.host, "devices.json")
        self.plugin_lock = os.path.join(self.host, "kubernetes.lock")
        self.plugin_slots = os.path.join(self.host, "kubernetes.json")
        self.logs = os.path.join(self.host, "logs")
        self.trees = os.path.join(self.host, "trees")
        """This holds each job's copy of its snapshot."""
        self.images = os.path.join(self.host, "images")
        self.progress = os.path.join(self.host, "progress")
        self.savers_lock = os.path.join(self.host, "savers.lock")
        self.sockets = os.path.join(self.host, "run")
        """This is a folder, or a link to one on the node's own disk."""

    def socket(self, name: str) -> str:
        linked = os.path.islink(self.sockets)
        return os.path.join(os.readlink(self.sockets) if linked else self.sockets, name)


def real_slurm_job(environ: Mapping[str, str]) -> str | None:
    """Return `SLURM_JOB_ID`, unless it is that of one of Hirsel's own batch jobs."""
    job = environ.get("SLURM_JOB_ID")
    return None if job == environ.get("HIRSEL_SLURM_JOB_ID") else job


def default_home(environ: Mapping[str, str]) -> Home:
    if explicit := environ.get("HIRSEL_HOME"):
        return Home(explicit)
    state = environ.get("XDG_STATE_HOME") or "~/.local/state"
    allocation = real_slurm_job(environ) if "SLURM_JOB_NODELIST" in environ else None
    return Home(os.path.join(state, "hirsel", f"slurm-{allocation}" if allocation else os.uname().nodename))


def sysfs_root() -> str:
    """Return `/sys`, or the folder that stands in for it."""
    return os.environ.get("HIRSEL_SYSFS") or "/sys"


def default_config_path(environ: Mapping[str, str]) -> str:
    folder = environ.get("XDG_CONFIG_HOME") or "~/.config"
    return os.path.expanduser(os.path.join(folder, "hirsel", "config.toml"))
