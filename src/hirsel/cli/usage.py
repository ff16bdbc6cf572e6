"""This command shows who has held GPUs."""

from __future__ import annotations

import click

from hirsel.cli.csv_output import show_csv
from hirsel.cli.job_text import View
from hirsel.cli.options import reporting, the_pool
from hirsel.cli.printing import show_table
from hirsel.cli.quotas import limits_of
from hirsel.model.times import format_time

_AMOUNTS = ("gpu_hours", "idle_gpu_hours", "outside_gpu_hours", "gpus_now")


@click.command()
@click.option("--since", metavar="DURATION|TIME", help="The start, as in 30d or 2026-03-01. [default: 7d]")
@click.option("--until", metavar="DURATION|TIME", help="The end; a date is its midnight. [default: now]")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@reporting
def usage(since: str | None, until: str | None, as_csv: bool, as_json: bool) -> None:
    """Show GPU-hours by user, guest, pod and lease.

    Each has its hours leased, those of them that sat idle, and its hours outside any lease.
    """
    if as_csv and as_json:
        raise click.UsageError("choose --csv or --json")
    report = the_pool().usage(since, until)
    if as_csv:
        show_csv(("user", "kind", *_AMOUNTS), map(_csv_row, report["users"]))
        return
    heading = ("USER", "GPU-HOURS", "IDLE", "OUTSIDE LEASES", "GPUS NOW", "QUOTA")
    start = format_time(report["since"] // 60 * 60)
    period = f"from {start} to {format_time(report['until'] // 60 * 60)}" if until else f"since {start}"
    show_table(as_json, report, heading, map(_row, report["users"]), f"no GPU was used {period}")


def _csv_row(view: View) -> tuple[object, ...]:
    return view["user"] or "", view.get("kind", "user"), *(round(view[name], 6) for name in _AMOUNTS)


def _row(view: View) -> tuple[object, ...]:
    hours, idle = view["gpu_hours"], view["idle_gpu_hours"]
    return (
        view["user"] or "(unknown)",
        f"{hours:,.2f}",
        f"{idle:,.2f} ({idle / hours:.0%})" if hours else None,
        f"{view['outside_gpu_hours']:,.2f}",
        f"{view['gpus_now']:g}",
        view["quota"] and limits_of(view["quota"]),
    )
