"""This module applies a user's defaults for job options, from the `[job]` table of their config."""

from __future__ import annotations

import os
from typing import Any

from hirsel.home.layout import default_config_path
from hirsel.model.errors import BadRequest

_GANG = ("ranks", "nodes", "each_node")
_ONE_JOBS_OWN = ("array", "each_line", "grid", "each_row", "after", "after_any", "resume_from")


def with_defaults(options: dict[str, Any]) -> dict[str, Any]:
    path = default_config_path(os.environ)
    if not os.path.exists(path):
        return options
    from hirsel.config.toml_files import read_config

    if not (defaults := read_config(path).get("job")):
        return options
    check_defaults(defaults, path)
    overruled = _overruled(defaults, options)
    if "env" in defaults and "env" in options:
        from hirsel.model.jobs.code import parse_variables

        options = options | {"env": parse_variables(defaults["env"]) | parse_variables(options["env"])}
    return {name: value for name, value in defaults.items() if name not in overruled} | options


def _overruled(defaults: dict[str, Any], options: dict[str, Any]) -> set[str]:
    """Return the defaults to drop. One gives way to whatever it contradicts, not only to the same option."""
    from hirsel.model.jobs.notify import parse_urls
    from hirsel.model.jobs.options import parse_gpu, parse_policy, parse_time_limit, parse_words
    from hirsel.model.jobs.signals import parse_timed_signal

    names = set(_GANG) if any(options.get(name) for name in _GANG) else set()
    if "device_policy" in defaults and ("gpu" in options or options.get("gpu_model")):
        wants_one = "gpu" not in options or parse_gpu(options["gpu"]) is not None
        if wants_one == (parse_policy(defaults["device_policy"]) == "cpu-only"):
            names.add("device_policy")
    typed_policy = parse_policy(options.get("device_policy") or "cpu-only")
    asks_for_a_gpu = typed_policy != "cpu-only" or options.get("gpu_model")
    if "gpu" in defaults and asks_for_a_gpu and parse_gpu(defaults["gpu"]) is None:
        names.add("gpu")
    if "%" in str(options.get("array", "")):
        names.add("max_parallel")
    if options.get("launcher"):
        names |= {"mpi", "own_dvm"}
    if options.get("mpi") or options.get("own_dvm"):
        names.add("launcher")
    if options.get("no_requeue") or ("time" in options and parse_time_limit(options["time"]) is None):
        names.add("requeue_at_limit")
    if options.get("requeue_at_limit"):
        names.add("no_requeue")
    if "exclude" in defaults and options.get("on"):
        excluded = set(parse_words(defaults["exclude"], "exclude"))
        names |= {"exclude"} if excluded.intersection(parse_words(options["on"], "--on")) else set()
    if (defaults | options).get("image") in (None, "none"):
        names.add("mount")
    if "resume_from" in options:
        names.add("checkpoint_dir")
    if "signal" in defaults and "time" in options:
        limit = parse_time_limit(options["time"])
        names |= {"signal"} if limit is None or limit <= parse_timed_signal(defaults["signal"])[1] else set()
    merged = defaults | options
    if "notify_on" in defaults and not parse_urls(merged.get("notify", ()), "--notify"):
        names.add("notify_on")
    # These say what kind of GPU a job gets if it asks for one; they do not ask.
    if "gpu" not in merged and "device_policy" not in merged:
        names.add("gpu_model")
    if "share_cards" in defaults and ((gpu := parse_gpu(merged.get("gpu", 0))) is None or gpu.whole):
        names.add("share_cards")
    if "isolated" in defaults and (gpu := parse_gpu(merged.get("gpu", 0))) and gpu.millionths:
        names.add("isolated")
    return names


def check_defaults(defaults: dict[str, Any], path: str) -> None:
    from hirsel.model.jobs.code import parse_variables
    from hirsel.model.jobs.containers import parse_container
    from hirsel.model.jobs.options import build_spec
    from hirsel.model.times import with_begin_parsed

    try:
        for name in _ONE_JOBS_OWN:
            if name in defaults:
                raise BadRequest(f"{name} belongs to one job, so it cannot have a default")
        for name in ("time", "grace", "mem"):
            # As text, a bare number is refused for want of a unit, and is not read as bytes.
            if isinstance(defaults.get(name), int | float):
                defaults[name] = str(defaults[name])
        parse_variables(defaults.get("env", ()))
        if not isinstance(defaults.get("cwd", ""), str):
            raise BadRequest("cwd must be the path of a folder")
        for_the_pool = {name: value for name, value in defaults.items() if name not in ("cwd", "env")}
        parse_container({"image": "/"} | defaults, b"/")
        build_spec({"notify": "json://given-later"} | with_begin_parsed(for_the_pool), "job")
    except BadRequest as error:
        raise BadRequest(f"{path}: [job] {error}") from None
