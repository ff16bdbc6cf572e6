"""This module turns the flags that choose jobs into filters on a table."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from hirsel.model.batch import hostlists
from hirsel.slurm_commands.reports.options import Options
from hirsel.slurm_commands.reports.table import Table, Value

Filters = dict[Value, Collection[object]]
"""A row is kept if each of these values is among those given for it."""


def read_filters(options: Options, flags: Mapping[str, str], adds_up: bool = False) -> Filters:
    """Read `--partition`, `--nodelist`, and the `flags`, each of which lists what a value may be."""
    filters: Filters = {
        value: set(items) for flag, value in flags.items() if (items := options.listed(flag, adds_up))
    }
    if partitions := set(options.listed("partition", adds_up)):  # a job may name several
        filters[lambda partition: partitions.isdisjoint(partition.split(","))] = (False,)
    if nodes := set(hostlists.expand(options.get("nodelist") or "")):
        filters[lambda node_names: nodes.isdisjoint(node_names)] = (False,)
    return filters


def filtered(table: Table, filters: Filters) -> Table:
    for value, among in filters.items():
        table = table.where(value, among)
    return table
