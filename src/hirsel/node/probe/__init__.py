"""The probe reads the node's cards through a child process, because a sick GPU hangs or crashes its caller.

`probe` drives the children, which `process` starts and `child` implements, with the messages of `protocol`.
`health`, `numbering`, `selection` and `survey` decide, with no I/O and no clock.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hirsel.node.probe.probe import Probe

__all__ = ["Probe"]


def __getattr__(name: str) -> object:
    # The child imports this package too, and must not pay for asyncio.
    if name == "Probe":
        from hirsel.node.probe.probe import Probe

        return Probe
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
