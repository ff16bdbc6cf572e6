"""Hirsel's own log is bounded."""

import logging
import os
import resource
import socket

import psutil

from hirsel.daemon.own_log import LONGEST, RepeatFilter
from hirsel.home.layout import API_SOCKET, Home
from rigs.pools import eventually


def test_a_repeated_fault_is_counted_and_not_written():
    now = [1.0]
    repeats = RepeatFilter(lambda: now[0])

    def record(text, level=logging.ERROR):
        return logging.LogRecord("any", level, "file", 1, text, (), None)

    assert sum(repeats.filter(record("broken")) for _ in range(5000)) == 10
    assert repeats.filter(record("another")) and repeats.filter(record("broken", logging.INFO))
    assert sum(repeats.filter(record(f"fault {number}")) for number in range(5000)) == 989
    now[0] += 61
    assert repeats.filter(later := record("broken")) and "9,001 repeated" in later.getMessage()


def test_a_running_pool_rotates_its_log_and_outlasts_a_lack_of_descriptors(home):
    home.hirsel("up")
    pid, paths = home.controller_pid(), Home(home.path)
    with open(paths.daemon_log, "ab") as log:
        log.write(b"filler\n" * (LONGEST // 6))
    eventually(lambda: os.path.getsize(paths.daemon_log) < LONGEST)
    assert os.path.getsize(paths.daemon_log + ".1") == LONGEST

    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (psutil.Process(pid).num_fds() + 5, limits[1]))
    callers = [socket.socket(socket.AF_UNIX) for _ in range(30)]
    for caller in callers:
        caller.connect(paths.socket(API_SOCKET))
    eventually(lambda: home.log().count("cannot accept a connection") == 10)
    for caller in callers:
        caller.close()
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)

    assert home.hirsel("run", "echo", "back").stdout == "back\n"
    assert len(home.log()) < 100_000
