"""Replays the Alibaba GPU traces of Weng et al. (USENIX ATC 2023) through the real scheduler.

FOLDER holds `data/csv/` of github.com/hkust-adsl/kubernetes-scheduler-simulator. No GPU is involved.
"""

import random
import statistics
import time
from pathlib import Path

from bench import CannotRun, arguments, compare, figure, main, options, row, size, within
from packing_baselines import Fgd, first_come_waits, first_fit

from hirsel.model.jobs.spec import JobSpec
from hirsel.scheduling.state import events
from hirsel.simulation.cluster import Cluster, count_cards
from hirsel.simulation.fill import allocation_percent, arrivals, fill
from hirsel.simulation.timed import replay, waits
from hirsel.simulation.trace import TraceJob, TraceNode, read_jobs, read_nodes

PUBLISHED_FGD = {
    "default": 95.39,
    "gpushare40": 94.15,
    "gpushare100": 86.90,
    "gpuspec10": 94.95,
    "gpuspec33": 94.55,
    "multigpu20": 95.65,
    "multigpu50": 97.18,
}
TRACES = size(list(PUBLISHED_FGD), ["default"])
FILL = 130


def all_nodes() -> list[TraceNode]:
    if not options.folder:
        raise CannotRun("needs the traces: `make bench TRACES=FOLDER`")
    return read_nodes(str(Path(options.folder, "openb_node_list_gpu_node.csv")))


def jobs_in(trace: str, timed: bool = False) -> list[TraceJob]:
    return read_jobs(str(Path(options.folder, f"openb_pod_list_{trace}.csv")), timed)


def allocated(nodes: list[TraceNode], jobs: list[TraceJob]) -> float:
    return allocation_percent(fill(nodes, jobs), count_cards(nodes))


def against_fgd(measure: str, ours: list[float], fgd: list[float], margin: float | None) -> None:
    """From a percentage for each seed or trace. The targets are in points, and of the means."""
    mine, theirs = statistics.fmean(ours), statistics.fmean(fgd)
    ratios = [a / b for a, b in zip(ours, fgd, strict=True)]
    row(
        f"GPU allocated, {measure}",
        f"{mine:.2f}% ({mine - theirs:+.2f})",
        f"FGD: {theirs:.2f}%",
        f"{statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})",
        "" if margin is None else f"above FGD {margin:+g}" if margin else "above FGD",
        None if margin is None else mine > theirs + margin,
    )


def large() -> None:
    """Against FGD's published figures."""
    nodes, seeds, means = all_nodes(), options.seeds or size(10, 1), []
    for trace in TRACES:
        jobs = jobs_in(trace)
        each = [allocated(nodes, arrivals(jobs, count_cards(nodes), FILL, seed)) for seed in range(seeds)]
        means.append(statistics.fmean(each))
        against_fgd(
            f"{len(nodes):,} nodes, {seeds} seeds: `{trace}`", each, [PUBLISHED_FGD[trace]] * seeds, -0.3
        )
    against_fgd(
        f"{len(nodes):,} nodes: all those traces", means, [PUBLISHED_FGD[trace] for trace in TRACES], 0
    )


def small() -> None:
    """Each seed draws 8 nodes and the arrivals, and both policies get the same."""
    every, seeds, means = all_nodes(), options.seeds or size(100, 2), []
    for trace in TRACES:
        jobs, pairs = jobs_in(trace), []
        fgd = Fgd(jobs)
        for seed in range(seeds):
            nodes = sorted(random.Random(f"nodes {seed}").sample(every, 8))
            coming = arrivals(jobs, count_cards(nodes), FILL, seed)
            pairs.append((allocated(nodes, coming), fgd.allocation_percent(nodes, coming)))
        ours, theirs = map(list, zip(*pairs, strict=True))
        means.append((statistics.fmean(ours), statistics.fmean(theirs)))
        against_fgd(f"8 nodes, {seeds} seeds: `{trace}`", ours, theirs, 1 if trace == "default" else None)
    against_fgd("8 nodes: all those traces", *map(list, zip(*means, strict=True)), 0)


def timed() -> None:
    nodes, jobs = all_nodes()[: options.first_nodes], jobs_in("default", timed=True)
    jobs = size(jobs, jobs[:300])
    ours, theirs = waits(list(replay(nodes, jobs, limit_factor=3))), first_come_waits(nodes, jobs)
    for name, wait, baseline, most in (
        ("mean", ours.mean, statistics.fmean(theirs), 0.5),
        ("longest", ours.longest, max(theirs), 2),
    ):
        measure = (
            f"The {name} wait of `default` in time, {len(theirs):,} jobs on its first {len(nodes)} nodes"
        )
        compare(measure, [wait / 3600], "First come, first served", [baseline / 3600], " h", within(most))


def speed() -> None:
    """Over the jobs that one fill places. First fit is timed on the same states, and its answer dropped."""
    nodes = all_nodes()
    for trace in size(("default", "gpuspec33"), ("default",)):
        cluster, ours, theirs = Cluster(nodes), [], []
        packer = cluster.pool.state.packer
        members = cluster.pool.state.members()
        for number, job in enumerate(arrivals(jobs_in(trace), count_cards(nodes), FILL, 0), 1):
            began = time.perf_counter()
            places = packer.place(job.needs, {})
            placed = time.perf_counter()
            if places is None:
                packer.learn(job.needs, 1)
                continue
            first_fit(members, job.needs)
            theirs.append(time.perf_counter() - placed)
            ours.append(placed - began)
            cluster.tell(events.Submitted(number, "", JobSpec(name=job.name, needs=job.needs)), 0.0)
        row(
            f"One placement among {count_cards(nodes):,} GPUs, `{trace}`: median (99th percentile)",
            milliseconds(ours),
            f"First fit: {milliseconds(theirs)}",
            figure(statistics.median(ours) / statistics.median(theirs), "x"),
            "under 1 ms",
            statistics.median(ours) <= 1e-3,
        )


def milliseconds(seconds: list[float]) -> str:
    return f"{statistics.median(seconds) * 1e3:.2f} ms ({statistics.quantiles(seconds, n=100)[-1] * 1e3:.1f})"


if __name__ == "__main__":
    parser = arguments()
    parser.add_argument("folder", metavar="FOLDER")
    parser.add_argument("--seeds", type=int, help="in place of 10 for large, and 100 for small")
    parser.add_argument("--first-nodes", type=int, default=8, help="for timed")
    main(large, small, timed, speed, parser=parser)
