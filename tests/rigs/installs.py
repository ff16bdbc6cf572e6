"""An install of Hirsel of its own, which a test can upgrade in place while its pool runs.

    install = Install(tmp_path / "venv", released_wheel)
    home = install.home(new_home, "gpu1")    # its commands, and its jobs' `python`, come from the install
    install.upgrade(built_wheel)

Its dependencies are those of the environment of its `python`, so it takes no network.
"""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from rigs.needs import need
from rigs.pools import PYTHON

ROOT = Path(__file__).parents[2]
RELEASE = "583436a"
"""The commit of the latest release."""


class Install:
    def __init__(self, folder, wheel, python=PYTHON):
        self.bin, self._python = folder / "bin", Path(python)
        subprocess.run([python, "-m", "venv", "--without-pip", folder], check=True)
        (packages,) = folder.glob("lib/python*/site-packages")
        ask = [python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
        (packages / "dependencies.pth").write_bytes(subprocess.check_output(ask))
        self.upgrade(wheel)

    def upgrade(self, wheel):
        options = ("--quiet", "--no-index", "--no-deps", "--force-reinstall")
        subprocess.run([self.bin / "python", "-m", "pip", "install", *options, wheel], check=True)

    def home(self, new_home, name):
        env = {"PATH": f"{self.bin}:{self._python.parent}:{os.environ['PATH']}", "PYTHONPATH": None}
        return new_home(name, env=env, program=self.bin / "hirsel")


def _build_wheel(folder):
    need(find_spec("hatchling"), "needs hatchling, of the extra `test`")
    subprocess.run([PYTHON, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=folder, check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def built_wheel(tmp_path_factory):
    """From the source distribution, so that a file which that lacks is missed."""
    need(find_spec("hatchling"), "needs hatchling, of the extra `test`")
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([PYTHON, "-m", "hatchling", "build", "-t", "sdist", "-d", folder], cwd=ROOT, check=True)
    subprocess.run(["tar", "xf", *folder.glob("*.tar.gz"), "--strip-components=1"], cwd=folder, check=True)
    return _build_wheel(folder)


@pytest.fixture(scope="session")
def released_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    need(archive.returncode == 0, f"needs a clone whose history holds the release {RELEASE}")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder, check=True)
    return _build_wheel(folder)
