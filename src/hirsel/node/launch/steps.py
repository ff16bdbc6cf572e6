"""This module works out the variables of a step's tasks, which run within a rank. It does no I/O."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from hirsel.model.channels import Process
from hirsel.model.gpus.cards import Card
from hirsel.model.gpus.vendors import Vendor
from hirsel.model.messages import Start
from hirsel.model.records import Placement
from hirsel.node.launch.devices import RankDevices
from hirsel.node.launch.environment import add_default, split_defaults

POOLS_CHECKPOINTS = b"HIRSEL_SLURM_CHECKPOINT_DIR"
"""This variable repeats HIRSEL_CHECKPOINT_DIR, so that a step can tell that the script has chosen another."""
_OF_THE_JOB = [
    b"SLURM_" + name
    for name in b"JOB_NAME JOB_PARTITION JOB_NODELIST NODELIST JOB_USER JOB_UID JOB_GID".split()
]
"""Slurm gives a step these even if `srun` lacks them, as it does under Snakemake."""


def show_cards(processes: Iterable[Process], cards: Mapping[str, Card], vendors: Iterable[Vendor]) -> None:
    """Give each process that has cards of its own the variables of a lone rank that holds them."""
    for process in processes:
        if process.cards is not None:
            alone = Start(
                job=0, name="", grant=0, tasks=[], places={0: Placement("", 0, leases=process.cards)}
            )
            devices = RankDevices(alone, cards, vendors)
            variables = devices.variables(process.cards)
            process.cap_fraction = devices.framework_caps(process.cards, {})[0]
            process.env |= {name.encode(): value.encode() for name, value in variables.items()}


def step_environment(
    given: Mapping[bytes, bytes], rank_env: Mapping[bytes, bytes], threads: int | None
) -> dict[bytes, bytes]:
    """Return a step's variables with Hirsel's own for this rank, and not for the one that started it."""
    chosen, (others, defaults) = split_defaults(given)[0], split_defaults(rank_env)
    env = {name: value for name, value in chosen.items() if name != b"HIRSEL_PROGRESS"}
    env |= {name: value for name, value in others.items() if name.startswith(b"HIRSEL_")}
    folder = chosen.get(b"HIRSEL_CHECKPOINT_DIR")
    if folder and folder != chosen.get(POOLS_CHECKPOINTS, folder):
        env[b"HIRSEL_CHECKPOINT_DIR"] = folder
        env.pop(b"HIRSEL_CHECKPOINT_ACCESS", None)  # the pool serves only its own folder
    env = {name: others[name] for name in _OF_THE_JOB if name in others} | env
    if threads:
        defaults[b"OMP_NUM_THREADS"] = b"%d" % threads
    for name, value in defaults.items():
        add_default(env, name, value)
    return env
