"""The life of the probe's child processes."""

import asyncio
import os
import subprocess
import sys
import threading

import psutil
import pytest

from hirsel.node.probe import probe as probe_module
from rigs.probing import children, eventually, health, said


def test_one_child_serves_every_read_and_outlives_the_thread_that_started_it(nvml, probing):
    nvml.add_card()
    probe = probing()
    starter = threading.Thread(target=lambda: (probe.probe.start(), probe.read()))
    starter.start()
    starter.join()
    [child] = children()
    descriptors = psutil.Process().num_fds()

    assert [health(probe.read()) for _ in range(5)] == [[True]] * 5
    assert children() == [child]
    assert psutil.Process().num_fds() <= descriptors


def test_the_child_imports_neither_dask_nor_asyncio(nvml, probing, monkeypatch, capfd):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    probing().read()

    imported = {line.rpartition("|")[2].strip() for line in capfd.readouterr().err.splitlines()}

    assert "pynvml" in imported
    assert not imported & {"asyncio", "dask", "distributed"}


def test_a_child_that_is_killed_while_idle_is_replaced_and_no_card_is_blamed(nvml, probing):
    nvml.add_card()
    probe = probing()
    probe.read()
    [child] = children()

    child.kill()
    eventually(lambda: child.status() == psutil.STATUS_ZOMBIE)

    assert health(probe.read()) == [True]


@pytest.mark.parametrize(("python", "words"), [("/bin/false", "ended at once"), ("/missing", "No such file")])
def test_a_child_that_cannot_start_is_reported_and_tried_again(nvml, probing, monkeypatch, python, words):
    nvml.add_card()
    probe = probing()
    with monkeypatch.context() as broken:
        broken.setattr(sys, "executable", python)
        assert words in said(probe.read(), "error")

    assert not said(probe.until(lambda survey: health(survey) == [True]), "error")


def test_reads_may_overlap_or_be_cancelled(nvml, probing):
    nvml.add_card(fault="hang")
    nvml.add_card()
    probe = probing().probe

    async def scenario():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(probe.read(), 0.05)
        return await asyncio.gather(probe.read(), probe.read())

    assert [health(survey) for survey in asyncio.run(scenario())] == [[False, True]] * 2


def test_a_round_that_was_begun_long_ago_is_read_again(nvml, probing, monkeypatch):
    monkeypatch.setattr(probe_module, "_FRESH_SECONDS", 0)
    first = nvml.add_card()
    nvml.add_card()
    probe = probing()
    probe.probe.start()
    eventually(probe.probe._reader.poll)

    first.set(utilization=80)

    assert probe.read().cards[0].utilization == 80


def test_a_closed_probe_starts_no_child(nvml, probing):
    probe = probing()
    probe.probe.start()

    probe.probe.close()
    probe.read()

    assert children() == []


@pytest.mark.parametrize("when", ["starting", "hung"])
def test_the_child_ends_when_its_parent_is_killed(nvml, when):
    nvml.add_card(fault="hang")
    script = """
import sys
from hirsel.model.gpus.monitor_settings import DeviceSettings
from hirsel.node.probe import Probe
probe = Probe(DeviceSettings(), "node")
probe.start()
print(flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | nvml.env, **pipes) as parent:
        parent.stdout.readline()
        [child] = psutil.Process(parent.pid).children()
        if when == "hung":
            eventually(nvml.hung_pids)
        parent.kill()

    def has_ended():
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    try:
        eventually(has_ended, seconds=10)
    except AssertionError:
        child.kill()
        raise
