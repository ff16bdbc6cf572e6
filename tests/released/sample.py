"""The state that the kept checkpoints hold. As a program, under MPI, it saves that state."""

import numpy as np

from hirsel.checkpoint import Checkpointer, PerRank, Sharded

STEP = 3
FIELD = np.arange(60, dtype="float64").reshape(10, 6) / 7
PLAIN = {
    "none": None,
    "flag": True,
    "huge": 2**80,
    "floats": [0.1, float("inf"), -0.0],
    "text": "naïve ✓",
    "bytes": b"\0\xff",
    "nested": {1: (2, {"three"}), "list": [[], {}]},
}


def arrays():
    return {
        "float32": np.linspace(-1, 1, 12, dtype="float32").reshape(3, 4),
        "int64": np.array([-(2**62), 0, 2**62]),
        "bool": np.array([True, False, True]),
        "complex": np.array([1 + 2j, -3j]),
        "scalar": np.array(7, dtype="uint8"),
        "empty": np.zeros((0, 3), dtype="float16"),
    }


def rows_of(rank, ranks):
    return slice(len(FIELD) * rank // ranks, len(FIELD) * (rank + 1) // ranks)


def own_value(rank):
    return {"rank": rank, "losses": [rank + 0.5, rank + 0.25]}


class Counter:
    def __init__(self, count):
        self.count = count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


if __name__ == "__main__":
    from mpi4py import MPI

    rank, ranks = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    rows = rows_of(rank, ranks)
    state = {
        "plain": PLAIN,
        "arrays": arrays(),
        "object": Counter(42),
        "generator": np.random.default_rng(5),
        "field": Sharded(FIELD[rows].copy(), global_shape=FIELD.shape, offset=(rows.start, 0)),
        "own": PerRank(own_value(rank)),
    }
    with Checkpointer(state, every=None) as checkpoints:
        for _ in checkpoints.steps(STEP):
            pass
