"""This module writes the command lines of Apptainer and Podman. It does no I/O.

A job's variables may be secrets, so they reach the runtime in its environment and not in its arguments.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hirsel.model.gpus.cards import cuda_uuid
from hirsel.model.jobs.containers import HOST_VARIABLES
from hirsel.model.jobs.spec import Mount
from hirsel.node.images.runtimes import NVIDIA_KIND

Environment = dict[bytes, bytes]

_NAME = re.compile(rb"[A-Za-z_]\w*")
_SETTINGS = re.compile(rb"CONTAINERS_\w*CONF\w*|APPTAINER_CONFIGDIR")
_FOR_PULLS = re.compile(
    rb"REGISTRY_AUTH_FILE|DOCKER_CONFIG|APPTAINER_(DOCKER_USERNAME|DOCKER_PASSWORD|AUTH_FILE)"
    rb"|(?i:(https?|no)_proxy)"
)
_OF_THE_NODE = re.compile(rb"PATH|HOME|USER|LOGNAME|TMPDIR|LD_LIBRARY_PATH|XDG_\w+|DBUS_\w+|SSL_CERT_\w+")
_HEEDED_BY_PODMAN = re.compile(rb"_?CONTAINERS?_\w+|PODMAN_\w+|STORAGE_\w+|LISTEN_\w+|NOTIFY_SOCKET|GO[A-Z]+")


class Plan(NamedTuple):
    """This is one rank's container, in terms that suit either runtime."""

    program: bytes
    source: bytes
    argv: Sequence[bytes]
    env: Environment
    cwd: bytes
    mounts: Sequence[Mount]
    nvidia_cards: Sequence[str]
    device_files: Sequence[str]
    as_root: bool
    alone: bool
    ids: tuple[int, int]


def runtime_environment(
    program: bytes, node: Mapping[bytes, bytes], job: Environment, pull: bool
) -> Environment:
    """Return the runtime's own variables: the node's, and the job's that choose settings or a login."""
    env = {name: value for name, value in node.items() if _OF_THE_NODE.fullmatch(name)}
    for name, value in (*node.items(), *job.items()):
        if _SETTINGS.fullmatch(name) or (pull and _FOR_PULLS.fullmatch(name)):
            env[name] = value
    # Conda's Apptainer has its helpers beside it.
    env[b"PATH"] = b":".join([program.rpartition(b"/")[0], env.get(b"PATH", b"/usr/bin:/bin"), b"/usr/sbin"])
    return env


def apptainer(plan: Plan, own: Environment, tmp: bytes) -> tuple[list[bytes], Environment]:
    """Return the arguments and variables. `tmp` is the rank's own /tmp, which is its HOME by default."""
    argv = [plan.program, b"--quiet", b"exec", b"--cleanenv", b"--no-eval", b"--no-mount=home,tmp,cwd"]
    variables = _variables(plan)
    # Apptainer sets HOME only through this option, and mounts nothing for it.
    argv.append(b"--home=%s:%s" % (tmp, variables.pop(b"HOME", b"/tmp")))
    # All of a pid namespace dies with its first process. Ranks that share memory must see each other's pids.
    argv += [b"--pid"] * plan.alone
    argv += [b"--userns"] * plan.as_root + [b"--nv"] * bool(plan.nvidia_cards)
    argv += [*map(_mount_option, plan.mounts), b"--pwd=" + plan.cwd, plan.source, *plan.argv]
    return argv, own | {b"APPTAINERENV_" + name: value for name, value in variables.items()}


def podman(plan: Plan, own: Environment, options: Sequence[bytes]) -> tuple[list[bytes], Environment]:
    """Return the arguments and variables. The container stays in the rank's cgroup and the node's network."""
    argv = [plan.program, b"--cgroup-manager=cgroupfs", b"--log-level=error", b"run", b"--rm", b"--init"]
    argv += [b"--interactive", b"--detach-keys=", b"--log-driver=none", b"--pull=never", b"--no-healthcheck"]
    argv += [b"--cgroups=disabled", b"--network=host", b"--uts=host", b"--security-opt=label=disable"]
    # Without root, the container's root is the user.
    user = [b"--user=0:0"]
    if b"PMIX_RANK" in plan.env and not plan.as_root:  # but PMIx admits a rank only by the user's own ids
        user = [b"--userns=keep-id", b"--user=%d:%d" % plan.ids]
    argv += [*user, *[b"--group-add=keep-groups"] * (not plan.as_root), b"--entrypoint=", *options]
    argv += [_mount_option(mount) for mount in (Mount(b"/dev/shm", b"/dev/shm"), *plan.mounts)]
    argv += [f"--device={NVIDIA_KIND}={uuid}".encode() for uuid in plan.nvidia_cards]
    argv += [f"--device={path}".encode() for path in plan.device_files]
    variables, env = _variables(plan), dict(own)
    if plan.nvidia_cards:  # a container that has only some cards numbers them from 0
        variables[b"CUDA_VISIBLE_DEVICES"] = ",".join(map(cuda_uuid, plan.nvidia_cards)).encode()
    for name, value in variables.items():
        if name in own or _HEEDED_BY_PODMAN.fullmatch(name) or HOST_VARIABLES.fullmatch(name.decode()):
            argv.append(b"--env=%s=%s" % (name, value))
        else:
            argv.append(b"--env=" + name)
            env[name] = value
    image = [b"--rootfs", plan.source + b":O"] if plan.source.startswith(b"/") else [plan.source]
    return [*argv, b"--workdir=" + plan.cwd, *image, *plan.argv], env


def podman_removal(program: bytes, name: bytes) -> list[bytes]:
    return [program, b"--cgroup-manager=cgroupfs", b"rm", b"--force", b"--time=0", b"--ignore", name]


def _variables(plan: Plan) -> Environment:
    return {name: value for name, value in plan.env.items() if _NAME.fullmatch(name)}


def _mount_option(mount: Mount) -> bytes:
    """Write a mount as both runtimes read it, which is as a row of CSV."""
    fields = [
        b"type=bind",
        b"source=" + mount.source,
        b"destination=" + mount.target,
        *[b"ro"] * mount.read_only,
    ]
    return b"--mount=" + b",".join(b'"%s"' % field.replace(b'"', b'""') for field in fields)
