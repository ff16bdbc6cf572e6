"""A child's birth from the clock is the one that the kernel gives."""

import subprocess

from hirsel.node.keeper.processes import StartTimes, process


def births_agree(births):
    for _ in range(50):
        before = births.now()
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            assert births.of(child.pid, before) == process(child.pid).birth


def test_with_the_real_clock():
    births_agree(StartTimes())


def test_with_a_clock_that_is_not_the_kernels():
    births = StartTimes()
    births.now = lambda: 1
    births_agree(births)
