"""Which faults a seed gives, in what order and for how long. No I/O."""

import random
from typing import NamedTuple

from soak.testbed import REQUEUE_AFTER

WEIGHTS = {
    "kill controller": 2,
    "kill agent": 3,
    "kill keeper": 3,
    "kill agent and keeper": 1,
    "kill host": 1,
    "kill probe": 4,
    "kill dvm": 3,
    "kill rank": 6,
    "pause controller": 2,
    "pause agent": 3,
    "pause keeper": 3,
    "pause agent and keeper": 1,
    "pause probe": 4,
    "pause dvm": 3,
    "pause rank": 5,
    "cut network": 3,
    "cut link": 2,
    "fill disk": 3,
    "lose card": 5,
    "damage checkpoint": 3,
    "reboot controller": 0.5,
    "reboot host": 1,
    "restore controller": 0.5,
    "shift controller's clock": 1,
    "shift host's clock": 2,
    "interrupt trainer": 0.5,
}
BASIC_FAULTS = tuple(WEIGHTS)[: tuple(WEIGHTS).index("reboot controller")]
KEEPER_KILLS = ("kill keeper", "kill agent and keeper", "kill host")
RESTARTS = ("kill controller", "kill agent", *KEEPER_KILLS)
RESTARTS += ("reboot controller", "reboot host", "restore controller")
LONG = 3.0 * REQUEUE_AFTER
"""Long enough for a node to be found silent, and then for its jobs to be requeued."""


class Fault(NamedTuple):
    kind: str
    gap: float
    """Seconds after the fault before it."""
    lasts: float
    seed: int
    """Chooses its victim."""


def plan(count, seed, gap, kinds=tuple(WEIGHTS)):
    """Each kind comes once before any comes twice. The last fifth restart no daemon, so a leak can show."""
    dice = random.Random(seed)
    chosen = dice.sample(kinds, len(kinds))[:count]
    while len(chosen) < count:
        (kind,) = dice.choices(kinds, [WEIGHTS[each] for each in kinds])
        if kind not in RESTARTS or len(chosen) < 0.8 * count or set(kinds) <= set(RESTARTS):
            chosen.append(kind)
    faults = []
    for at, kind in enumerate(chosen):
        long = dice.random() < 0.12 or (kind == "cut network" and at < len(kinds))
        lasts = dice.uniform(LONG, LONG + 3) if long else dice.uniform(0.1, 3)
        faults.append(Fault(kind, dice.uniform(0, 2 * gap), lasts, dice.getrandbits(32)))
    return faults
