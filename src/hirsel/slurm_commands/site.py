"""This module reads the `[slurm]` table of the config, which gives partitions and constraints a meaning."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from hirsel.home.layout import default_config_path
from hirsel.model.batch.ids import MAX_ARRAY_SIZE as MAX_ARRAY_SIZE
from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.text import quoted

CLUSTER_NAME = "hirsel"
Terms = tuple[str, ...]
"""Names and labels of nodes, as `--on` takes them. With none, any node will do."""


class Site(NamedTuple):
    partitions: dict[str, Terms]
    constraints: dict[str, Terms]
    default_partition: str = "all"
    mail: str | None = None
    """An Apprise URL, in which `{address}` stands for `--mail-user`."""


def read_site() -> Site:
    path = default_config_path(os.environ)
    if not os.path.exists(path):
        return Site({}, {})
    from hirsel.config.toml_files import read_config

    table = read_config(path).get("slurm", {})
    try:
        return parse_site(table)
    except BadRequest as error:
        raise BadRequest(f"{path}: [slurm] {error}") from None


def parse_site(table: dict[str, Any]) -> Site:
    for key, value in table.items():
        if key not in Site._fields:
            raise BadRequest(f"unknown key {quoted(key)}{did_you_mean(key, Site._fields)}")
        if key in ("default_partition", "mail") and not (isinstance(value, str) and value):
            raise BadRequest(f"{key} must be text")
    partitions, constraints = (_mapping(table.get(key, {}), key) for key in ("partitions", "constraints"))
    return Site(partitions, constraints, table.get("default_partition", "all"), table.get("mail"))


def _mapping(table: object, key: str) -> dict[str, Terms]:
    if not isinstance(table, dict):
        raise BadRequest(f'{key} must be a table, as in {key} = {{ big = "size=big" }}')
    mapping = {}
    for name, value in table.items():
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise BadRequest(f'{key}: {quoted(name)} must name nodes or labels, as in "size=big"')
        mapping[name] = tuple(filter(None, (term.strip() for item in items for term in item.split(","))))
    return mapping
