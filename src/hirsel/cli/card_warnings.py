"""This module repeats, when a node starts, what `hirsel doctor` would warn of in its choice of cards."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from hirsel.cli.printing import say
from hirsel.client.line import Line
from hirsel.model.errors import HirselError
from hirsel.model.gpus.monitor_settings import warns_of_choice


def warn_of_card_choice(line: Line, nodes: Collection[str] | None = None) -> None:
    """Print the warnings of the named nodes, or of all, about `[node]` settings and CUDA_VISIBLE_DEVICES."""
    with contextlib.suppress(HirselError):  # the node has started, and the command must say so
        for finding in line.request("GET", "/v1/findings")["findings"]:
            subject, node = finding["subject"], finding["node"]
            if warns_of_choice(finding["level"], subject) and (nodes is None or node in nodes):
                where = f" on {node}" if nodes and len(nodes) > 1 else ""
                warning = f"warning: {subject}{where}: {finding['text']}"
                say("\n".join(filter(None, [warning, finding["advice"]])))
