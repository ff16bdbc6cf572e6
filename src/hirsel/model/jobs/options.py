"""This module turns job options, as people write them, into a `JobSpec`.

The command line, the config file and the Python API all pass through here, so they agree.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from hirsel.model import limits
from hirsel.model.errors import BadRequest, did_you_mean
from hirsel.model.jobs import array_indices
from hirsel.model.jobs.containers import wants_container
from hirsel.model.jobs.job_ids import parse_ref
from hirsel.model.jobs.notify import parse_events
from hirsel.model.jobs.signals import parse_timed_signal
from hirsel.model.jobs.spec import (
    AUTO,
    MILLION,
    WHOLE_CARD_OFFERING,
    GpuRequest,
    JobSpec,
    ResourceRequest,
    needing_keeper,
)
from hirsel.model.revisions import CHANNELS_REVISION, IMAGES_REVISION, SIGNALS_REVISION, SNAPSHOT_REVISION
from hirsel.model.text import quoted
from hirsel.model.units import MIB, parse_cpus, parse_duration, parse_integer, parse_size

_RANK_OPTIONS = ("gpu", "gpu_model", "isolated", "device_policy", "cpus", "mem")
_GANG_OPTIONS = ("ranks", "nodes", "each_node", "on", "share_cards", "mpi", "own_dvm", "launcher")
_RULE_OPTIONS = ("name", "time", "grace", "retries", "priority", "max_parallel", "preemptible")
PATH_OPTIONS = ("output", "error", "checkpoint_dir")
UPDATABLE = (*_RANK_OPTIONS, "on", "exclude", "requeue_at_limit", "begin", "reservation", *_RULE_OPTIONS)
_FIXED_OPTIONS = ("no_requeue", "array", "after", "after_any", "stall_after", "resume_from", "signal")
_STAGED_OPTIONS = ("clean_env", "snapshot")
OPTIONS: tuple[str, ...] = (
    *UPDATABLE,
    *_GANG_OPTIONS,
    *PATH_OPTIONS,
    *_FIXED_OPTIONS,
    *_STAGED_OPTIONS,
    *("notify", "notify_on", "port", "image", "mount", "grid"),
)

_POLICIES = ("cuda-required", "cuda-preferred", "cpu-only")


def check_names(options: Mapping[str, Any], known: tuple[str, ...]) -> None:
    for name in options:
        if name not in known:
            raise BadRequest(f"unknown option {quoted(name)}{did_you_mean(name, dict.fromkeys(known))}")


def build_spec(options: Mapping[str, Any], default_name: str, lines: int | None = None) -> JobSpec:
    """Return a new job's spec. `lines` is the number of lines given for `--each-line`."""
    check_names(options, OPTIONS)
    given = {name: value for name, value in options.items() if value is not None}
    array, at_once = array_indices.parse_array(given["array"]) if "array" in given else (None, None)
    if lines is not None:
        if array is not None:
            raise BadRequest("--array and --each-line cannot be combined; --each-line makes an array itself")
        if not 0 < lines <= limits.MAX_ARRAY_LENGTH:
            raise BadRequest(f"--each-line has {lines:,} lines; it needs 1 to {limits.MAX_ARRAY_LENGTH:,}")
        array = [(0, lines, 1)]
    spec = JobSpec(
        name=default_name[: limits.MAX_NAME_LENGTH],
        needs=_gang(given),
        requeue=not parse_flag(given, "no_requeue"),
        stall_after=_stall_after(given["stall_after"]) if "stall_after" in given else None,
        own_dvm=parse_flag(given, "own_dvm"),
        launcher=parse_flag(given, "launcher"),
        after=_job_ids(given.get("after", ()), "--after"),
        after_any=_job_ids(given.get("after_any", ()), "--after-any"),
        array=array,
        max_parallel=at_once,
        notify_on=parse_events(given),
    )
    for name in _STAGED_OPTIONS:
        if parse_flag(given, name):
            spec = needing_keeper(spec, "--" + name.replace("_", "-"), SNAPSHOT_REVISION)
    if "signal" in given:
        spec = replace(spec, signal=parse_timed_signal(given["signal"]))
        spec = needing_keeper(spec, "--signal", SIGNALS_REVISION)
    if "port" in given and (port := _port(given["port"])) is not None:
        spec = needing_keeper(replace(spec, port=port), "--port", CHANNELS_REVISION)
    if wants_container(given):
        spec = replace(spec, needs=replace(spec.needs, container=True))
        spec = needing_keeper(spec, "--image", IMAGES_REVISION)
    return _with_options(spec, given)


def update_spec(spec: JobSpec, options: Mapping[str, Any]) -> JobSpec:
    """Return the spec after `hirsel update`."""
    check_names(options, UPDATABLE)
    given = {name: value for name, value in options.items() if value is not None}
    if not given:
        raise BadRequest("nothing to update; give an option such as --time or --priority")
    if spec.auto and not given.keys().isdisjoint(("gpu", "isolated", "device_policy")):
        asked = GpuRequest(offering=AUTO, isolated=spec.auto.usual.isolated)
        spec = _with_options(replace(spec, needs=replace(spec.needs, gpu=asked)), given)
        return spec if spec.needs.gpu and spec.needs.gpu.offering == AUTO else replace(spec, auto=None)
    return _with_options(spec, given)


def _with_options(spec: JobSpec, given: Mapping[str, Any]) -> JobSpec:
    changes: dict[str, Any] = {"needs": _with_rank_options(spec.needs, given)}
    if "name" in given:
        changes["name"] = parse_text(given["name"], "--name")
    if "time" in given:
        changes["time_limit"] = parse_time_limit(given["time"])
        changes["endless"] = changes["time_limit"] is None
    if "begin" in given:
        changes["begin"] = _begin(given["begin"])
    if "grace" in given:
        changes["grace"] = parse_duration(given["grace"], "--grace")
    if "retries" in given:
        changes["retries"] = parse_integer(given["retries"], "--retries", 0, limits.MAX_RETRIES)
    if "priority" in given:
        most = limits.MAX_PRIORITY
        changes["priority"] = parse_integer(given["priority"], "--priority", -most, most)
    if "preemptible" in given:
        changes["preemptible"] = parse_flag(given, "preemptible")
    if "requeue_at_limit" in given:
        changes["requeue_at_limit"] = parse_flag(given, "requeue_at_limit")
        if changes["requeue_at_limit"] and not spec.requeue:
            raise BadRequest("--requeue-at-limit and --no-requeue contradict each other; choose one")
    if "max_parallel" in given:
        most = limits.MAX_ARRAY_LENGTH
        changes["max_parallel"] = parse_integer(given["max_parallel"], "--max-parallel", 1, most)
    if spec.batch:
        check_joinable(changes["needs"])
    return replace(spec, **changes)


def _with_rank_options(needs: ResourceRequest, given: Mapping[str, Any]) -> ResourceRequest:
    changes: dict[str, Any] = {}
    if "gpu_model" in given:
        changes["models"] = parse_words(given["gpu_model"], "--gpu-model")
    policy = parse_policy(given["device_policy"]) if "device_policy" in given else None
    if "gpu" in given:
        changes["gpu"] = parse_gpu(given["gpu"])
        if changes["gpu"] is None and policy == "cuda-required":
            raise BadRequest("--gpu 0 asks for no GPU, but --device-policy cuda-required needs one")
    elif policy or changes.get("models"):
        changes["gpu"] = needs.gpu or GpuRequest()
    if policy:
        changes["gpu_optional"] = policy == "cuda-preferred"
    if policy == "cpu-only":
        changes["gpu"] = None
    if "cpus" in given:
        changes["millicpus"] = parse_cpus(given["cpus"], "--cpus")
    if "mem" in given:
        changes["memory_bytes"] = parse_size(given["mem"], "--mem")
    if "on" in given:
        changes["on"] = parse_words(given["on"], "--on")
    if "exclude" in given:
        changes["exclude"] = (
            () if given["exclude"] in ("", [""], ("",)) else parse_words(given["exclude"], "--exclude")
        )
    if needs.avoid:  # an update may have mended the cause, or left the job no other node
        changes["avoid"] = ()
    if "reservation" in given:
        changes["reservation"] = _reservation(given["reservation"])
    if (gpu := changes.get("gpu", needs.gpu)) is None:
        changes["gpu_optional"] = False
    else:
        was_isolated = needs.gpu is not None and needs.gpu.isolated
        isolated = parse_flag(given, "isolated") if "isolated" in given else was_isolated
        changes["gpu"] = with_isolation(gpu, isolated)
    needs = replace(needs, **changes)
    if needs.gpu and not needs.gpu.offering:
        check_sharing(needs)
    return needs


def check_joinable(needs: ResourceRequest) -> None:
    """Refuse slices and offerings for several ranks of a batch job on a node, as those ranks become one."""
    if needs.ranks != (needs.nodes or 1) and needs.gpu and (needs.gpu.offering or not needs.gpu.whole):
        raise BadRequest("a batch job with several ranks on a node can have only whole cards")


def check_sharing(needs: ResourceRequest) -> None:
    if needs.share_cards and needs.gpu and (needs.gpu.whole or needs.gpu.cards > 1):
        raise BadRequest("--share-cards needs a share of a card for each rank, such as --gpu 10GB or 0.5")


def with_isolation(gpu: GpuRequest, isolated: bool) -> GpuRequest:
    if isolated and gpu.millionths:
        raise BadRequest("--isolated cannot be met by a fraction of a card; ask for a size, as in --gpu 10GB")
    return replace(gpu, isolated=isolated)


def _gang(given: Mapping[str, Any]) -> ResourceRequest:
    nodes = parse_integer(given["nodes"], "--nodes", 1, limits.MAX_RANKS) if "nodes" in given else None
    ranks, most = _ranks(given["ranks"]) if "ranks" in given else (nodes or 1, None)
    each_node = parse_flag(given, "each_node")
    if each_node and ("ranks" in given or nodes):
        raise BadRequest("--each-node starts one rank on every node, so it takes neither -n nor --nodes")
    if nodes and nodes > ranks:
        raise BadRequest(f"-n {ranks} cannot fill --nodes {nodes}; -n counts the ranks on all nodes together")
    mpi = parse_flag(given, "mpi") or parse_flag(given, "own_dvm")
    if mpi and parse_flag(given, "launcher"):
        raise BadRequest(
            "with --mpi Hirsel starts the ranks, and with --launcher the command does; choose one"
        )
    share_cards = parse_flag(given, "share_cards")
    return ResourceRequest(
        ranks=ranks, most_ranks=most, nodes=nodes, each_node=each_node, share_cards=share_cards, mpi=mpi
    )


def _ranks(value: object) -> tuple[int, int | None]:
    """Parse `4`, or `2:4`, which Python may also give as a pair."""
    parts = (
        value.split(":") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    )
    if len(parts) not in (1, 2):
        raise BadRequest(f"-n {quoted(value)} is neither a count such as 4 nor a range such as 2:4")
    least, *most = (parse_integer(part, "-n", 1, limits.MAX_RANKS) for part in parts)
    if most and most[0] < least:
        raise BadRequest(f"-n {least}:{most[0]} runs backwards; the least comes first")
    return least, most[0] if most else None


def _begin(value: object) -> float:
    """Check a time in Unix seconds, which `times.with_begin_parsed` has made of any text.

    Text cannot be read here: that needs a clock, and the scheduler, which imports this module, may have none.
    """
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 2**53:
        raise BadRequest(f"--begin {quoted(value)} is not a time")
    return float(value)


def _reservation(value: object) -> int | None:
    from hirsel.model.reservations import parse_reservation_id

    return None if str(value).strip().lower() == "none" else parse_reservation_id(value)


def _port(value: object) -> int | None:
    """Parse a port's number, or true or `any` for a free one, or false or `none`."""
    text = str(value).strip().lower()
    if text in ("false", "none"):
        return None
    return 0 if text in ("true", "any", "0") else parse_integer(value, "--port", 1, 65535)


def _stall_after(value: object) -> float:
    if (seconds := parse_duration(value, "--stall-after")) < 1:
        raise BadRequest(f"--stall-after {quoted(value)} is less than a second")
    return seconds


def parse_gpu(value: object) -> GpuRequest | None:
    """Parse `2` whole cards, `0.5` of a card, `10GB` of a card, a MIG profile, a name, or `0` for none."""
    text, named = str(value).strip().lower(), f"--gpu {quoted(value)}"
    if text == WHOLE_CARD_OFFERING:
        return GpuRequest()
    if re.fullmatch(r"[0-9]{1,18}(\.[0-9]*)?|\.[0-9]+", text):
        number = float(text)
        if number.is_integer():
            return GpuRequest(cards=int(number)) if number else None
        if not 0.001 <= number < 1:
            raise BadRequest(f"{named} is neither a number of whole cards nor a fraction from 0.001 to 1")
        return GpuRequest(millionths=min(int(number * MILLION + 1e-6), MILLION - 1))
    if re.fullmatch(r"([0-9]{1,2}c\.)?[0-9]{1,2}g\.[0-9]{1,4}gb([-+][a-z.]{1,16})?", text):
        return GpuRequest(profile=text)
    if text[:1].isalpha():
        return GpuRequest(offering=parse_text(text, "--gpu"))
    size_bytes = parse_size(str(value), "--gpu")
    if size_bytes < MIB:
        raise BadRequest(f"{named} is too small a share; the least is 1MB")
    return GpuRequest(memory_bytes=size_bytes)


def parse_policy(value: object) -> str:
    policy = str(value).strip().lower().replace("_", "-")
    if policy == "cuda-preffered":  # OpenFL's old spelling
        return "cuda-preferred"
    if policy not in _POLICIES:
        raise BadRequest(f"--device-policy {quoted(value)} is unknown{did_you_mean(policy, _POLICIES)}")
    return policy


def parse_time_limit(value: object) -> float | None:
    if str(value).strip().lower() in ("none", "unlimited"):
        return None
    if not (seconds := parse_duration(value, "--time")):
        raise BadRequest(f"--time {quoted(value)} leaves no time to run; for no limit, write --time none")
    return seconds


def parse_flag(given: Mapping[str, Any], name: str) -> bool:
    value = given.get(name, False)
    if not isinstance(value, bool):
        raise BadRequest(f"{name} must be true or false, not {quoted(value)}")
    return value


def parse_text(value: object, what: str) -> str:
    if not isinstance(value, str | int) or not 0 < len(str(value)) <= limits.MAX_NAME_LENGTH:
        raise BadRequest(f"{what} {quoted(value)} must be text of 1 to {limits.MAX_NAME_LENGTH} characters")
    return str(value).encode("utf-8", "backslashreplace").decode()


def parse_words(value: object, what: str) -> tuple[str, ...]:
    """Parse one value, a list, or words with commas between them."""
    items = value if isinstance(value, list | tuple) else [value]
    words = [word.strip() for item in items for word in str(item).split(",")]
    if len(words) > limits.MAX_LIST_LENGTH:
        raise BadRequest(f"{what} names {len(words):,} things; the limit is {limits.MAX_LIST_LENGTH:,}")
    return tuple(dict.fromkeys(parse_text(word, what) for word in words))


def _job_ids(value: object, what: str) -> tuple[int, ...]:
    refs = [parse_ref(word) for word in parse_words(value, what)]
    for ref in refs:
        if ref.task is not None:
            raise BadRequest(f"{what} {ref} names one task; a job can only wait for all of job {ref.job}")
    return tuple(dict.fromkeys(ref.job for ref in refs))
