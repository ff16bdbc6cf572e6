"""This module gives a rank the variables of its MPI world, whether a keeper or a rank wrapper starts it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

DESERTED = "a rank left the MPI world without calling MPI_Finalize"
_WIRING = re.compile(rb"PMIX_(?!PREFIX|MCA_)\w+|PRTE_LAUNCHED|OMPI_(?!MCA_|ALLOW_)\w+")


def wiring_of(environment: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Pick, from what a process started by the DVM inherits, what a rank needs to join its world."""
    return {name: value for name, value in environment.items() if _WIRING.fullmatch(name)}


def rank_defaults() -> dict[bytes, bytes]:
    # Open MPI 4 takes itself to be alone unless its own mpirun started it, or that check is left out.
    return {b"OMPI_MCA_schizo": b"^orte", b"HOME": os.fsencode(os.path.expanduser("~"))}
