"""The wheel on conda-forge's Python, which like uv's is built for an old C library.

`.ci/run` makes that Python. `HIRSEL_TEST_PYTHON` names another, with the dependencies of `hirsel[mpi]`.
"""

import os

import pexpect
import pytest

from rigs.installs import Install
from rigs.needs import need
from rigs.pools import PATIENCE, eventually

OTHER_PYTHON = os.environ.get("HIRSEL_TEST_PYTHON", "/opt/hirsel-python-3.14/bin/python")
TRAIN = """
import os, time, numpy
from hirsel.checkpoint import Checkpointer

total = numpy.zeros(2**20)
with Checkpointer({"total": total}, every=None) as checkpoints:
    for step in checkpoints.steps(10**6 if os.environ["HIRSEL_ATTEMPT"] == "1" else 1):
        total += 1
        print("going")
        time.sleep(0.05)
print(checkpoints.resumed.step, int(total[-1]))
"""


@pytest.mark.timeout(400)
def test_jobs_gangs_shells_and_checkpoints_work(tmp_path, new_home, built_wheel, mpi_program):
    need(os.path.exists(OTHER_PYTHON), f"needs {OTHER_PYTHON}, which .ci/run makes")
    install = Install(tmp_path / "venv", built_wheel, OTHER_PYTHON)
    home, second = install.home(new_home, "first"), install.home(new_home, "second")
    home.hirsel("up", "--cpus", "1", "--simulate", "t4", "--listen", "127.0.0.1:0")
    second.hirsel("join", home.hirsel("invite").stdout.strip(), "--name", "second", "--cpus", "1")
    assert {each.exe() for each in home.processes()} == {os.path.realpath(OTHER_PYTHON)}

    assert home.hirsel("run", "--gpu", "1GB", "echo", "hello").stdout == "hello\n"
    assert home.execute("nice", "-n", "3", "hirsel", "run", "nice").stdout == f"{min(os.nice(0) + 3, 19)}\n"
    assert sorted(home.hirsel("run", "-n", "2", "printenv", "RANK").stdout.splitlines()) == ["[0] 0", "[1] 1"]
    assert home.hirsel("run", "--mpi", "-n", "2", mpi_program("mpich")).stdout.count("of 2") == 2

    env = {name: value for name, value in home.env.items() if value is not None}
    shell = pexpect.spawn(str(home.program), ["shell", "sh"], env=env, cwd=home.folder, timeout=PATIENCE)
    shell.expect(r"[#$] ")
    shell.sendline("tty </dev/tty; exit 3")
    shell.expect("/dev/tty\r")
    shell.expect(pexpect.EOF)
    assert shell.wait() == 3

    job = home.submit("python", "-c", TRAIN)
    eventually(lambda: home.logs(job))
    home.hirsel("cancel", job)
    saved = home.ended(job)["checkpoint_step"]
    home.hirsel("retry", job)
    assert home.ended(job)["state"] == "succeeded" and home.logs(job).endswith(f"{saved} {saved}\n")

    home.hirsel("dashboard", "--json")
    second.hirsel("down")
    home.hirsel("down")
    assert "Warning" not in home.log() + second.log()
