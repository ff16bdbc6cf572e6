"""The tests' own Slurm, for the benchmarks that need one. Starting it needs root."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench import CannotRun

TESTS = Path(__file__).parents[1] / "tests"


@contextlib.contextmanager
def running_slurm() -> Iterator[tuple[Path, Any]]:
    """Yield a temporary folder, and the rig."""
    import pytest

    sys.path.insert(0, str(TESTS))
    from rigs.hosts import Network
    from rigs.slurm import Slurm

    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as rigs:
        try:
            network = rigs.enter_context(contextlib.closing(Network(Path(folder))))
            slurm = rigs.enter_context(contextlib.closing(Slurm(network, "benchmark")))
        except (pytest.skip.Exception, pytest.fail.Exception) as lack:
            raise CannotRun(str(lack)) from None
        yield Path(folder), slurm
