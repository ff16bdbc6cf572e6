"""This command prints a job's table of results."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import click

from hirsel.cli.job_names import ANY_STATE, expand_range, find_job
from hirsel.cli.job_text import format_value
from hirsel.cli.options import reporting, the_pool
from hirsel.cli.printing import say, show_lines, width_of
from hirsel.client.results import SHORT_NAMES, Column, Row, columns_of, sorted_rows
from hirsel.home.files import write_all
from hirsel.model.errors import NotFound
from hirsel.model.text import counted, printable
from hirsel.model.units import format_duration, format_size

_MOST_WARNINGS = 5


@click.command()
@click.argument("id")
@click.option("--sort", metavar="NAME", help="Sort by this column, the least first. -NAME reverses that.")
@click.option("--descending", is_flag=True, help="Put the greatest first.")
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@reporting
def results(id: str, sort: str | None, descending: bool, as_csv: bool, as_json: bool) -> None:
    """Show each task's parameters and what it reported.

    ID may also be the job's name, `last`, or a range such as 3-7. A task reports with
    hirsel.report(loss=0.2), or by appending a JSON object as one line to the file $HIRSEL_RESULTS.
    """
    if as_csv and as_json:
        raise click.UsageError("choose one of --csv and --json")
    pool = the_pool()
    if not (words := expand_range(pool, id, ANY_STATE)):
        raise NotFound(f"the range {id} has no job of yours")
    rows = [row for word in words for row in find_job(pool, word).results()]
    rows = sorted_rows(rows, sort, descending)
    if as_json:  # a row to a line, since indenting would take longer than all the rest
        write_all(
            1, json.dumps(rows, check_circular=False).replace('}, {"id": ', '},\n {"id": ').encode() + b"\n"
        )
    elif as_csv:
        _show_csv(rows)
    else:
        _show_text(rows)
    warned = [row for row in rows if row["warning"]]
    for row in warned[:_MOST_WARNINGS]:
        say(f"warning: {row['id']}: {row['warning']}")
    if len(warned) > _MOST_WARNINGS:
        say(f"and warnings for {counted(len(warned) - _MOST_WARNINGS, 'more task')}, which --json lists")


def _show_csv(rows: Sequence[Row]) -> None:
    """Print the table with each task's index too, since a spreadsheet reads the ids 1.1 and 1.10 alike."""
    from hirsel.cli.csv_output import Numeral, number_or_text, show_csv

    columns = [*columns_of(rows), Column("index", None, "index")]
    parameter = cache(lambda text: None if text is None else number_or_text(text))
    cells = (map(parameter, x.cells(rows)) if x.group == "parameters" else x.cells(rows) for x in columns[1:])
    ids = map(Numeral, columns[0].cells(rows))
    show_csv([column.heading for column in columns], zip(ids, *cells, strict=True))


def _show_text(rows: Sequence[Row]) -> None:
    """Print the table, less any column of Hirsel's own that is empty. It is laid out a column at a time."""
    padded = []
    for column in columns_of(rows):
        cells, written = column.cells(rows), _format_of(column)
        if column.group or any(cell is not None for cell in cells):
            heading = column.heading if column.group else SHORT_NAMES.get(column.key, column.key).upper()
            padded.append(_padded([heading, *["-" if cell is None else written(cell) for cell in cells]]))
    show_lines(map(str.rstrip, map("  ".join, zip(*padded, strict=True))))


def _format_of(column: Column) -> Callable[[Any], str]:
    if column.group:
        return format_value
    if column.key.endswith("_bytes"):
        return cache(format_size)
    return format_duration if column.key == "run_seconds" else str


def _padded(cells: list[str]) -> list[str]:
    if (together := "".join(cells)).isascii() and together.isprintable():
        width = max(map(len, cells))
        return [cell.ljust(width) for cell in cells]
    widths = list(map(width_of, cells := list(map(printable, cells))))
    width = max(widths)
    return [cell + " " * (width - own) for cell, own in zip(cells, widths, strict=True)]
