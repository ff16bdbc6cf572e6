"""This module finds the ranks that a program runs with. It imports neither MPI nor PyTorch."""

from __future__ import annotations

import os
import sys
from typing import Any

from hirsel.checkpoint.ranks.gloo import GlooWire
from hirsel.checkpoint.ranks.mpi import MpiWire
from hirsel.checkpoint.ranks.wire import SingleRankWire, Wire
from hirsel.model.errors import BadRequest

_LAUNCHERS_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def find(comm: Any) -> Any:
    """Return the communicator or process group to use, or `False` for a rank that works alone."""
    if comm is not None:
        return comm
    dist, mpi = sys.modules.get("torch.distributed"), sys.modules.get("mpi4py.MPI")
    has_group = dist is not None and dist.is_available() and dist.is_initialized()
    has_mpi = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    if dist and has_group and dist.get_world_size() > 1:
        return dist.group.WORLD
    if mpi and has_mpi and mpi.COMM_WORLD.Get_size() > 1:
        return mpi.COMM_WORLD
    for name in _LAUNCHERS_COUNTS:
        if (count := os.environ.get(name, "")).isdecimal() and int(count) > 1 and not has_group:
            raise BadRequest(
                f"{name} is {count}, but the ranks are not connected: first call "
                "torch.distributed.init_process_group(), or import mpi4py.MPI under an MPI launcher. "
                "For ranks that each work alone, pass comm=False and give each a path of its own"
            )
    return False


def place_in(comm: Any) -> tuple[int, int]:
    """Return this rank's number, and the count of ranks."""
    if comm is False:
        return 0, 1
    if _is_mpi(comm):
        return comm.Get_rank(), comm.Get_size()
    if _is_group(comm):
        return comm.rank(), comm.size()
    if hasattr(comm, "new_wire"):
        return comm.rank, comm.size
    raise BadRequest(
        "comm is an mpi4py communicator or a torch process group that this rank is in, or False to work "
        f"alone; not {type(comm).__name__}"
    )


def new_wire(comm: Any, timeout: float) -> Wire:
    """Open a private transport between the ranks. Every rank must call this."""
    if place_in(comm)[1] == 1:
        return SingleRankWire()
    if _is_mpi(comm):
        return MpiWire(comm, timeout)
    if _is_group(comm):
        return GlooWire(comm, timeout)
    wire: Wire = comm.new_wire(timeout)
    return wire


def _is_mpi(comm: Any) -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return mpi is not None and isinstance(comm, mpi.Intracomm) and comm != mpi.COMM_NULL


def _is_group(comm: Any) -> bool:
    dist = sys.modules.get("torch.distributed")
    return dist is not None and dist.is_available() and isinstance(comm, dist.ProcessGroup)
