"""This module says which releases can work together."""

from __future__ import annotations

import hirsel
from hirsel.model.errors import Conflict
from hirsel.model.text import printable

PROTOCOL = 2
"""The controller and its agents speak this. It rises only for a change that an older peer would misread."""


def check_protocol(peer: str, protocol: object, version: object) -> None:
    """Refuse, at the controller, a peer that speaks another protocol."""
    if str(protocol) != str(PROTOCOL):
        raise Conflict(
            printable(f"{peer} runs Hirsel {version} (protocol {protocol})")
            + f", and the controller runs Hirsel {hirsel.__version__} (protocol {PROTOCOL}); "
            "install the same release on both"
        )
