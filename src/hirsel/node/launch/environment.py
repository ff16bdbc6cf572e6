"""This module turns the submitter's environment into that of each rank. It does no I/O."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable, Mapping

from hirsel.model.batch.variables import without_job_variables
from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.vendors import Vendor
from hirsel.model.launcher_env import STEP_VARIABLES
from hirsel.model.messages import Start
from hirsel.node.launch.batch_environment import likely_processes, with_batch_variables
from hirsel.node.launch.devices import RankDevices
from hirsel.node.launch.protocol import RankSetup
from hirsel.node.launch.slurm_environment import with_allocation_variables

_RANK_VARIABLES = re.compile(
    rb"RANK|WORLD_SIZE|(LOCAL|GROUP|ROLE)_(RANK|WORLD_SIZE)|NODE_RANK|ROLE_NAME|MASTER_(ADDR|PORT)"
    rb"|TORCHELASTIC_\w+|HIRSEL_(ARRAY_INDEX|HOSTFILE|RANK_GPU_UUIDS)"
)
_LISTED = b"HIRSEL_ADDED"
"""This variable lists the defaults that were added, so that a job submitted from this one gets its own."""
_NEVER_INHERITED = frozenset(
    (_LISTED, b"HIRSEL_PROGRESS", b"HIRSEL_RESUME_FROM", b"HIRSEL_GPU_CAP", b"HIRSEL_GPU_CAP_FRACTION")
) | {b"HIRSEL_PORT", b"HIRSEL_RESULTS"}


def rank_setups(
    start: Start,
    node: str,
    cards: Mapping[str, Card],
    agent_env: Mapping[bytes, bytes] | None = None,
    vendors: Iterable[Vendor] = (),
) -> dict[int, RankSetup]:
    """Return what each of this node's ranks is started with.

    `agent_env` is the agent's own environment, which says what allocation the node is in.
    """
    assert start.command is not None
    inherited = start.command.env
    stale = set(inherited.get(_LISTED, b"").split(b","))
    nested = b"HIRSEL_JOB_ID" in inherited
    base = {
        name: value
        for name, value in inherited.items()
        if not (
            name in _NEVER_INHERITED
            or STEP_VARIABLES.fullmatch(name)
            or (nested and (_RANK_VARIABLES.fullmatch(name) or _entry(name, value) in stale))
        )
    }
    if b"HIRSEL_SLURM_JOB_ID" in base:
        base = without_job_variables(base)
    processes = 1
    if batch := start.command.batch is not None:
        base, processes = with_batch_variables(base, start, node, cards), likely_processes(start)
    elif agent_env and b"SLURM_JOB_ID" in agent_env:
        base = with_allocation_variables(base, agent_env, start)
    if start.hosts is not None:
        base[b"HIRSEL_RANK_GPU_UUIDS"] = ";".join(",".join(uuids) for _, uuids in start.hosts).encode()
    devices, setups = RankDevices(start, cards, vendors), {}
    for local_rank, (rank, place) in enumerate(start.places.items()):
        added = {"HIRSEL_JOB_ID": str(start.job), "HIRSEL_NODE": node} | devices.variables(place.leases)
        threads = max(1, place.millicpus // 1000 // processes)
        defaults = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
        if (start.world_size > 1 or start.elastic) and not batch:
            added["MASTER_ADDR"] = "127.0.0.1"  # until the nodes of a gang have agreed on theirs
            added |= _torchrun_variables(start, rank, local_rank)
            # Without these, Lightning and accelerate ignore the other ranks, and each trains alone.
            defaults["PL_TRAINER_NUM_NODES"] = str(start.node_count)
            if added["HIRSEL_DEVICE"] == "cpu":  # cards they count for themselves
                defaults |= {"ACCELERATE_USE_CPU": "true", "PL_TRAINER_DEVICES": str(len(start.places))}
        fraction, caps = devices.framework_caps(place.leases, base)
        defaults |= caps
        if start.auto_share:  # or these frameworks' peaks would be whatever they were allowed
            defaults |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
        env = base | {name.encode(): value.encode() for name, value in added.items()}
        for name, value in defaults.items():
            add_default(env, name.encode(), value.encode())
        setups[rank] = RankSetup(env, fraction, device_files=devices.files(place.leases))
    return setups


def add_default(env: dict[bytes, bytes], name: bytes, value: bytes) -> None:
    """Set a variable unless the submitter did."""
    if name not in env:
        env[name] = value
        env[_LISTED] = (env.get(_LISTED, b"") + b"," + _entry(name, value)).lstrip(b",")


def split_defaults(env: Mapping[bytes, bytes]) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
    """Return the variables that `add_default` did not set, and those that are still as it set them."""
    listed = set(env.get(_LISTED, b"").split(b","))
    defaults = {name: value for name, value in env.items() if _entry(name, value) in listed}
    return {name: value for name, value in env.items() if name not in defaults and name != _LISTED}, defaults


def _entry(name: bytes, value: bytes) -> bytes:
    """Name a default with its checksum, to tell it from a value that the job has since set for itself."""
    return b"%s:%x" % (name, zlib.crc32(value))


def _torchrun_variables(start: Start, rank: int, local_rank: int) -> dict[str, str]:
    values = {
        "RANK": rank,
        "WORLD_SIZE": start.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": len(start.places),
        "GROUP_RANK": start.node_rank,
        "NODE_RANK": start.node_rank,
        "GROUP_WORLD_SIZE": start.node_count,
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": start.world_size,
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": f"hirsel-{start.job}-{start.tasks[0].index}",
        "TORCHELASTIC_RESTART_COUNT": start.tasks[0].attempt - 1,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # rank 0 hosts the rendezvous itself
    }
    return {name: str(value) for name, value in values.items()}
