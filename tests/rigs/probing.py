"""A real probe with real children, for tests that are not themselves asynchronous."""

import asyncio
import time

import psutil
import pytest

from hirsel.model.gpus.monitor_settings import DeviceSettings
from hirsel.node.probe import Probe
from rigs.nvml import FakeNvml

DEADLINE = 1.0


class Probing:
    def __init__(self, probe):
        self.probe = probe

    def read(self):
        return asyncio.run(self.probe.read())

    def until(self, condition):
        """The first survey that meets the condition."""
        return eventually(lambda: survey if condition(survey := self.read()) else None)


def eventually(produce, seconds=30):
    give_up_at = time.monotonic() + seconds
    while not (value := produce()):
        assert time.monotonic() < give_up_at, "the condition never came true"
        time.sleep(0.02)
    return value


def health(survey):
    return [card.healthy for card in survey.cards]


def said(survey, level):
    """All the findings of one level, as text."""
    return "\n".join(f"{f.subject}: {f.text} {f.advice}" for f in survey.findings if f.level == level)


def children():
    """This process's children, as far as they are new since the test began."""
    return [child for child in psutil.Process().children() if child not in _inherited]


_inherited = set()


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Makes a stand-in driver, which every probe started afterwards uses."""

    def make(**options):
        nvml = FakeNvml(tmp_path, **options)
        for name, value in nvml.env.items():
            monkeypatch.setenv(name, value)
        return nvml

    return make


@pytest.fixture
def nvml(driver):
    return driver()


@pytest.fixture
def probing(monkeypatch):
    """Makes probes from the fields of `DeviceSettings`, and checks that closing them leaves no child."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    _inherited.update(psutil.Process().children())
    probes = []

    def make(seed="node", state_file=None, **settings):
        probes.append(Probe(DeviceSettings(**{"deadline": DEADLINE} | settings), seed, state_file))
        return Probing(probes[-1])

    yield make
    for probe in probes:
        probe.close()
    assert children() == []
