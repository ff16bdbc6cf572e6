"""Looking at checkpoint folders, damaging them, and a state whose right contents are known at every step."""

import json

import numpy as np

from hirsel.checkpoint import PerRank, Sharded
from hirsel.checkpoint.format.manifest import VERSION
from hirsel.checkpoint.format.shard import checksum

ROWS, COLUMNS = 61, 1024


def generations(path):
    """Oldest first."""
    return sorted(folder for folder in path.glob("*-step-*-attempt-*"))


def steps_in(path):
    committed = (folder for folder in generations(path) if (folder / "manifest.json").exists())
    return [int(folder.name.split("-")[2]) for folder in committed]


def flip(path, offset=None, bit=0):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1 << bit
    path.write_bytes(data)


def body_of(generation):
    return json.loads((generation / "manifest.json").read_text())["checkpoint"]


def forge(generation, body, version=VERSION):
    """A manifest with a right checksum, as a buggy writer would make it."""
    text = body if isinstance(body, str) else json.dumps(body)
    seal = checksum(text.encode(), version)
    (generation / "manifest.json").write_text(
        f'{{"format":"hirsel-checkpoint","version":{version},"checksum":"{seal}","checkpoint":{text}}}'
    )


def state_at(step, rank=0, ranks=1):
    first, end = ROWS * rank // ranks, ROWS * (rank + 1) // ranks
    field = np.arange(ROWS * COLUMNS, dtype=np.float64).reshape(ROWS, COLUMNS)[first:end] * step
    return {
        "field": Sharded(field, (ROWS, COLUMNS), (first, 0)),
        "weights": np.arange(30_000, dtype=np.float32) * step,
        "plain": {"step": step},
        "log": PerRank([step], resize="first"),
    }


def advance(state, step, rank=0, ranks=1):
    new = state_at(step, rank, ranks)
    state["field"].value[...], state["weights"][...] = new["field"].value, new["weights"]
    state["plain"], state["log"] = new["plain"], new["log"]


def is_at(state, step, rank=0, ranks=1):
    right = state_at(step, rank, ranks)
    return (
        np.array_equal(state["field"].value, right["field"].value)
        and np.array_equal(state["weights"], right["weights"])
        and (state["plain"], state["log"].value) == (right["plain"], right["log"].value)
    )
