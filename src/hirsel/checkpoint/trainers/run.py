"""This module holds what the adapters share: one training's `Checkpointer`, and the order of a resume."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from hirsel.checkpoint.checkpointer import Checkpointer, load
from hirsel.checkpoint.errors import NoUsableCheckpoint, some, warn
from hirsel.checkpoint.marks import PerRank
from hirsel.checkpoint.state.generators import global_generators, global_states
from hirsel.checkpoint.trainers.callbacks import UnsavedAttributes
from hirsel.checkpoint.trainers.options import Options
from hirsel.checkpoint.trainers.position import Values, is_first_rank


class _Loop:
    """This stands in the state for the loop's own values, which its adapter collects and puts back."""

    def __init__(self, collect: Callable[[], Values]) -> None:
        self.collect = collect
        self.loaded: Values | None = None

    def state_dict(self) -> Values:
        return self.collect()

    def load_state_dict(self, values: Values) -> None:
        self.loaded = values


def newest_values(options: Options) -> Values | None:
    """Return the loop's values from the newest checkpoint, without reading its weights."""
    loop = _Loop(dict)
    with contextlib.suppress(NoUsableCheckpoint):  # the resume itself tells damage from an empty folder
        load({"trainer": PerRank(loop, "first")}, options.path, timeout=options.timeout)
    return loop.loaded


class Run:
    """A run is one call of `train` or `fit`, from the moment that its optimizers exist.

    A resume has two parts, since a framework runs its hooks and makes its data loaders between them. `resume`
    restores the objects, so that the hooks see them. `rejoin` undoes what the hooks did a second time.
    """

    def __init__(
        self,
        stack: contextlib.ExitStack[Any],
        options: Options,
        objects: Callable[[], Values],
        collect: Callable[[], Values],
        callbacks: Sequence[Any],
        others: Callable[[], Sequence[Any]],
    ) -> None:
        """`objects` gives the trainer's current ones, by key. Those that it gives now are saved.

        `others` gives the trainer, its data module and its data sets, whose attributes are only watched.
        """
        self._others = others
        self._objects, self._first_objects = objects, objects()
        self._callbacks, self._unsaved = callbacks, UnsavedAttributes(())
        self._changed_at_save: Values = {}
        self._loop = _Loop(
            lambda: collect() | {"unsaved": self._unsaved.changed(), "replaced": self._replaced()}
        )
        state = self._first_objects | {"trainer": PerRank(self._loop, "first")}
        if options.state is not None:
            state["state"] = options.state
        self._checkpoints = stack.enter_context(
            Checkpointer(
                state,
                options.path,
                options.every,
                options.keep,
                copies=options.copies,
                timeout=options.timeout,
            )
        )
        self._generators: Values = {}
        self._reported: int | None = None
        self._resumed: int | None = None

    def _replaced(self) -> list[str]:
        return [key for key, each in self._objects().items() if each is not self._first_objects.get(key)]

    def resume(self) -> Values | None:
        """Restore the state, and return the loop's values, or `None` if there is no checkpoint.

        The global generators are left as they were, so that a random split of the data comes out the same.
        """
        before = global_states()
        if values := self._restore():
            self._generators, self._changed_at_save = global_states(), values["unsaved"]
            _set_generators(before)
            if values["replaced"] and is_first_rank():
                warn(
                    f"{some(values['replaced'])} had been replaced in training, and could not be restored, "
                    "so the run will differ from an unbroken one"
                )
        return values

    def rejoin(self, after_users_hooks: bool) -> Values | None:
        """Finish the resume. After hooks that may have changed anything, restore and return all again."""
        if after_users_hooks:
            return self._restore()
        _set_generators(self._generators)
        return None

    def _restore(self) -> Values | None:
        # A fresh loop's values say nothing about which of them the checkpoint should have.
        collect, self._loop.collect = self._loop.collect, dict
        try:
            resumed = self._checkpoints.maybe_resume()
        finally:
            self._loop.collect = collect
        self._resumed = resumed.step if resumed else None
        values, self._loop.loaded = self._loop.loaded, None
        return values

    def reached(self, step: int) -> None:
        """Report the step, and save or stop if that is due. Only the first call at each step counts."""
        if self._reported is None:  # the hooks for the start have run
            self._unsaved = UnsavedAttributes(self._callbacks, self._others)
            if is_first_rank():
                self._unsaved.warn_of(self._changed_at_save)
        if step != self._reported:
            self._reported = step
            self._checkpoints.reached(step)

    def finish(self, step: int) -> None:
        """Save the end of the training, so that a later failure of the program does not repeat it."""
        if step != self._resumed:
            self.reached(step)
            if not self._checkpoints.wait() or self._checkpoints.stats()["committed_step"] != step:
                self._checkpoints.save(step)
        self._checkpoints.close()


def _set_generators(states: Values) -> None:
    for name, generator in global_generators(states).items():
        generator.set(states[name])
