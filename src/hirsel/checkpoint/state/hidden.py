"""This module decides what a save keeps of the things that objects hold outside their `state_dict()`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from hirsel.checkpoint.errors import Unstorable, some
from hirsel.checkpoint.format.hidden import Held, Hidden
from hirsel.checkpoint.format.tree import child, shown
from hirsel.checkpoint.state import holders, instances, modules, torch_internals
from hirsel.checkpoint.state.baselines import Root, baseline_of
from hirsel.checkpoint.state.holders import DATA, EMPTY, GRADIENT, HOOKS, STRIDES, Holder
from hirsel.checkpoint.state.outlines import Outline
from hirsel.checkpoint.state.wrappers import bucket_order, is_optimizer_or_scheduler, unwrapped


def key_of(root: str, *paths: str) -> str:
    """Return the key in the state of something within a root."""
    for path in filter(None, paths):
        root = child(root, path)
    return root


def lost_warning(names: list[str], tense: str) -> str:
    return (
        f"{some(list(map(shown, names)))} changed in training, and {tense} restored: a checkpoint cannot "
        f"hold {'it' if len(names) == 1 else 'them'}, so a resumed run may differ from an unbroken one"
    )


class HiddenWalk:
    """This walks the roots of one capture. Encoding an attribute may add roots, which are walked in turn."""

    def __init__(
        self, roots: list[Root], encode: Callable[[Any, str], Any], ranks: int, in_training: bool
    ) -> None:
        self._roots, self._encode, self._ranks, self._in_training = roots, encode, ranks, in_training
        self._listed = 0
        self._visited: set[tuple[bool, int]] = set()
        self._keys: dict[int, str] = {}
        self.lost: list[str] = []

    def key_in_state(self, value: Any) -> str | None:
        """Return the key of an object or a parameter that the state holds in its own right."""
        for root in self._roots[self._listed :]:
            self._keys.setdefault(id(root.value), root.name)
            for holder in root.holders:
                if holder.role in ("module", "parameter"):
                    self._keys.setdefault(id(holder.owner), key_of(root.name, holder.path))
        self._listed = len(self._roots)
        return self._keys.get(id(value))

    def walk(self) -> dict[str, Hidden]:
        for root in [root for root in self._roots if not root.holders]:
            for key, part in holders.parts_within(root.value).items():
                if self.key_in_state(unwrapped(part)[0]) is None:
                    self._roots.append(Root(child(root.name, key), part, is_within=True))
        return {root.name: self._root(root) for root in self._roots if root.holders}

    def _root(self, root: Root) -> Hidden:
        baseline, hidden = baseline_of(root, self._in_training), Hidden()
        if is_optimizer_or_scheduler(root.value):
            hidden.kind = holders.kind_of(root.value)
        if root.nodes:
            hidden.growth = modules.growth_since(baseline.layout, modules.layout_of(root.nodes))
            hidden.regrouped = baseline.has_moved(root.paths)
            nested = ((node.path, bucket_order(node.ddp, self._ranks)) for node in root.nodes[1:] if node.ddp)
            hidden.buckets = {path: order for path, order in nested if order}
        if groups := root.groups():
            hidden.regrouped = not baseline.has_groups(groups)
            hidden.groups = [list(map(self.key_in_state, group)) for group in groups]
        for holder in root.holders:
            mark = (holder.role == "buffers", id(holder.owner))
            if mark in self._visited or (holder.role == "optimized" and self.key_in_state(holder.owner)):
                continue
            self._visited.add(mark)
            part = hidden.growth.get(holder.path)
            before = {} if part and part.role == "module" else baseline.held.get(holder.id)
            hidden.held[holder.id] = self._holder(root, holder, before, is_new=bool(part))
        for holder in baseline.restrided(root):
            hidden.held.setdefault(holder.id, {})[STRIDES] = Held("lost", str(holder.owner.stride()))
            self.lost.append(key_of(root.name, holder.path, STRIDES))
        return hidden

    def _holder(
        self, root: Root, holder: Holder, before: dict[str, Outline] | None, is_new: bool
    ) -> dict[str, Held]:
        values, before, found = holders.values_of(holder), before or {}, {}
        if root.is_within:
            values.pop(DATA, None)
        if is_new and holder.role == "module":
            tables = torch_internals.tables(holder.owner).items()
            empty = [[role, key] for role, table in tables for key, part in table.items() if part is None]
            found[EMPTY] = Held("same", "", empty)
        for key, value in values.items():
            outline = root.outliner.outline(value)
            is_same = outline == before.get(key) and key != GRADIENT
            if is_same and outline.content != "arrays":
                if outline.content == "plain" and key != HOOKS:
                    found[key] = Held("same", outline.text)
                continue
            name = key_of(root.name, holder.path, "" if key == DATA else key)
            if key != HOOKS and (outline.content != "opaque" or (is_new and instances.is_code(value))):
                with contextlib.suppress(Unstorable):
                    found[key] = Held(
                        "same" if is_same else "changed", outline.text, self._encode(value, name)
                    )
            if key not in found and not is_same:
                found[key] = Held("lost", outline.text)
                self.lost.append(name)
        for key in before.keys() - values.keys():
            if key == HOOKS:
                found[key] = Held("lost", "")
                self.lost.append(key_of(root.name, holder.path, key))
            elif before[key].content != "opaque" and key != DATA:
                found[key] = Held("removed", "")
        return found
