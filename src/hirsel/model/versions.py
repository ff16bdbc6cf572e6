"""Which releases can work together."""

from __future__ import annotations

import hirsel
from hirsel.model.errors import Conflict
from hirsel.model.text import printable

PROTOCOL = 2
"""Between controller and agents. Raised only for a change that an older peer would misread."""


def check_protocol(peer: str, protocol: object, version: object) -> None:
    """Run by the controller."""
    if str(protocol) != str(PROTOCOL):
        raise Conflict(
            printable(f"{peer} runs Hirsel {version} (protocol {protocol})")
            + f", and the controller runs Hirsel {hirsel.__version__} (protocol {PROTOCOL}); "
            "install the same release on both"
        )
