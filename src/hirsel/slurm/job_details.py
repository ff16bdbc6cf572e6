"""This module reads what `scontrol` says that a job asked for, and what the job was given on each node."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from hirsel.slurm.allocation import ask

_NODES_LINE = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=\S+ Mem=([0-9]+)(?: GRES=(\S*))?", re.MULTILINE)
_REQUEST_LINE = re.compile(r"^\s+TresPer(Job|Node|Socket|Task)=(\S+)", re.MULTILINE)
_GPUS = re.compile(r"gpu(?::[^:=]+?)??(?:[:=]([0-9]+))?")
"""This matches `gpu`, `gpu:2`, `gpu=2`, `gpu:a100` and `gpu:a100:2`."""


class JobDetails(NamedTuple):
    """These are the facts about a job that Slurm's variables leave out."""

    memory_mib: dict[str, int]
    gpus: dict[str, int]
    """This is how many GPUs the job holds on each node."""
    asked_for_gpus: bool
    """An exclusive job holds its nodes' GPUs without having asked, and then its steps cannot name them."""
    gpus_per_node: int
    """This is the count in `--gres` or `--gpus-per-node`, and 0 if the job asked in another way."""
    other_gres: list[str]
    """These are the rest of the job's `--gres`, in the form that `srun` takes."""


def read_job_details(job: str) -> JobDetails:
    return parse_job_details(ask("scontrol", "--details", "show", "job", job), job, _host_names)


def parse_job_details(listing: str, job: str, host_names: Callable[[str], list[str]]) -> JobDetails:
    """Parse the job's own record. The listing may also hold the rest of its array or heterogeneous job."""
    records = re.split(r"^(?=JobId=)", listing, flags=re.MULTILINE)
    record = next((each for each in records if each.startswith(f"JobId={job} ")), "")
    memory_mib, gpus = {}, {}
    for nodes, mib, gres in _NODES_LINE.findall(record):
        for name in host_names(nodes):
            memory_mib[name], gpus[name] = int(mib), _count_gpus(_entries(gres))
    requests = {unit: _entries(text) for unit, text in _REQUEST_LINE.findall(record)}
    per_node = requests.get("Node", [])
    return JobDetails(
        memory_mib,
        gpus,
        asked_for_gpus=any(map(_count_gpus, requests.values())),
        gpus_per_node=_count_gpus(per_node),
        other_gres=[entry.replace("=", ":") for entry in per_node if not _GPUS.fullmatch(entry)],
    )


def _host_names(nodes: str) -> list[str]:
    return ask("scontrol", "show", "hostnames", nodes).split() if "[" in nodes else nodes.split(",")


def _entries(gres: str) -> list[str]:
    """Split a list of resources, without their indices and the prefix that differs between releases."""
    entries = re.sub(r"\(.*?\)", "", gres).split(",")
    return [re.sub(r"^gres[:/]", "", entry) for entry in entries if entry]


def _count_gpus(entries: list[str]) -> int:
    return sum(int(found[1] or 1) for entry in entries if (found := _GPUS.fullmatch(entry)))
