"""What the benchmarks share: rounds, rows of the table, and running each benchmark apart from the rest.

A benchmark is a function that prints rows with `compare` or `limit`. Its file ends by handing it to `main`,
and is named in `all.py`.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import get_context
from statistics import median
from typing import NamedTuple, NoReturn, TypeVar

import psutil

T = TypeVar("T")
QUICK = "--quick" in sys.argv
"""Everything is small, to see that it runs. The figures then mean nothing."""
CRASHED = 3
"""The exit status of a file whose table has a row for each crash."""

_INTERRUPTS = signal.SIGINT, signal.SIGTERM


class CannotRun(Exception):
    """This machine lacks something, which the benchmark's row names."""


class Target(NamedTuple):
    """Of the ratio Hirsel / baseline, or of its inverse where that is named `faster`."""

    text: str
    holds: Callable[[float], bool] | None = None
    inverse: bool = False


NO_TARGET = Target("")


def at_least(ratio: float) -> Target:
    return Target(f"{ratio:g}x or more", lambda found: found >= ratio)


def within(ratio: float) -> Target:
    return Target(f"within {ratio:g}x", lambda found: found <= ratio)


def faster(ratio: float) -> Target:
    """For times."""
    return Target("faster" if ratio == 1 else f"{ratio:g}x faster", lambda found: found >= ratio, True)


def size(full: T, quick: T) -> T:
    return quick if QUICK else full


def interleave(rounds: int, *entrants: Callable[[], T]) -> list[list[T]]:
    """Call each in turn, round after round, and return what each gave."""
    results = [[entrant() for entrant in entrants] for _ in range(size(rounds, min(rounds, 2)))]
    return [list(column) for column in zip(*results, strict=True)]


def milliseconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


def figure(value: float, unit: str = "") -> str:
    """To three digits or more. A unit brings its own space, as " ms" does."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}{unit}"


def spread(values: Sequence[float], unit: str) -> str:
    middle, least, most = figure(median(values), unit), figure(min(values)), figure(max(values))
    return middle if len(values) == 1 else f"{middle} ({least} to {most})"


def compare(
    measure: str, ours: Sequence[float], peer: str, theirs: Sequence[float], unit: str, target: Target
) -> None:
    """A row from one value a round on each side. The median of the rounds' ratios is judged."""
    ratios = [b / a if target.inverse else a / b for a, b in zip(ours, theirs, strict=True)]
    row(
        measure,
        figure(median(ours), unit),
        f"{peer}: {figure(median(theirs), unit)}",
        spread(ratios, "x faster" if target.inverse else "x"),
        target.text,
        target.holds and target.holds(median(ratios)),
    )


def limit(measure: str, ours: Sequence[float], unit: str, under: float) -> None:
    """A row for what has no peer."""
    row(measure, spread(ours, unit), "", "", f"under {under:,g}{unit}", median(ours) < under)


def row(measure: str, ours: str, baseline: str, ratio: str, target: str, met: bool | None) -> None:
    _cells(measure, ours, baseline, ratio, target, {True: "met", False: "**missed**", None: ""}[met])


def no_row(name: str, verdict: str, why: str) -> None:
    """Stands in for the rows that a benchmark did not give."""
    _cells(f"`{name}`", why[-200:], "", "", "", f"**{verdict}**")


def _cells(*cells: str) -> None:
    print("|", " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells), "|", flush=True)


def begin_table() -> None:
    machine = f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.1f}"
    print(f"{machine}, Python {platform.python_version()}{size('', ', at sizes too small to judge by')}\n")
    _cells("Measure", "Hirsel", "Baseline", "Ratio: median (range)", "Target", "Verdict")
    print("|---" * 6 + "|", flush=True)


def arguments() -> argparse.ArgumentParser:
    """The command line that every file has. Add to it, and give it to `main`."""
    parser = argparse.ArgumentParser(
        description=sys.modules["__main__"].__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--quick", action="store_true", help="use small sizes, to see that all runs")
    parser.add_argument("--times", action="store_true", help="say on stderr how long each benchmark took")
    parser.add_argument("--rows-only", action="store_true", help="leave out the table's head")
    return parser


options = argparse.Namespace()
"""The command line, once `main` has read it."""


def main(*benchmarks: Callable[[], None], parser: argparse.ArgumentParser | None = None) -> NoReturn:
    """Run those that the command line names, or else all, each in a process of its own."""
    parser, known = parser or arguments(), {each.__name__: each for each in benchmarks}
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; by default all")
    parser.parse_intermixed_args(namespace=options)
    if unknown := set(options.names).difference(known):
        parser.error(f"there is no benchmark {min(unknown)}; choose from {', '.join(known)}")
    if not options.rows_only:
        begin_table()
    on_interrupt(lambda: options.names.clear())
    options.names, status = options.names or list(known), 0
    for name in options.names:
        title, began = f"{os.path.basename(sys.argv[0]).removesuffix('.py')}.{name}", time.monotonic()
        child = get_context("fork").Process(target=_attempt, args=(title, known[name]))
        child.start()
        child.join()
        if child.exitcode not in (0, CRASHED):
            no_row(title, "crashed", f"its process ended with status {child.exitcode}")
        status = CRASHED if child.exitcode else status
        if options.times:
            print(f"{title} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    sys.exit(status)


def on_interrupt(give_up: Callable[[], None]) -> None:
    """Have SIGINT and SIGTERM call this, and go on to the child, which tidies up."""

    def pass_on(number: int, _: object) -> None:
        give_up()
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                child.send_signal(number)

    for number in _INTERRUPTS:
        signal.signal(number, pass_on)


def _interrupt_once(*_: object) -> NoReturn:
    """A signal to the whole group comes twice, and the second must not cut the tidying short."""
    for number in _INTERRUPTS:
        signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _attempt(title: str, benchmark: Callable[[], None]) -> None:
    for number in _INTERRUPTS:
        signal.signal(number, _interrupt_once)
    try:
        benchmark()
    except CannotRun as error:
        no_row(title, "not run", str(error))
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, subprocess.CalledProcessError):
            print(error.stderr, file=sys.stderr)
        no_row(title, "crashed", f"{type(error).__name__}: {error}")
        sys.exit(CRASHED)
