"""The keeper reads the machine's other processes once, and its own descendants every time."""

import os
import subprocess

from hirsel.node.keeper import processes
from hirsel.node.keeper.strangers import Strangers


def pids(children):
    return {each.pid for siblings in children.values() for each in siblings}


def test_strangers_are_read_once_and_descendants_always():
    strangers, command = Strangers(), ["sh", "-c", "exec 3<&0; cat <&3 & echo $!; wait"]
    assert 1 in pids(strangers.read_others(()))

    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as shell:
        cat = int(shell.stdout.readline())
        for skip in ((), {shell.pid}, ()):
            children = strangers.read_others(skip)
            assert 1 not in pids(children)
            assert processes.with_descendants([shell.pid], children) == {shell.pid, cat}
        assert shell.pid in {each.pid for each in children[os.getpid()]}


def test_a_later_process_with_a_strangers_pid_is_read():
    strangers = Strangers()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as cat:
        strangers._inodes[cat.pid] = os.stat(f"/proc/{cat.pid}").st_ino + 1

        assert cat.pid in pids(strangers.read_others(()))
