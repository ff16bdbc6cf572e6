"""This module finds the types that the route table names."""

from typing import Any

from hirsel.controller.api.schema import (
    accounts,
    channels,
    jobs,
    leases,
    pool,
    reservations,
    results,
    rows,
    snapshots,
    values,
)


def type_named(name: str) -> Any:
    """Return the type of that name. No two modules use one name, as the OpenAPI document lists them all."""
    return next(
        vars(each)[name]
        for each in (values, jobs, leases, pool, accounts, channels, reservations, results, snapshots, rows)
        if name in vars(each)
    )
