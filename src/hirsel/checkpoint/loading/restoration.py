"""This module plans one rank's resume, and decides what becomes of per-rank values at another rank count."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any

import msgspec

from hirsel.checkpoint.errors import Damaged, Mismatch
from hirsel.checkpoint.format import tree
from hirsel.checkpoint.format.manifest import Manifest, Record
from hirsel.checkpoint.format.shard import as_vote, checksum
from hirsel.checkpoint.format.tree import ObjectRef, OwnRef, shown
from hirsel.checkpoint.loading.arrays import ArrayFiller, SavedArrays, template_of
from hirsel.checkpoint.loading.changes import Changes, copied
from hirsel.checkpoint.loading.classes import Classes
from hirsel.checkpoint.loading.hidden import HiddenRestoration
from hirsel.checkpoint.loading.matching import Matcher, unlike
from hirsel.checkpoint.loading.reads import Reads
from hirsel.checkpoint.loading.session import Session
from hirsel.checkpoint.marks import PerRank
from hirsel.checkpoint.ranks.channel import Channel
from hirsel.checkpoint.state import arrays
from hirsel.checkpoint.state.generators import Generator, generator_of, global_generators, is_subclassed
from hirsel.checkpoint.state.wrappers import is_stateful, unwrapped
from hirsel.model.text import counted


def first_records(manifest: Manifest, rank: int, ranks: int) -> set[int]:
    """Return the ranks whose records this rank needs, unless a PerRank's rule wants them all."""
    if ranks == len(manifest.shards):
        return {rank}
    return {0, rank} if rank < len(manifest.shards) else {0}


class Restoration:
    """This is one rank's resume from one checkpoint. It is planned first, and applied once it is read."""

    def __init__(self, manifest: Manifest, records: Mapping[int, Record], rank: int, ranks: int) -> None:
        self._manifest, self._records, self._rank, self._ranks = manifest, records, rank, ranks
        self._same = ranks == len(manifest.shards)
        self.reads, self._changes = Reads(manifest), Changes()
        self._filler = ArrayFiller(self.reads)
        self._generators: dict[str, Generator] = {}
        self._own_matchers: dict[int, Matcher] = {}
        self.lacks_records = False
        """The plan needs every old rank's record, and must be made again once those are read."""
        self.warnings = self._changes.warnings

    def close(self) -> None:
        """Undo a plan that was not applied, and let go of what was read.

        The matchers refer back to this object, so its buffer would otherwise last until a full collection.
        """
        self._changes.abandon()
        vars(self.reads).clear()
        vars(self._filler).clear()

    def plan(self, state: MutableMapping[Any, Any], whole: bool) -> None:
        """Unless `whole`, restore only the keys that the state has, and not the process's generators."""
        record = self._records[self._rank if self._same else 0]
        entries, saved = self._manifest.arrays | record.arrays, record.tree or self._manifest.tree
        self._session = Session(record.hidden, whole, self._same, self._own, self._every_ranks)
        self._classes = Classes(state)
        if not isinstance(saved := tree.decode(saved, self._classes), dict):
            raise Damaged("the tree of values is not a mapping")
        if not whole:
            saved = {key: item for key, item in saved.items() if key in state}
        (matcher := self._matcher(entries)).mapping(saved, state, "")
        HiddenRestoration(matcher).plan()
        if whole:
            saved_generators = self._records[self._rank if self._rank in self._records else 0].generators
            self._generators |= global_generators(saved_generators)

    def _matcher(self, entries: Mapping[str, Any]) -> Matcher:
        return Matcher(SavedArrays(entries, self._filler), self._changes, self._session, self._classes)

    def _own_matcher(self, rank: int) -> Matcher:
        if rank not in self._own_matchers:
            self._own_matchers[rank] = self._matcher(self._records[rank].arrays)
        return self._own_matchers[rank]

    def _saved(self, rank: int, name: str) -> Any:
        if name not in self._records[rank].values:
            raise Mismatch(f"the checkpoint has no value of {shown(name)} for rank {rank}")
        return tree.decode(self._records[rank].values[name], self._classes)

    def _every_ranks(self, saved: OwnRef) -> list[tuple[Matcher, Any]]:
        if not self._same and len(self._records) < len(self._manifest.shards):
            self.lacks_records = True
            return []
        ranks = [self._rank] if self._same else sorted(self._records)
        return [(self._own_matcher(rank), self._saved(rank, saved.name)) for rank in ranks]

    def _own(self, saved: OwnRef, live: Any, name: str) -> None:
        generator = generator_of(source := live.value if isinstance(live, PerRank) else live)
        if saved.is_generator and generator:
            self._generators[saved.name] = generator
            if is_subclassed(source):
                self._session.meet(saved.name, source)
        elif saved.is_generator or not isinstance(live, PerRank):
            raise unlike(name, saved, live)
        elif self._same or live.resize == "first":
            rank = self._rank if self._same else 0
            if make := self._own_matcher(rank).place(self._saved(rank, saved.name), live.value, name):
                self._changes.certain(name, make, lambda value: setattr(live, "value", value))
        elif live.resize is None:
            raise Mismatch(
                f"{shown(name)} is a PerRank saved by {counted(len(self._manifest.shards), 'rank')}, and now "
                f"there are {self._ranks}; give it a rule, as in PerRank(value, resize='first'), 'reset' or "
                "a function of (old_values, rank, ranks)"
            )
        elif callable(live.resize):
            self._resize(saved, live, name)

    def _resize(self, saved: OwnRef, live: Any, name: str) -> None:
        if len(self._records) < len(self._manifest.shards):
            self.lacks_records = True
            return
        olds = []
        for rank in sorted(self._records):
            value = self._saved(rank, saved.name)
            state = value.state if isinstance(value, ObjectRef) else value
            olds.append(self._own_matcher(rank).new(state, None, name))

        def make() -> Any:
            return live.resize([old() for old in olds], self._rank, self._ranks)

        if is_stateful(live.value):
            inner = unwrapped(live.value)[0]
            self._changes.risky(name, make, inner.load_state_dict, lambda: copied(inner.state_dict()))
        else:
            self._changes.certain(name, make, lambda value: _put(live, value, name))

    def apply(self, channel: Channel) -> None:
        alike = set(self._manifest.alike) if self._same else self._still_alike(channel)
        for name, generator in self._generators.items():
            self._restore_generator(name, generator, name in alike)
        self._changes.apply(channel, lambda: self._filler.fill(self._filler.targets))

    def _still_alike(self, channel: Channel) -> set[str]:
        """Return the generators that all ranks must go on sharing.

        With one old rank, the new ranks' seeds decide.
        """
        alike = self._manifest.alike
        if len(self._manifest.shards) > 1:
            return set(alike)
        states = [self._generators[name].get() if name in self._generators else None for name in alike]
        prints = [as_vote(checksum(repr(state).encode())) for state in states]
        return {name for name, same in zip(alike, channel.alike(prints), strict=True) if same}

    def _restore_generator(self, name: str, generator: Generator, alike: bool) -> None:
        is_new = self._rank >= len(self._manifest.shards)
        states = self._records[0 if is_new else self._rank].generators

        def make() -> Any:
            if name not in states:
                raise Mismatch(f"the checkpoint has no state for the random generator {shown(name)}")
            if alike or not is_new:
                return tree.decode(states[name])
            before = generator.get()
            origin = msgspec.json.encode([states[name], name, self._manifest.step, self._rank])
            generator.seed(int(checksum(origin), 16) >> 1)
            derived = generator.get()
            generator.set(before)
            return derived

        self._changes.risky(name, make, generator.set, generator.get)
        self._changes.certain(name, make, generator.set)  # again, as loading may have drawn from it


def _put(mark: PerRank[Any], value: Any, name: str) -> None:
    """Set the value in place where it fits, since the program may hold the old one under another name."""
    old = mark.value
    if isinstance(old, list) and isinstance(value, list):
        old[:] = value
    elif isinstance(old, dict) and isinstance(value, dict):
        items = dict(value)
        old.clear()
        old.update(items)
    elif (
        type(old) is type(value)
        and (local := template_of(old, name))
        and local.box is None
        and (old.shape, old.dtype) == (value.shape, value.dtype)
        and arrays.is_writable(local)
    ):
        arrays.copy(old, value)
    else:
        mark.value = value
