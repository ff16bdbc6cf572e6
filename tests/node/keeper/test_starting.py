"""How the keeper starts a process, and that nothing in one job's start can take it down."""

import os
import signal

import pytest

from hirsel.model.jobs.spec import filled_in
from hirsel.model.limits import MAX_KEEPER_LOSSES
from hirsel.node.keeper import nccl
from hirsel.node.keeper.conditions import Conditions
from hirsel.node.keeper.sessions import Duplicate, Open, start_session
from rigs.pools import PYTHON

REPORT = """
import os, signal
print(os.getsid(0) == os.getpid(), signal.getsignal(signal.SIGHUP).name, os.environb[b"V"], os.read(0, 1))
print([each.name for each in signal.pthread_sigmask(signal.SIG_BLOCK, ())])
"""
DEFECT = """
import sys
if "hirsel.node.keeper" in sys.orig_argv:
    import os
    change = os.chdir
    def chdir(path):
        if os.fsencode(path).endswith(b"cursed"):
            raise NotImplementedError("this build cannot do that")
        change(path)
    os.chdir = chdir
"""


@pytest.mark.parametrize("forked", [False, True])
def test_both_ways_of_starting_give_the_same_process(tmp_path, forked):
    conditions, python = Conditions(safe_for_keeper=not forked), os.fsencode(PYTHON)
    redirections = [
        Open(0, b"/dev/zero", os.O_RDONLY),
        Open(2, bytes(tmp_path / "log"), os.O_WRONLY | os.O_CREAT),
        Duplicate(1, 2),
    ]
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        argv = [python, b"-c", REPORT.encode()]
        pid = start_session(python, argv, {b"V": b"\xff"}, redirections, conditions, (signal.SIGUSR2,))
    finally:
        signal.signal(signal.SIGHUP, before)

    assert os.waitpid(pid, 0)[1] == 0
    assert (tmp_path / "log").read_text().splitlines() == [
        "True SIG_DFL b'\\xff' b'\\x00'",
        "['SIGUSR2']",
    ]
    with pytest.raises(FileNotFoundError):
        start_session(b"/no/such/program", [b"x"], {}, [], conditions)


@pytest.mark.parametrize("ranks", ["1", "2"])
def test_an_unexpected_error_fails_that_job_alone_with_its_cause(home, gate, ranks):
    (home.folder / "sitecustomize.py").write_text(DEFECT)
    (home.folder / "cursed").mkdir()
    home.hirsel("up", "--cpus", "4", env={"PYTHONPATH": str(home.folder)})
    home.until(bystander := home.submit(*gate.command), "running")

    done = home.hirsel("run", "-n", ranks, "true", cwd=home.folder / "cursed", status=125)

    assert "could not start" in done.stderr and "NotImplementedError: this build cannot" in done.stderr
    gate.open()
    assert (home.ended(bystander)["state"], home.show(bystander)["attempt"]) == ("succeeded", 1)
    assert "in chdir" in home.log()
    next(home.path.glob("hosts/*/hirsel.log")).write_text("")


@pytest.mark.parametrize("name", ["KILL", "TERM"])
def test_a_job_that_keeps_killing_its_keeper_fails_and_its_neighbour_does_not(home, gate, name):
    home.hirsel("up", "--cpus", "2")
    home.until(bystander := home.submit(*gate.command), "running")

    view = home.ended(home.submit("sh", "-c", f"kill -{name} $PPID; exec sleep 60"))

    assert (view["state"], view["attempt"]) == ("failed", MAX_KEEPER_LOSSES)
    assert "keeper died under it" in view["reason"]
    gate.open()
    assert home.ended(bystander)["state"] == "succeeded"


def test_a_shells_own_variables_are_left_alone(home):
    script = 'index=i line=l; echo "${index} {index} ${line} {line} ${#line}{index}"'

    assert home.hirsel("run", "--each-line", "-", "sh", "-c", script, input="x\n").stdout == "i 0 l x 10\n"
    launcher = home.hirsel(
        "run", "--launcher", "sh", "-c", "ranks=r hostfile=h; echo ${ranks}${hostfile} {ranks}"
    )
    assert launcher.stdout == "rh 1\n"


def test_a_value_is_not_taken_for_one_of_the_nodes_placeholders(home):
    value = "{port}{ranks}{hostfile}"
    command = ("sh", "-c", '[ "$1" = "$HIRSEL_PORT" ] && echo "$2 $3"', "sh", "{port}", "{ranks}", "{line}")

    done = home.hirsel("run", "--port", "any", "--launcher", "--each-line", "-", *command, input=value)

    assert done.stdout == f"1 {value}\n"


def test_a_value_that_looks_like_a_placeholder_is_not_filled_in_again():
    values = {b"{line}": b"{index}", b"{index}": b"3"}

    assert filled_in([b"{line}{index}{other}", b"{{index}}"], values) == [b"{index}3{other}", b"{3}"]


def test_an_interface_that_nccls_config_names_is_not_overridden(lab):
    a, b = lab.pool("ab", "--cpus", "1")
    job = ("run", "--each-node", "sh", "-c", "echo ${NCCL_SOCKET_IFNAME-unset}")
    (a.folder / ".nccl.conf").write_text("NCCL_DEBUG=WARN\nNCCL_SOCKET_IFNAME=ib0\n")

    assert a.hirsel(*job, env={"HOME": str(a.folder)}).stdout.count("] unset\n") == 2
    assert a.hirsel(*job, env={"HOME": str(b.folder)}).stdout.count("] =") == 2


def test_each_file_that_nccl_reads_counts_and_a_comment_does_not(tmp_path, monkeypatch):
    monkeypatch.setattr(nccl, "_SITE_CONFIG", bytes(site := tmp_path / "site.conf"))
    (tmp_path / "own.conf").write_text("NAME=1\r\n")
    os.mkfifo(tmp_path / "pipe")
    site.write_text("# NAME=1\nNAME_TOO=1\n")

    def is_set(file):
        return nccl.is_configured(b"NAME", {b"NCCL_CONF_FILE": file}, bytes(tmp_path))

    assert (is_set(b"own.conf"), is_set(b"missing"), is_set(b"pipe"), is_set(b".")) == (
        True,
        False,
        False,
        False,
    )
    site.write_text("NAME=1")
    assert is_set(b"missing")
