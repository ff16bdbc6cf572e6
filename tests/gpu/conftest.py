"""These tests need a real NVIDIA card, and skip without. They change no card's settings: `pytest -m gpu`.

The self-test uses every free card. The other tests need PyTorch for CUDA, and use the first card that CUDA
shows, which should be idle and hold 8 GiB or more.
"""

import functools
import shutil
import subprocess
import sys

import pytest

_FACTS = ("uuid", "name", "pci.bus_id", "memory.total", "memory.reserved", "driver_version")
_SETTINGS = ("mig.mode.current", "mig.mode.pending", "compute_mode", "persistence_mode", "power.limit")


def _ask(uuid, fields):
    """As NVIDIA's own tool sees the card."""
    query = ["nvidia-smi", f"--id={uuid}", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    listed = subprocess.run(query, capture_output=True, text=True)
    return None if listed.returncode else dict(zip(fields, listed.stdout.strip().split(", "), strict=True))


@functools.cache
def _first_card():
    if not shutil.which("nvidia-smi"):
        return None
    ask_cuda = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_properties(0).uuid)"]
    found = subprocess.run(ask_cuda, capture_output=True, text=True)
    return None if found.returncode else _ask(f"GPU-{found.stdout.strip()}", _FACTS + _SETTINGS)


@pytest.fixture
def card():
    if (card := _first_card()) is None or card["mig.mode.current"] == "Enabled":
        pytest.skip("needs a real NVIDIA card outside MIG mode, and PyTorch for CUDA")
    yield card
    assert _ask(card["uuid"], _SETTINGS) == {name: card[name] for name in _SETTINGS}


@pytest.fixture
def pool(card, new_home):
    home = new_home(env={"CUDA_VISIBLE_DEVICES": card["uuid"]})
    home.configure('[node]\nmonitors = ["nvml"]\nprobe_every = "0.2s"\noverrun_after = "1s"\n')
    home.hirsel("up", "--cpus", "8")
    return home
