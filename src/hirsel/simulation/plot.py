"""This module draws a replay with matplotlib, which is optional."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from typing import Any

from hirsel.home.extras import install_command
from hirsel.model.errors import BadRequest
from hirsel.model.text import quoted_path

_ALLOCATED = "GPU allocated (%)"


class Plot:
    """A plot is one figure of a simulation, which is saved to the file that `--plot` names."""

    def __init__(self, path: str) -> None:
        """Refuse at once what would otherwise fail only after the replay."""
        if os.path.splitext(path)[1].lower() not in (".png", ".svg", ".pdf"):
            raise BadRequest(f"--plot {quoted_path(path)} must end in .png, .svg or .pdf")
        if not os.access(os.path.dirname(path) or ".", os.W_OK):
            raise BadRequest(f"cannot write {quoted_path(path)}: its folder is missing or read-only")
        try:
            figures = importlib.import_module("matplotlib.figure")
        except ImportError:
            raise BadRequest(
                f"--plot needs matplotlib; install it with `{install_command('plot')}`"
            ) from None
        self._path = path
        self._figure: Any = figures.Figure(figsize=(8, 5), layout="constrained")

    def fills(self, curves: Sequence[Sequence[tuple[float, float]]]) -> None:
        axes = self._figure.subplots()
        axes.plot([0, 100], [0, 100], ":", color="grey", label="Nothing dropped")
        for at, curve in enumerate(curves):
            axes.plot(*zip(*curve, strict=True), color="C0", lw=1, label=None if at else "Hirsel, by seed")
        axes.set(xlabel="GPU asked for (% of the pool)", ylabel=_ALLOCATED, title="Simulated fill")
        axes.legend()
        self._save()

    def timeline(self, points: Sequence[tuple[float, float, int]]) -> None:
        times, percents, waiting = zip(*points, strict=True)
        hours = [(at - times[0]) / 3600 for at in times]
        upper, lower = self._figure.subplots(2, sharex=True)
        upper.step(hours, percents, where="post", lw=1)
        upper.set(ylabel=_ALLOCATED, ylim=(0, 102), title="Simulated replay")
        lower.step(hours, waiting, where="post", lw=1, color="C1")
        lower.set(xlabel="Hours since the first job", ylabel="Jobs waiting")
        self._save()

    def _save(self) -> None:
        try:
            self._figure.savefig(self._path)
        except OSError as error:
            raise BadRequest(f"cannot write {quoted_path(self._path)}: {error.strerror}") from None
