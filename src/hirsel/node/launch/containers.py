"""This module works out what the ranks of a job with `--image` need beyond any other rank."""

from __future__ import annotations

from collections.abc import Mapping

from hirsel.devices import nvidia
from hirsel.model.images import parse_reference
from hirsel.model.messages import Start
from hirsel.node.images.runtimes import PODMAN
from hirsel.node.launch.environment import add_default
from hirsel.node.launch.protocol import ContainerSetup, RankSetup

_MPI_DEFAULTS = {
    b"HOME": b"/tmp",
    b"OMPI_MCA_smsc": b"^cma",
    b"OMPI_MCA_btl_vader_single_copy_mechanism": b"none",
}
"""These turn off Open MPI's single copy, as a rank cannot read the memory of one in another namespace."""
_NO_SHARED_MEMORY = {b"OMPI_MCA_btl": b"^sm,vader"}
"""This turns off Open MPI's shared memory, which crashes when ranks in two containers have one pid."""


def add_containers(start: Start, setups: Mapping[int, RankSetup], runtimes: Mapping[str, str]) -> None:
    """Choose the runtime, and name each rank's real NVIDIA cards for it."""
    assert start.command is not None and start.command.container is not None
    image = start.command.container.image
    built_here = not image.startswith(b"/") and parse_reference(image.decode()).is_local
    runtime = PODMAN if built_here and PODMAN in runtimes else next(iter(runtimes), "")
    for number, setup in setups.items():
        real = any(not lease.simulated for lease in start.places[number].leases)
        visible = setup.env.get(nvidia.CONTAINER_VARIABLE.encode(), b"").decode()
        cards = tuple(visible.split(",")) if real and visible != nvidia.NVIDIA.none_visible else ()
        setup.container = ContainerSetup(runtime, runtimes.get(runtime, ""), cards, alone=len(setups) == 1)
        setup.cap_fraction = None  # the PyTorch in an image may be one that raises on the option
        if start.mpi:
            for name, value in (_MPI_DEFAULTS | (_NO_SHARED_MEMORY if runtime == PODMAN else {})).items():
                add_default(setup.env, name, value)
