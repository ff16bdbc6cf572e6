"""Replays the Alibaba GPU traces of Weng et al. (USENIX ATC 2023) through the real scheduler.

FOLDER holds `data/csv/` of github.com/hkust-adsl/kubernetes-scheduler-simulator. No GPU is involved.
"""

import argparse
import random
import statistics
import sys
import time
from pathlib import Path

from bench import chosen, row
from packing_baselines import Fgd, first_come_waits, first_fit

from hirsel.model.spec import JobSpec
from hirsel.scheduling import events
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
FILL = 130


def nodes_in(folder: Path) -> list[TraceNode]:
    return read_nodes(str(folder / "openb_node_list_gpu_node.csv"))


def jobs_in(folder: Path, trace: str, timed: bool = False) -> list[TraceJob]:
    return read_jobs(str(folder / f"openb_pod_list_{trace}.csv"), timed)


def allocated(nodes: list[TraceNode], jobs: list[TraceJob]) -> float:
    return allocation_percent(fill(nodes, jobs), count_cards(nodes))


def compare(measure: str, ours: float, fgd: float, margin: float | None) -> None:
    target = "none" if margin is None else f"above FGD {margin:+g}" if margin else "above FGD"
    met = margin is None or ours > fgd + margin
    row(measure, f"{ours:.2f}% ({ours - fgd:+.2f})", f"FGD {fgd:.2f}%", target, met)


def large(args: argparse.Namespace) -> None:
    """Against FGD's published figures."""
    nodes, seeds, means = nodes_in(args.folder), args.seeds or 10, []
    for trace, published in PUBLISHED_FGD.items():
        jobs = jobs_in(args.folder, trace)
        each = [allocated(nodes, arrivals(jobs, count_cards(nodes), FILL, seed)) for seed in range(seeds)]
        means.append(statistics.fmean(each))
        compare(f"{len(nodes):,} nodes, {seeds} seeds: `{trace}`", means[-1], published, -0.3)
    compare("Mean of the traces", statistics.fmean(means), statistics.fmean(PUBLISHED_FGD.values()), 0)


def small(args: argparse.Namespace) -> None:
    """Each seed draws 8 nodes and the arrivals, and both policies get the same."""
    every, seeds, means = nodes_in(args.folder), args.seeds or 100, []
    for trace in PUBLISHED_FGD:
        jobs, pairs = jobs_in(args.folder, trace), []
        fgd = Fgd(jobs)
        for seed in range(seeds):
            nodes = sorted(random.Random(f"nodes {seed}").sample(every, 8))
            coming = arrivals(jobs, count_cards(nodes), FILL, seed)
            pairs.append((allocated(nodes, coming), fgd.allocation_percent(nodes, coming)))
        means.append([statistics.fmean(column) for column in zip(*pairs, strict=True)])
        compare(f"8 nodes, {seeds} seeds: `{trace}`", *means[-1], 1 if trace == "default" else None)
    compare("Mean of the traces", *(statistics.fmean(column) for column in zip(*means, strict=True)), 0)


def timed(args: argparse.Namespace) -> None:
    nodes, jobs = nodes_in(args.folder)[: args.first_nodes], jobs_in(args.folder, "default", timed=True)
    ours, theirs = waits(list(replay(nodes, jobs, limit_factor=3))), first_come_waits(nodes, jobs)
    for name, wait, baseline, most in (
        ("mean", ours.mean, statistics.fmean(theirs), 0.5),
        ("longest", ours.longest, max(theirs), 2),
    ):
        row(
            f"Timed `default`, first {len(nodes)} nodes, {len(theirs):,} jobs: {name} wait",
            f"{wait / 3600:,.1f} h",
            f"first come, first served {baseline / 3600:,.1f} h",
            f"at most {most:g}x",
            wait <= most * baseline,
        )


def speed(args: argparse.Namespace) -> None:
    """Over the jobs that one fill places. First fit is timed on the same states, and its answer dropped."""
    nodes = nodes_in(args.folder)
    for trace in ("default", "gpuspec33"):
        cluster, ours, theirs = Cluster(nodes), [], []
        packer = cluster.pool.state.packer
        members = packer.members()
        for number, job in enumerate(arrivals(jobs_in(args.folder, trace), count_cards(nodes), FILL, 0), 1):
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
            f"first fit {milliseconds(theirs)}",
            "1 ms",
            statistics.median(ours) <= 1e-3,
        )


def milliseconds(seconds: list[float]) -> str:
    return f"{statistics.median(seconds) * 1e3:.2f} ms ({statistics.quantiles(seconds, n=100)[-1] * 1e3:.1f})"


def main() -> None:
    benchmarks = large, small, timed, speed
    names = [each.__name__ for each in benchmarks]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--seeds", type=int, help="in place of 10 for large, and 100 for small")
    parser.add_argument("--first-nodes", type=int, default=8, help="for timed")
    args = parser.parse_args()
    if unknown := set(args.rows).difference(names):
        parser.error(f"there is no row {min(unknown)}; choose from {', '.join(names)}")
    sys.argv[1:] = args.rows  # where `chosen` looks
    for benchmark in chosen(*benchmarks):
        benchmark(args)


if __name__ == "__main__":
    main()
