import pytest

from rigs.browser import browser, open_page  # noqa: F401


@pytest.fixture
def watched(new_home, nvml, cards):
    """A running pool with two stand-in cards of 16 GiB."""
    home = new_home(env=nvml.env | {"CUDA_VISIBLE_DEVICES": None})
    home.configure('[node]\nname = "gpu-1"\ncpus = 8\nprobe_every = "0.2s"\n[pool]\nidle_warn = "1s"\n')
    home.hirsel("up")
    return home
