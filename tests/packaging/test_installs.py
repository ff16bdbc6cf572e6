"""Every way to install, from a package index. `HIRSEL_TEST_INSTALLS=1` asks for these."""

import os
import subprocess
from pathlib import Path

import pytest

from rigs.pools import PYTHON

pytestmark = [pytest.mark.usefixtures("online"), pytest.mark.timeout(1800)]
ROOT = Path(__file__).parents[2]
SAMPLE = (
    "checkpoint/test_commands.py checkpoint/test_values.py cli/test_jobs.py client config controller "
    "devices/test_nvml.py dvm kubernetes/test_calls.py model node/test_mig_on_demand.py released "
    "packaging/test_wheel.py simulation trust "
    "examples/test_digits.py::test_the_demo_trains_a_sweep_on_shared_simulated_cards"
)
"""Between them, these use every dependency."""


@pytest.mark.parametrize("extra", [None, "demo", "kubernetes", "mpi", "plot", "torch"])
@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_pip_installs_it_with_each_extra(user, request, source, extra):
    place = request.getfixturevalue(source)
    user.make_venv()

    user.pip("install", f"hirsel{f'[{extra}]' if extra else ''} @ {'file://' * (source == 'wheel')}{place}")

    user.pip("check")
    user.run_the_main_job()
    if extra:
        user.use(extra)


def test_it_works_with_the_lowest_versions_that_it_claims(tmp_path):
    tools, lowest = tmp_path / "tools", tmp_path / "lowest"
    for command in (
        [PYTHON, "-m", "venv", tools],
        [tools / "bin/pip", "install", "--quiet", "uv"],
        [PYTHON, "-m", "venv", lowest],
        [
            tools / "bin/uv",
            "pip",
            "install",
            "--python",
            lowest,
            "--resolution",
            "lowest-direct",
            "-e",
            ".[test]",
        ],
    ):
        subprocess.run(command, cwd=ROOT, env=os.environ | {"UV_SYSTEM_CERTS": "1"}, check=True)

    tests = [
        lowest / "bin/pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--basetemp",
        tmp_path / "t",
        *SAMPLE.split(),
    ]

    assert subprocess.run(tests, cwd=ROOT / "tests").returncode == 0
