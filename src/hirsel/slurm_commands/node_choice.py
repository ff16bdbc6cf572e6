"""This module turns partitions, constraints and lists of hosts into the nodes that a job may use."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from hirsel.model.batch.hostlists import expand
from hirsel.model.text import first_of, quoted
from hirsel.slurm_commands.errors import SlurmError, note
from hirsel.slurm_commands.gres import GpuKind
from hirsel.slurm_commands.resources import Layout
from hirsel.slurm_commands.site import Site, Terms

Node = dict[str, Any]
"""A node as `GET /v1/status` describes it."""
_MIB = 2**20
_DEEPEST = 32


class NodeChoice:
    """This holds the nodes that a job's flags allow. It asks the pool for its nodes only if it must."""

    def __init__(
        self, options: Mapping[str, str | None], site: Site, nodes: Callable[[], list[Node]]
    ) -> None:
        self._site, self._fetch = site, nodes
        self.partition = options.get("partition") or site.default_partition
        self._constraint = options.get("constraint") or ""
        self.named = list(dict.fromkeys(_hosts(options.get("nodelist"), options.get("nodefile"))))
        self._excluded = _hosts(options.get("exclude"), None)
        mapped = [site.partitions.get(name, ()) for name in self.partition.split(",")]
        self._partitions: list[Terms] = mapped if all(mapped) else []
        """A node must be in one of these. A partition that is not mapped has every node."""

    @cached_property
    def _all(self) -> list[Node]:
        return self._fetch()

    @cached_property
    def allowed(self) -> list[Node]:
        if unknown := [name for name in self.named if name not in {node["name"] for node in self._all}]:
            raise SlurmError(f"Invalid node name specified: the pool has no node {first_of(unknown, 5)}")
        constrained = self._meeting(self._constraint) if self._constraint else None
        return [
            node
            for node in self._all
            if (not self.named or node["name"] in self.named)
            and node["name"] not in self._excluded
            and (constrained is None or node["name"] in constrained)
            and (not self._partitions or any(_meets(node, terms) for terms in self._partitions))
        ]

    def options(self, nodes: int) -> dict[str, Any]:
        """Return `on` and `exclude`. Labels are kept where they can be, so nodes that join later count."""
        if 0 < len(self.named) < nodes:
            raise SlurmError(
                f"--nodelist with fewer names than the job's {nodes} nodes is not supported; name them all"
            )
        options: dict[str, Any] = {}
        if self._excluded:
            known = {node["name"] for node in self._all}
            if unknown := [name for name in self._excluded if name not in known]:
                note(f"--exclude: the pool has no node {first_of(unknown, 5)}")
            options |= {"exclude": names} if (names := sorted(known.intersection(self._excluded))) else {}
        limits: list[Terms | None] = [*self._partitions, *([None] if self.named else [])]
        if self._constraint and self._site.constraints.get(self._constraint) != ():
            limits.append(self._site.constraints.get(self._constraint))
        if len(limits) == 1 and limits[0]:
            return options | {"on": list(limits[0])}
        if limits and not self.allowed:
            raise SlurmError(
                "Requested node configuration is not available: no node meets all of --partition, "
                "--constraint, --nodelist and --exclude"
            )
        return options | {"on": [node["name"] for node in self.allowed]} if limits else options

    def has_room(self, layout: Layout, kind: GpuKind) -> bool:
        """Say whether the job would fit if the pool were empty."""
        nodes = self.fitting(layout, kind)
        if not layout.by_task or len(nodes) < layout.nodes:
            return len(nodes) >= layout.nodes

        def tasks_on(node: Node) -> int:
            has = node["cpus"], node["memory_bytes"] // _MIB, len(whole_cards(node, kind.model))
            needs = layout.cpus, layout.megabytes, layout.gpus
            return min(int(amount // each) for amount, each in zip(has, needs, strict=True) if each)

        return sum(map(tasks_on, nodes)) >= layout.ranks

    def fitting(self, layout: Layout, kind: GpuKind) -> list[Node]:
        """Return the nodes that are large enough. Only the pool can say how many MIG instances fit."""
        return [
            node
            for node in self.allowed
            if node["cpus"] >= layout.cpus
            and node["memory_bytes"] >= layout.megabytes * _MIB
            and (
                len(whole_cards(node, kind.model)) >= layout.gpus
                if kind.gpu == "1"
                else bool(node["gpus"]) or not layout.gpus
            )
        ]

    def _meeting(self, constraint: str) -> set[str]:
        """Return the names of the nodes that meet a constraint, which Slurm reads from left to right."""
        if re.search(r"[*\[\]]", constraint):
            raise SlurmError(f"--constraint={constraint}: counts and brackets are not supported")
        invalid = SlurmError(f"Invalid feature specification {quoted(constraint)}")
        outer: list[tuple[set[str], str]] = []
        names: set[str] = set()
        operator = "|"
        for token in re.findall(r"[&|,()]|[^\s&|,()]+", constraint):
            if bool(operator) == (token in "&|,)") or len(outer) > _DEEPEST or (token == ")" and not outer):
                raise invalid
            if token == "(":
                outer.append((names, operator))
                names, operator = set(), "|"
            elif token in "&|,":
                operator = token
            else:
                operand = names if token == ")" else self._with_feature(token)
                names, operator = outer.pop() if token == ")" else (names, operator)
                names, operator = names | operand if operator == "|" else names & operand, ""
        if operator or outer:
            raise invalid
        return names

    def _with_feature(self, feature: str) -> set[str]:
        """A feature is one that the config maps, a label, a label's value, or the model of a card."""
        if (terms := self._site.constraints.get(feature)) is not None:
            return {node["name"] for node in self._all if _meets(node, terms)}
        names = {
            node["name"]
            for node in self._all
            if any(feature in (value, f"{label}={value}") for label, value in node["labels"].items())
            or any(_is_model(card, feature) for card in node["gpus"])
        }
        if not names and "|" not in self._constraint:
            raise SlurmError(
                f"Invalid feature specification: --constraint={feature} is no node's label or GPU model; "
                f'map it in the config, with constraints = {{ "{feature}" = "LABEL=VALUE" }} under [slurm], '
                'or to "" for any node'
            )
        return names


def whole_cards(node: Node, model: str | None = None) -> list[dict[str, Any]]:
    cards = (card for card in node["gpus"] if not card["mig_mode"] and not card["for_guests"])
    return [card for card in cards if model is None or _is_model(card, model)]


def _is_model(card: dict[str, Any], model: str) -> bool:
    from hirsel.scheduling.resources.capacity import is_model

    return is_model(card["model"], (model,))


def _meets(node: Node, terms: Terms) -> bool:
    from hirsel.model.records import NodeInfo
    from hirsel.scheduling.resources.capacity import is_allowed

    info = NodeInfo(id=node["id"], name=node["name"], millicpus=0, memory_bytes=0, labels=node["labels"])
    return is_allowed(info, terms)


def _hosts(text: str | None, file: str | None) -> list[str]:
    """Read a list of hosts. As in Slurm, one with a slash in it is the name of a file."""
    if path := file or ("/" in (text or "") and text):
        from hirsel.config.files import read_text
        from hirsel.model.limits import MAX_CONFIG_BYTES

        text = re.sub(r"#.*", "", read_text(path, MAX_CONFIG_BYTES))
    return expand(text or "")
