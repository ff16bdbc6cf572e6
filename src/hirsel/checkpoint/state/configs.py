"""This module converts OmegaConf's lists and dicts, which Hydra also uses, to plain values and back.

Interpolations are saved resolved and saved text is escaped, so a checkpoint never calls a resolver.
"""

from __future__ import annotations

import contextlib
import importlib
import re
import sys
from typing import Any

_UNRESOLVED = "???"


def is_config(value: Any) -> bool:
    library = sys.modules.get("omegaconf")
    return library is not None and isinstance(value, library.DictConfig | library.ListConfig)


def plain(config: Any) -> Any:
    """Return the resolved values. One that is missing, or cannot be resolved, becomes OmegaConf's `???`."""
    if not is_config(config):
        return config
    library = sys.modules["omegaconf"]

    def item(key: Any) -> Any:
        try:
            return plain(config[key])
        except library.errors.OmegaConfBaseException:
            return _UNRESOLVED

    if isinstance(config, library.ListConfig):
        return [item(index) for index in range(len(config))]
    return {key: item(key) for key in config}


def built(values: Any) -> Any:
    library = importlib.import_module("omegaconf")
    return library.OmegaConf.create(_escaped(values), flags={"allow_objects": True})


def refill(config: Any, values: Any) -> None:
    """Change only the values that differ, so that the program's interpolations stay where they agree."""
    library = sys.modules["omegaconf"]
    with library.read_write(config), library.open_dict(config):
        if isinstance(values, list):
            del config[len(values) :]
            config.extend(_escaped(values[len(config) :]))
        else:
            for key in [key for key in config if key not in values]:
                del config[key]
        # A value that is set may be what an interpolation refers to, so those are compared last.
        keys = range(len(values)) if isinstance(values, list) else values
        now = plain(config)
        had = range(len(now)) if isinstance(now, list) else now
        for key in sorted(
            keys, key=lambda key: key in had and library.OmegaConf.is_interpolation(config, key)
        ):
            live: Any = _UNRESOLVED if key in had else None
            with contextlib.suppress(library.errors.OmegaConfBaseException, KeyError):
                live = config[key]
            if is_config(live) and type(plain(live)) is type(values[key]):
                refill(live, values[key])
            elif key not in had or repr(live) != repr(values[key]):
                config[key] = _escaped(values[key])


def _escaped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item) for item in value]
    if hasattr(value, "__dataclass_fields__") or hasattr(value, "__attrs_attrs__"):
        raise ValueError(f"a saved config cannot hold a {type(value).__name__}")  # OmegaConf would read it
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value
