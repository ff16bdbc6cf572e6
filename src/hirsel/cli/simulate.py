"""This command replays a trace. It needs no pool, and loads the scheduler only once it runs."""

from __future__ import annotations

import contextlib
import csv
import math
import os
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import click

from hirsel.cli.printing import ProgressLine, show_json, show_lines, table
from hirsel.model.errors import BadRequest
from hirsel.model.text import counted, quoted_path
from hirsel.model.units import format_duration

if TYPE_CHECKING:
    from hirsel.simulation.cluster import Placement
    from hirsel.simulation.plot import Plot
    from hirsel.simulation.trace import TraceJob, TraceNode

Item = TypeVar("Item")
Record = Callable[[int, Iterable["Placement"]], None]
Report = tuple[dict[str, Any], list[tuple[str, str]]]
"""A report holds the fields for JSON, and the rows for people."""


@click.command()
@click.option("--nodes", "nodes_path", metavar="CSV", required=True, help="The trace's nodes.")
@click.option("--jobs", "jobs_path", metavar="CSV", required=True, help="The trace's jobs.")
@click.option(
    "--fill",
    type=click.FloatRange(0, 1000, min_open=True),
    metavar="PERCENT",
    help="Jobs come until they ask for this much of the GPUs. [default: 130]",
)
@click.option("--seeds", type=click.IntRange(1, 10_000), metavar="N", help="Fills to average. [default: 1]")
@click.option("--timed", is_flag=True, help="Replay in time, with a queue, in place of filling.")
@click.option(
    "--limit-factor",
    type=click.FloatRange(0, 1000),
    metavar="X",
    help="With --timed, each time limit is X times the job's duration; 0 for none. [default: 3]",
)
@click.option("--first-nodes", type=click.IntRange(1), metavar="N", help="Use only the first N nodes.")
@click.option("--placements", metavar="FILE", help="Write where each job went, as CSV.")
@click.option("--plot", "plot_path", metavar="FILE", help="Draw the result, as .png, .svg or .pdf.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def simulate(
    nodes_path: str,
    jobs_path: str,
    fill: float | None,
    seeds: int | None,
    timed: bool,
    limit_factor: float | None,
    first_nodes: int | None,
    placements: str | None,
    plot_path: str | None,
    as_json: bool,
) -> None:
    """Replay a trace of jobs through the real scheduler.

    By default jobs come in random order and never leave, and the result is how much GPU is allocated.

    \b
    Columns of --nodes: sn, cpu_milli, memory_mib, gpu, and perhaps model
    Columns of --jobs:  name, cpu_milli, memory_mib, num_gpu, gpu_milli, and perhaps gpu_spec;
                        with --timed, also creation_time and deletion_time
    """
    from hirsel.simulation.cluster import count_cards
    from hirsel.simulation.plot import Plot
    from hirsel.simulation.trace import read_jobs, read_nodes

    _check_options(timed, fill, seeds, limit_factor)
    plot = Plot(plot_path) if plot_path else None
    nodes, jobs = read_nodes(nodes_path)[:first_nodes], read_jobs(jobs_path, timed)
    cards = count_cards(nodes)
    with _recorder(placements, inputs=(nodes_path, jobs_path)) as record:
        if timed:
            fields, rows = _timed(
                nodes, jobs, cards, 3 if limit_factor is None else limit_factor, record, plot
            )
        else:
            fields, rows = _filled(nodes, jobs, cards, fill or 130.0, seeds or 1, record, plot)
    if as_json:
        show_json({"mode": "timed" if timed else "fill", "nodes": len(nodes), "gpus": cards} | fields)
    else:
        pool = f"{counted(len(nodes), 'node')} with {counted(cards, 'GPU')}"
        show_lines(table([("Simulated pool", pool), *rows]))


def _check_options(timed: bool, fill: float | None, seeds: int | None, limit_factor: float | None) -> None:
    if timed and (fill, seeds) != (None, None):
        raise BadRequest("--timed replays the trace once, as it is, so it takes no --fill or --seeds")
    if not timed and limit_factor is not None:
        raise BadRequest("--limit-factor needs --timed")
    if limit_factor and not limit_factor >= 1:
        raise BadRequest("--limit-factor must be at least 1, or 0 for no limits")
    if fill and math.isnan(fill):
        raise BadRequest("--fill must be a percentage, such as 130")


def _filled(
    nodes: Sequence[TraceNode],
    jobs: Sequence[TraceJob],
    cards: int,
    percent: float,
    seeds: int,
    record: Record,
    plot: Plot | None,
) -> Report:
    from hirsel.simulation.fill import allocation_percent, arrivals, fill, fill_curve

    runs, curves = [], []
    for seed in range(seeds):
        coming = arrivals(jobs, cards, percent, seed)
        placed = _gather(fill(nodes, coming), len(coming), f"seed {seed + 1} of {seeds}: ")
        record(seed, placed)
        curves += [fill_curve(placed, cards)] if plot else []
        runs.append(
            {
                "seed": seed,
                "allocation_percent": allocation_percent(placed, cards),
                "jobs": len(placed),
                "dropped": sum(each.node is None for each in placed),
            }
        )
    if plot:
        plot.fills(curves)
    each = [run["allocation_percent"] for run in runs]
    mean = statistics.fmean(each)
    spread = f", the mean of {seeds} seeds ({min(each):.2f} to {max(each):.2f})" if seeds > 1 else ""
    came, dropped = (round(statistics.fmean(run[key] for run in runs)) for key in ("jobs", "dropped"))
    return {"allocation_percent": mean, "fill_percent": percent, "runs": runs}, [
        ("Jobs", f"{came:,} came, asking for up to {percent:g}% of the GPUs; {dropped:,} did not fit"),
        ("GPU allocated", f"{mean:.2f}%{spread}"),
    ]


def _timed(
    nodes: Sequence[TraceNode],
    jobs: Sequence[TraceJob],
    cards: int,
    limit_factor: float,
    record: Record,
    plot: Plot | None,
) -> Report:
    from hirsel.simulation.timed import mean_allocation, replay, timeline, waits

    runs = _gather(replay(nodes, jobs, limit_factor), len(jobs))
    record(0, (run.placement for run in runs))
    wait, points = waits(runs), timeline(runs, cards)
    if plot:
        plot.timeline(points)
    refused, percent = sum(run.started_at is None for run in runs), mean_allocation(points)
    fields = {"allocation_percent": percent, "jobs": len(runs), "dropped": refused}
    return fields | {"wait_seconds": wait._asdict()}, [
        ("Jobs", f"{len(runs) - refused:,} ran; {refused:,} could never fit"),
        ("GPU allocated", f"{percent:.2f}%, on average over {format_duration(points[-1][0] - points[0][0])}"),
        *((f"{name.capitalize()} wait", format_duration(value)) for name, value in wait._asdict().items()),
    ]


def _gather(items: Iterable[Item], total: int, label: str = "") -> list[Item]:
    """Collect the items, with a line of progress if standard error is a terminal."""
    if not os.isatty(2):
        return list(items)
    done = []
    with contextlib.closing(ProgressLine()) as progress:
        for item in items:
            done.append(item)
            progress.show(f"{label}{len(done):,} of {counted(total, 'job')}")
    return done


@contextlib.contextmanager
def _recorder(path: str | None, inputs: Sequence[str]) -> Iterator[Record]:
    if path is None:
        yield lambda seed, placed: None
        return
    if os.path.isfile(path) and any(os.path.isfile(one) and os.path.samefile(path, one) for one in inputs):
        raise BadRequest(f"--placements {quoted_path(path)} would overwrite the trace; choose another name")
    try:
        with open(path, "w", newline="", encoding="utf-8", errors="surrogateescape") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow(("seed", "job", "node", "cards"))
            yield lambda seed, placed: writer.writerows(
                (seed, job.name, node, " ".join(map(str, cards))) for job, node, cards in placed
            )
    except OSError as error:
        raise BadRequest(f"cannot write {quoted_path(path)}: {error.strerror}") from None
