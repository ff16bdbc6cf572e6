"""What is added to, and taken from, the submitter's environment for one rank. No I/O."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping

from hirsel.model.gpus.cards import Card, cuda_uuid
from hirsel.model.gpus.memory_caps import cap_bytes, caps_for
from hirsel.model.launcher_env import STEP_VARIABLES
from hirsel.model.messages import Start
from hirsel.model.records import DeviceAssignment
from hirsel.node.launch.protocol import RankSetup
from hirsel.node.launch.slurm_environment import in_allocation

_RANK_VARIABLES = re.compile(
    rb"RANK|WORLD_SIZE|(LOCAL|GROUP|ROLE)_(RANK|WORLD_SIZE)|NODE_RANK|ROLE_NAME|MASTER_(ADDR|PORT)"
    rb"|TORCHELASTIC_\w+|HIRSEL_(ARRAY_INDEX|HOSTFILE|RANK_GPU_UUIDS)"
)
_LISTED = b"HIRSEL_ADDED"
"""Lists the defaults that were added, so that a job submitted from this one gets defaults of its own."""
_NEVER_INHERITED = frozenset(
    (_LISTED, b"HIRSEL_PROGRESS", b"HIRSEL_RESUME_FROM", b"HIRSEL_GPU_CAP", b"HIRSEL_GPU_CAP_FRACTION")
)


def rank_setups(
    start: Start, node: str, cards: Mapping[str, Card], agents: Mapping[bytes, bytes] | None = None
) -> dict[int, RankSetup]:
    """`agents` is the agent's own environment, which says what allocation the node is in."""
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
    if agents and b"SLURM_JOB_ID" in agents:
        base = in_allocation(base, agents, start)
    if start.hosts is not None:
        base[b"HIRSEL_RANK_GPU_UUIDS"] = ";".join(",".join(uuids) for _, uuids in start.hosts).encode()
    places = start.places
    held = [place.leases for place in places.values() if place.leases and place.leases[0].kind != "mig"]
    visible = list(
        dict.fromkeys([own[0].uuid for own in held] + [lease.uuid for own in held for lease in own])
    )
    setups = {}
    for local_rank, (rank, place) in enumerate(places.items()):
        added = {"HIRSEL_JOB_ID": str(start.job), "HIRSEL_NODE": node}
        # A CUDA process can use only one MIG instance.
        alone = not place.leases or place.leases[0].kind == "mig"
        added |= _device_variables(place.leases, [x.uuid for x in place.leases] if alone else visible, cards)
        defaults = {"OMP_NUM_THREADS": str(max(1, place.millicpus // 1000)), "PYTHONUNBUFFERED": "1"}
        if start.world_size > 1 or start.elastic:
            added["MASTER_ADDR"] = "127.0.0.1"  # until the nodes of a gang have agreed on theirs
            added |= _torchrun_variables(start, rank, local_rank)
            if added["HIRSEL_DEVICE"] == "cpu":  # or accelerate ignores the ranks, and each trains alone
                defaults["ACCELERATE_USE_CPU"] = "true"
        fraction = None
        shares = [x for x in place.leases if x.kind == "share" and x.card_uuid in cards]
        if sizes := [(x.memory_bytes, cards[x.card_uuid].total_bytes) for x in shares]:
            gang = start.world_size > 1 or len(start.hosts or ()) > 1 or len(sizes) > 1
            # One cap holds for every card that a framework sees.
            fraction, caps = min((caps_for(*each, gang) for each in sizes), key=lambda each: each.fraction)
            cap = str(min(cap_bytes(*each, gang) for each in sizes))
            added |= {"HIRSEL_GPU_CAP": cap, "HIRSEL_GPU_CAP_FRACTION": str(fraction)}
            defaults |= caps | {"CUPY_GPU_MEMORY_LIMIT": cap}
            if b"XLA_CLIENT_MEM_FRACTION" in base:  # JAX raises if it finds both
                del defaults["XLA_PYTHON_CLIENT_MEM_FRACTION"]
        env = base | {name.encode(): value.encode() for name, value in added.items()}
        for name, value in defaults.items():
            add_default(env, name.encode(), value.encode())
        setups[rank] = RankSetup(env, fraction)
    return setups


def add_default(env: dict[bytes, bytes], name: bytes, value: bytes) -> None:
    """Set a variable unless the submitter did."""
    if name not in env:
        env[name] = value
        env[_LISTED] = (env.get(_LISTED, b"") + b"," + _entry(name, value)).lstrip(b",")


def _entry(name: bytes, value: bytes) -> bytes:
    """With its checksum, a default is told from a value that the job has since set for itself."""
    return b"%s:%x" % (name, zlib.crc32(value))


def _device_variables(
    own: tuple[DeviceAssignment, ...], visible: list[str], cards: Mapping[str, Card]
) -> dict[str, str]:
    numbers = [card.cuda_index if (card := cards.get(uuid)) else None for uuid in visible]
    real = bool(own) and not own[0].simulated
    variables = {
        "HIRSEL_DEVICE": f"cuda:{visible.index(own[0].uuid)}" if real else "cpu",
        "HIRSEL_GPU_UUIDS": ",".join(lease.uuid for lease in own),
        "HIRSEL_GPU_MEMORY": ",".join(str(lease.memory_bytes) for lease in own),
        "CUDA_VISIBLE_DEVICES": ",".join(map(cuda_uuid, visible)),
        "NVIDIA_VISIBLE_DEVICES": ",".join(visible),
    }
    if visible and None not in numbers:  # some programs call int() on each entry
        variables |= {"CUDA_VISIBLE_DEVICES": ",".join(map(str, numbers)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    return variables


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
