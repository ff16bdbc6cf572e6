"""These tests need a real NVIDIA card and PyTorch for CUDA, and skip without. They change no card's settings.

They use the first card, which should be idle: `pytest -m gpu`.
"""

import csv
import functools
import shutil
import subprocess
import sys

import pytest

_FIELDS = (
    "uuid",
    "name",
    "pci.bus_id",
    "memory.total",
    "memory.reserved",
    "driver_version",
    "mig.mode.current",
)


@functools.cache
def _first_card():
    """As NVIDIA's own tool sees it."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", f"--query-gpu={','.join(_FIELDS)}", "--format=csv,noheader,nounits"]
    listed = subprocess.run(query, capture_output=True, text=True)
    usable = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    if listed.returncode or subprocess.run(usable, capture_output=True).returncode:
        return None
    return next(csv.DictReader(listed.stdout.splitlines(), _FIELDS, skipinitialspace=True), None)


@pytest.fixture
def card():
    if (card := _first_card()) is None or card["mig.mode.current"] == "Enabled":
        pytest.skip("needs a real NVIDIA card outside MIG mode, and PyTorch for CUDA")
    return card


@pytest.fixture
def pool(card, new_home):
    home = new_home(env={"CUDA_VISIBLE_DEVICES": card["uuid"]})
    home.configure('[node]\nprobe_every = "0.2s"\noverrun_after = "1s"\n')
    home.hirsel("up", "--cpus", "8")
    return home
