"""This module lets an object that never changes remember the latest answers of its methods.

Other caches use `lru_cache`, which does not suit objects that a pass makes by the thousand. On the class it
would keep old ones alive, and on each instance it makes a cycle, whose collection slows backfill by half.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

_Key = TypeVar("_Key")
_Answer = TypeVar("_Answer")
MAX_ANSWERS = 2048


def memoized(method: Callable[[Any, _Key], _Answer]) -> Callable[[Any, _Key], _Answer]:
    """Keep a method's answers in its instance's `_answers`, from which the oldest are dropped."""

    def answer(self: Any, key: _Key) -> _Answer:
        answers: dict[object, _Answer] = self._answers
        if (found := answers.get((method, key))) is None:
            found = answers[method, key] = method(self, key)
            if len(answers) > MAX_ANSWERS:
                del answers[next(iter(answers))]
        return found

    return answer
