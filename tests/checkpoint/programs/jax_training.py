"""Prints the second step's state, unbroken, resumed and loaded into nothing, and a changed shape's error."""

import json
import sys

import jax
import optax

from hirsel.checkpoint import Checkpointer, Mismatch, load

rule = optax.chain(optax.clip(1.0), optax.inject_hyperparams(optax.adam)(0.1))


def made():
    weights = {"w": jax.numpy.ones(3), "half": jax.numpy.ones(2, "bfloat16")}
    others = {"old": jax.random.PRNGKey(1), "weak": jax.numpy.full(2, 0.5)}
    return {"weights": weights, "optax": rule.init(weights), "key": jax.random.key(0, impl="rbg")} | others


@jax.jit
def step(state):
    key, draw = jax.random.split(state["key"])
    noise = jax.tree.map(lambda w: w * jax.random.normal(draw).astype(w.dtype), state["weights"])
    updates, moments = rule.update(noise, state["optax"])
    return state | {"weights": optax.apply_updates(state["weights"], updates), "optax": moments, "key": key}


with Checkpointer(saved := step(made()), sys.argv[1]) as checkpoints:
    checkpoints.save(1)
with Checkpointer(resumed := made(), sys.argv[1]) as checkpoints:
    checkpoints.maybe_resume()
for name in ("rebound", "updated"):
    with Checkpointer(state := {name: jax.numpy.ones(3)}, f"{sys.argv[1]}-{name}") as checkpoints:
        for _ in checkpoints.steps(1):
            (state if name == "updated" else {})[name] = state[name] + 1
load(fresh := dict.fromkeys(saved), sys.argv[1])
assert jax.tree.structure(fresh) == jax.tree.structure(saved)
try:
    load({"weak": jax.numpy.ones(3)}, sys.argv[1])
except Mismatch as error:
    print(json.dumps([*(repr(step(state)) for state in (saved, resumed, fresh)), str(error)]))
