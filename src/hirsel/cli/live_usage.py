"""These functions put into words the RAM, CPU and processes that running jobs use."""

from __future__ import annotations

from collections.abc import Iterator

from hirsel.cli.job_text import View
from hirsel.cli.printing import Line, cut, table
from hirsel.model.units import format_size

HEADING = ("RAM", "CPU", "PROCS")
_MOST_ON_A_NODE = 20


def cells(live: View | None) -> tuple[str | None, ...]:
    """Return the columns of `HEADING`. As in `top`, one busy core is 100%."""
    if not live:
        return (None,) * len(HEADING)
    return format_size(live["ram_bytes"]), f"{live['cpus']:.0%}", f"{live['processes']:,}"


def in_words(live: View | None) -> str | None:
    if not live:
        return None
    ram, cpu, processes = cells(live)
    return f"{ram} of RAM, {cpu} CPU, {processes} {'process' if live['processes'] == 1 else 'processes'}"


def jobs_on(node: View) -> Iterator[Line]:
    """Yield a table of the jobs on a node, or of those with the most RAM if there are many."""
    if not (jobs := node.get("jobs", [])):
        return
    shown = jobs[:_MOST_ON_A_NODE]
    rows = [(job["id"], cut(job["name"], 24), job["user"], *cells(job)) for job in shown]
    head, *lines = table([("JOB", "NAME", "USER", *HEADING), *rows])
    yield [(f"   {head}", "dim")]
    for job, line in zip(shown, lines, strict=True):
        over = 0 < (asked := job["leased_memory_bytes"]) < job["ram_bytes"]
        yield [(f"   {line}", ""), (f"  over its --mem of {format_size(asked)}" if over else "", "red")]
    if len(jobs) > len(shown):
        yield [(f"   and {len(jobs) - len(shown):,} with less RAM, which `hirsel jobs` lists", "dim")]
