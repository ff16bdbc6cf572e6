"""This module restores what objects hold outside their `state_dict()`, or else names it in a warning."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import msgspec

from hirsel.checkpoint.errors import Mismatch, some
from hirsel.checkpoint.format import tree
from hirsel.checkpoint.format.hidden import Held, Hidden
from hirsel.checkpoint.format.tree import shown
from hirsel.checkpoint.loading import objects
from hirsel.checkpoint.loading.arrays import template_of
from hirsel.checkpoint.loading.changes import Make, ready
from hirsel.checkpoint.state import holders, instances
from hirsel.checkpoint.state.baselines import Root
from hirsel.checkpoint.state.hidden import key_of, lost_warning
from hirsel.checkpoint.state.holders import DATA, EMPTY, GRADIENT, HOOKS, STRIDES, Holder

if TYPE_CHECKING:
    from hirsel.checkpoint.loading.matching import Matcher


class HiddenRestoration:
    """This plans the hidden state of each object that the matcher has met, or meets on the way."""

    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._lost: list[str] = []
        self._kept: list[str] = []

    def plan(self) -> None:
        matcher = self._matcher
        for name, value in matcher.session.roots:
            matcher.session.plan_deferred()
            hidden = matcher.session.hidden.get(name)
            if hidden and (matcher.session.whole or hidden.growth):
                self._root(Root(name, value), hidden)
        if self._lost:
            matcher.changes.warnings.append(lost_warning(self._lost, "could not be"))
        if self._kept:
            matcher.changes.warnings.append(
                f"the program now makes {some(list(map(shown, self._kept)))} differently from the run that "
                "was saved, and its new values are kept"
            )

    def _root(self, root: Root, hidden: Hidden) -> None:
        if hidden.kind and hidden.kind != (kind := holders.kind_of(root.value)):
            self._matcher.changes.warnings.append(
                f"{shown(root.name)} is of type {kind}, but was saved as {shown(hidden.kind)}. If training "
                "replaces it, have the program do that before it resumes"
            )
        found = {holder.id: holder for holder in root.holders}
        for holder in root.holders:
            if holder.role == "module":
                found.setdefault((buffers := holders.buffers_holder(holder)).id, buffers)
        for id_, holder in found.items():
            # `load` restores only `state_dict()`, and what a module that training added needs to work.
            if id_ in hidden.held and (self._matcher.session.whole or hidden.growth.get(holder.path)):
                self._holder(root, holder, hidden.held[id_])
        for node in root.nodes if self._matcher.session.same_ranks else ():
            if node.ddp is not None and node.path in hidden.buckets:
                name = key_of(root.name, node.path)
                objects.restore_buckets(self._matcher, node.ddp, hidden.buckets[node.path], name)

    def _holder(self, root: Root, holder: Holder, saved: dict[str, Held]) -> None:
        if holder.role == "optimized" and self._matcher.session.holds(holder.owner):
            self._lost.append(key_of(root.name, holder.path))  # training had replaced it in its module alone
            return
        values = holders.values_of(holder)
        if GRADIENT in values and holder.role in ("parameter", "optimized"):
            saved = {GRADIENT: Held("removed", "")} | saved
        for key, held in saved.items():
            live = values.get(key, msgspec.UNSET)
            is_alike = key in values and root.outliner.outline(live).text == held.outline
            if key == HOOKS and key not in values and not held.outline:
                continue
            if key == STRIDES and str(holder.owner.stride()) == held.outline:
                continue
            if key == EMPTY or (is_alike and (held.node is None or instances.is_code(live))):
                continue
            name = key_of(root.name, holder.path, "" if key == DATA else key)
            if held.status == "lost":
                self._lost.append(name)
            elif held.status == "same" and not is_alike:
                self._kept += [name] * (key in values)
            elif make := self._value(holder, key, held, live, name, is_alike):
                put = functools.partial(holders.put, holder, key)
                self._matcher.changes.risky(name, make, put, ready(live))

    def _value(self, holder: Holder, key: str, held: Held, live: Any, name: str, alike: bool) -> Make | None:
        matcher, like = self._matcher, None if live is msgspec.UNSET else live
        if held.status == "removed":
            return ready(msgspec.UNSET)
        saved = tree.decode(held.node, matcher.classes)
        try:
            if key == GRADIENT and holder.role in ("parameter", "optimized"):
                return self._gradient(saved, holder.owner, name)
            if alike or matcher.is_replaceable(like):
                return matcher.place(saved, like, name)
            return matcher.new(saved, like, name, loosely=True)
        except Mismatch:
            self._lost.append(name)
            return None

    def _gradient(self, saved: Any, parameter: Any, name: str) -> Make | None:
        """A gradient that exists is filled, as it may be a view. A new one has its parameter's layout."""
        if not self._matcher.session.whole:
            return None
        if isinstance(saved, tree.ArrayRef) and (local := template_of(parameter, name)):
            arrays = self._matcher.arrays
            arrays.box_for(
                entry := arrays.entry(saved), msgspec.structs.replace(local, dtype=entry.dtype), name
            )
            live = template_of(parameter.grad, name)
            if live and live.dtype == entry.dtype and not arrays.fill(saved, live, parameter.grad, name):
                return None
        return self._matcher.new(saved, parameter, name, loosely=True)
