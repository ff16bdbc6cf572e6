"""`resumable` with the real frameworks. Each program checks many cases, since an import takes seconds."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from checkpoint.launching import TESTS

from hirsel.checkpoint import resumable
from hirsel.model.errors import BadRequest
from rigs.needs import need

OLDEST = (
    "torch==2.4.1",
    "transformers==4.57.1",
    "accelerate==1.3.0",
    "lightning==2.4.0",
    "pytorch-lightning==2.4.0",
)
PROGRAMS = {
    "transformers": ("huggingface_cases.py",),
    "lightning": ("lightning_cases.py", "lightning.pytorch"),
    # It is the same code under another name.
    "pytorch_lightning": ("lightning_cases.py", "pytorch_lightning", "shuffling_and_dropout"),
}


def passes(launch, python, package, folder):
    program, *words = PROGRAMS[package]
    folder.mkdir()
    done = subprocess.run(
        [python, Path(__file__).with_name(program), *words],
        cwd=folder,
        env=launch.env | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "passed shuffling_and_dropout" in done.stdout, done.stdout + done.stderr


@pytest.mark.timeout(900)
@pytest.mark.parametrize("package", PROGRAMS)
def test_a_resumed_run_ends_as_an_unbroken_one(launch, tmp_path, package):
    need(find_spec(package), f"needs {package}: pip install -e '.[torch]'")

    passes(launch, sys.executable, package, tmp_path / package)


@pytest.mark.timeout(3600)
def test_with_the_oldest_releases_that_the_manual_names(launch, tmp_path):
    """`HIRSEL_TEST_OLDEST_TRAINERS` names a folder in which to keep their environment."""
    if not os.environ.get("HIRSEL_TEST_INSTALLS"):
        pytest.skip("takes minutes, 6 GB and a package index: set HIRSEL_TEST_INSTALLS=1")
    environment = Path(os.environ.get("HIRSEL_TEST_OLDEST_TRAINERS", tmp_path / "oldest")).absolute()
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    subprocess.run([environment / "bin/pip", "install", "--quiet", "-e", TESTS.parent, *OLDEST], check=True)

    for package in PROGRAMS:
        passes(launch, environment / "bin/python", package, tmp_path / package)


def test_what_is_no_trainer_is_refused():
    class Trainer:
        pass

    with pytest.raises(BadRequest, match="of transformers or Lightning, not Trainer; for a loop of your own"):
        resumable(Trainer())
    with pytest.raises(BadRequest, match="not the class Trainer"):
        resumable(Trainer)
