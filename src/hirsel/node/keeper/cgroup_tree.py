"""This module makes the cgroup under which a keeper's ranks get the cpu, memory and pids controllers.

The kernel hands controllers down only from a cgroup that holds no process. So each keeper has a tree:

    hirsel-jobs-NODE-UID/keeper         the keeper
    hirsel-jobs-NODE-UID/hirsel-MARK    each of its ranks

Under systemd, the tree is beside the unit that started Hirsel. Within a service it would keep systemd from
starting that service again while jobs run. Elsewhere it is within Hirsel's own cgroup, whose processes first
move to `hirsel-daemon`.
"""

from __future__ import annotations

import contextlib
import glob
import os

from hirsel.node.inheritance import in_allocation
from hirsel.node.keeper.cgroups import Cgroup, cgroup_of, delegated_cgroup, pids_in, write_control
from hirsel.node.keeper.reading import read_start

_CONTROLLERS = ("memory", "pids", "cpu")
_DAEMON, _KEEPER, _TREE = "hirsel-daemon", "keeper", "hirsel-jobs-"
_LIMITS = ("memory.max", "memory.high", "cpu.max", "cpuset.cpus")
_DELEGATED_FILES = ("", "cgroup.procs", "cgroup.subtree_control", f"{_KEEPER}/cgroup.procs")


def enter_tree(node: str, uid: int) -> str | None:
    """Move this keeper into a tree that the user may divide, and return it. Without one, return `None`."""
    if (parent := _parent_of_trees()) is None:
        return None
    tree = f"{parent}/{_TREE}{node[:12]}-{uid}"
    try:
        _hand_down_controllers(parent)
        os.makedirs(f"{tree}/{_KEEPER}", exist_ok=True)
        for folder in (tree, f"{tree}/{_KEEPER}"):
            os.chmod(folder, 0o755)
        _hand_down_controllers(tree)
        for name in _DELEGATED_FILES:
            os.chown(f"{tree}/{name}", uid, -1)
        write_control(f"{tree}/{_KEEPER}/cgroup.procs", "0")
    except OSError:
        Cgroup(tree).remove()
        return None
    return tree


def remove_trees(node: str) -> None:
    """Remove the trees of this node's keepers, which must all have exited."""
    if parent := _parent_of_trees():
        for tree in glob.glob(glob.escape(f"{parent}/{_TREE}{node[:12]}-") + "*"):
            Cgroup(tree).remove()


def tree_of(pid: int) -> str | None:
    """Return the tree that a keeper is in."""
    above = os.path.dirname(cgroup_of(pid) or "")
    return above if os.path.basename(above).startswith(_TREE) else None


def _parent_of_trees() -> str | None:
    own = cgroup_of("self")
    if own is None or b"memory" not in read_start(f"{own}/cgroup.controllers", 256).split():
        return None
    if not delegated_cgroup() and (os.geteuid() != 0 or in_allocation()):
        return None
    above, name = os.path.split(own)
    if name == _DAEMON:
        return above
    if os.path.isdir("/run/systemd/system") and name.endswith((".service", ".scope")):
        if os.access(f"{above}/cgroup.procs", os.W_OK) and not _is_limited(own):
            return above
        if name.endswith(".service"):
            return None
    return own


def _is_limited(folder: str) -> bool:
    """Say whether someone has limited the cgroup, and so means the jobs to stay in it."""
    return any(read_start(f"{folder}/{name}", 64).split()[:1] not in ([], [b"max"]) for name in _LIMITS)


def _hand_down_controllers(folder: str) -> None:
    """Give the cgroup's children the memory controller, or raise, and the others where that can be done."""
    # The kernel's own root has no type, and may hold processes.
    if os.path.exists(f"{folder}/cgroup.type") and (pids := pids_in(folder)):
        os.makedirs(f"{folder}/{_DAEMON}", exist_ok=True)
        os.chmod(f"{folder}/{_DAEMON}", 0o755)
        for _ in range(20):  # one may fork before it is moved
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    write_control(f"{folder}/{_DAEMON}/cgroup.procs", str(pid))
            pids = pids_in(folder)
    write_control(f"{folder}/cgroup.subtree_control", f"+{_CONTROLLERS[0]}")
    for controller in _CONTROLLERS[1:]:
        with contextlib.suppress(OSError):
            _enable(folder, controller)


def _enable(folder: str, controller: str) -> None:
    if controller.encode() not in read_start(f"{folder}/cgroup.controllers", 256).split():
        if not os.path.exists(f"{os.path.dirname(folder)}/cgroup.controllers"):
            return
        _enable(os.path.dirname(folder), controller)
    write_control(f"{folder}/cgroup.subtree_control", f"+{controller}")
