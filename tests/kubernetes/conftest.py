import shutil
import tempfile
from pathlib import Path

import pytest

from rigs.nvml import FakeNvml
from rigs.plugins import Plugin


@pytest.fixture
def folder():
    top = Path(tempfile.mkdtemp(prefix="kube-", dir="/tmp"))  # short, for its sockets
    (top / "plugins").mkdir()
    yield top / "plugins"
    shutil.rmtree(top)


@pytest.fixture
def new_plugin(tmp_path):
    """Starts the real command. A traceback in its output fails the test."""
    plugins = []

    def start(home, folder, *words):
        plugins.append(Plugin(home, folder, words, tmp_path / f"plugin{len(plugins)}.log"))
        return plugins[-1]

    yield start
    for plugin in plugins:
        plugin.kill()
        assert "Traceback" not in plugin.log(), plugin.log()


@pytest.fixture
def nvml(tmp_path):
    return FakeNvml(tmp_path)


@pytest.fixture
def real(nvml, new_home):
    """A home whose cards are the stand-in driver's."""
    home = new_home(env=nvml.env | {"CUDA_VISIBLE_DEVICES": None})
    home.configure('[node]\nprobe_every = "0.2s"\n')
    return home
