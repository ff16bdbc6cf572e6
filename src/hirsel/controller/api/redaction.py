"""This module decides what a user may see of another's job. A field is hidden until it is listed here."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any, get_args, get_type_hints, is_typeddict

from hirsel.controller.api.schema import jobs
from hirsel.controller.api.schema.lookup import type_named

_LISTED = {
    jobs.Job: "id name user state exit_code reason attempt submitted_at started_at ended_at ranks live held "
    "request estimated_start array tasks failed_tasks index attempts step checkpoint_step failed_rank usage "
    "blocked_by",
    jobs.Blockers: "jobs text",
    jobs.Request: "gpu gpu_cards gpu_memory_bytes gpu_fraction gpu_profile offering isolated gpu_model "
    "device_policy cpus memory_bytes ranks most_ranks nodes each_node on share_cards mpi own_dvm launcher "
    "preemptible time grace retries stall_after signal signal_before requeue priority max_parallel after "
    "exclude requeue_at_limit after_any begin reservation",
    jobs.Attempt: "attempt started_at ended_at exit_code nodes ranks resumed_step step checkpoint_step "
    "checkpoints checkpoints_saved failed_rank",
    jobs.Checkpoint: "at step",
    jobs.Live: "ram_bytes cpus processes",
    jobs.Rank: "rank node pid gpus cpus memory_bytes exit_code",
    jobs.Gpu: "uuid card_uuid kind memory_bytes profile index model simulated",
    jobs.Use: "gpu_memory_bytes peak_gpu_memory_bytes mean_utilization peak_ram_bytes cpu_seconds",
}
_VISIBLE = {kind: set(names.split()) for kind, names in _LISTED.items()}
_BLANKS: dict[str, Any] = {"command": [], "warnings": [], "log_files": [], "last_lines": ""}
"""These hidden fields are given empty, since clients expect them. Any other hidden field is left out."""
_BLANKS |= dict.fromkeys(("cwd", "line", "checkpoint_dir", "reason"))


def redactor(answer: str) -> Callable[[Any, str], Any]:
    """Return a function that makes an answer of the named type fit for a user to see."""
    return partial(_redact, type_named(answer))


def _redact(kind: Any, value: Any, user: str) -> Any:
    if isinstance(value, list):
        return [_redact(kind, each, user) for each in value]
    if not value or not _holds_job(kind):
        return value
    if not _is_job(kind):
        inner = _nested(kind)
        return value | {key: _redact(inner[key], value[key], user) for key in inner.keys() & value.keys()}
    if value["user"] == user:
        return value
    # Why a job ended may quote its paths, so only why it waits is shown.
    return _visible(jobs.Job, value) | ({} if value["state"] in ("queued", "running") else {"reason": None})


def _visible(kind: Any, value: Any) -> Any:
    if kind is None or value is None:
        return value
    if isinstance(value, list):
        return [_visible(kind, each) for each in value]
    listed, inner = _VISIBLE.get(kind, ()), _nested(kind)
    return {
        key: _visible(inner.get(key), each) if key in listed else _BLANKS[key]
        for key, each in value.items()
        if key in listed or key in _BLANKS
    }


@cache
def _is_job(kind: Any) -> bool:
    """Say whether the type is `Job` or extends it. A `TypedDict` does not take `issubclass`."""
    return bool(jobs.Job.__required_keys__ <= kind.__required_keys__)


@cache
def _holds_job(kind: Any) -> bool:
    return is_typeddict(kind) and (_is_job(kind) or any(map(_holds_job, _nested(kind).values())))


@cache
def _nested(kind: Any) -> dict[str, Any]:
    """Return the `TypedDict` within each field that has one, be it alone, optional or in a list."""
    return {key: inner for key, hint in get_type_hints(kind).items() if (inner := _typed_dict_in(hint))}


def _typed_dict_in(hint: Any) -> Any:
    return hint if is_typeddict(hint) else next(filter(None, map(_typed_dict_in, get_args(hint))), None)
