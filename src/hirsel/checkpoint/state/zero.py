"""This module handles `ZeroRedundancyOptimizer`, whose `state_dict()` needs all of its state on one rank.

Each rank saves only the state of its own parameters, under their indices among all the parameters.
"""

from __future__ import annotations

import sys
from typing import Any

from hirsel.checkpoint.state import tensors


def is_zero(value: Any) -> bool:
    package = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return package is not None and isinstance(value, package.ZeroRedundancyOptimizer)


def local_optimizer(zero: Any) -> Any:
    if not isinstance(local := getattr(zero, "optim", None), tensors.imported().optim.Optimizer):
        raise ValueError("with overlap_with_ddp=True it has no optimizer whose state can be loaded")
    return local


def indices_of(zero: Any) -> dict[int, int]:
    """Return each parameter's index among all, by its id."""
    return {id(each): index for index, each in enumerate(p for g in zero.param_groups for p in g["params"])}


def local_state(zero: Any) -> dict[str, Any]:
    indices, local = indices_of(zero), local_optimizer(zero)
    groups = [group | {"params": [indices[id(p)] for p in group["params"]]} for group in zero.param_groups]
    return {"state": {indices[id(p)]: items for p, items in local.state.items()}, "param_groups": groups}
