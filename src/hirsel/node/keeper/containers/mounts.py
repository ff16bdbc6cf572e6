"""This module decides which of the node's folders a container sees."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence

from hirsel.home.layout import API_SOCKET, Home
from hirsel.model.jobs.spec import Mount
from hirsel.node.keeper.driver import Execution
from hirsel.node.keeper.programs import CannotStart, shown


def mounts_for(execution: Execution, home: Home, own: Sequence[Mount]) -> list[Mount]:
    """Return the mounts, outermost first. The job's outrank the rank's `own`, and `--mount` outranks both."""
    container = execution.command.container
    assert container is not None
    paths = sorted(set(map(os.path.normpath, _needed(execution, home))) - {b"/"})
    needed = [Mount(path, path) for path in paths if os.path.exists(path) and not _is_seen(path, paths)]
    by_target = {mount.target: mount for mount in (*own, *needed, *container.mounts)}
    return [by_target[target] for target in sorted(by_target)]


def _needed(execution: Execution, home: Home) -> Iterator[bytes]:
    command, env = execution.command, execution.setup.env
    yield command.cwd
    yield from execution.setup.container.folders if execution.setup.container else ()
    # A job's default folder is made by its first checkpoint, so its parent is mounted.
    checkpoints = env[b"HIRSEL_CHECKPOINT_DIR"]
    if not (command.checkpoint_dir or b"").startswith(b"/"):
        checkpoints = os.path.dirname(checkpoints)
    try:
        os.makedirs(checkpoints, 0o777 if command.checkpoint_dir else 0o700, exist_ok=True)
    except OSError as error:
        raise CannotStart(126, f"cannot make the folder {shown(checkpoints)}: {error.strerror}") from None
    yield checkpoints
    yield from (os.path.dirname(env[name]) for name in (b"HIRSEL_PROGRESS", b"HIRSEL_RESULTS") if name in env)
    if hostfile := env.get(b"HIRSEL_HOSTFILE"):
        yield hostfile
    if dvm := env.get(b"PMIX_SERVER_TMPDIR"):
        yield dvm
    if b"HIRSEL_CHECKPOINT_ACCESS" in env:  # it reads other nodes' checkpoints through the pool
        if home.reached_at == home.path:
            yield os.fsencode(home.path)
            yield os.fsencode(os.path.dirname(home.socket(API_SOCKET)))
        else:
            yield os.fsencode(os.path.dirname(home.reached_at))


def make_mount_points(mounts: Sequence[Mount]) -> None:
    """Make the place of each mount that lies within another, as Podman does and Apptainer does not."""
    for at, mount in enumerate(mounts):
        if outer := next((x for x in reversed(mounts[:at]) if _is_within(mount.target, x.target)), None):
            path = outer.source + mount.target.removeprefix(outer.target)
            with contextlib.suppress(OSError):  # the runtime then says what is missing
                os.makedirs(path if os.path.isdir(mount.source) else os.path.dirname(path), exist_ok=True)
                if not os.path.lexists(path):
                    os.mknod(path)


def _is_within(path: bytes, folder: bytes) -> bool:
    return path.startswith(folder + b"/")


def _is_seen(path: bytes, mounted: Sequence[bytes]) -> bool:
    """Say whether a path lies within another that is mounted, with no link on the way from there."""
    real = os.path.realpath(path)
    around = (folder for folder in mounted if _is_within(path, folder))
    return any(real == os.path.realpath(folder) + path.removeprefix(folder) for folder in around)
