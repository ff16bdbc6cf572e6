import contextlib
import json

import pytest

from rigs.libcuda import FakeCuda
from rigs.pools import eventually, tagged

FAST = '[node]\nprobe_every = "0.1s"\noverrun_after = "0.5s"\nlibvirt = "none"\n'


class Report(dict):
    """This is the JSON of `hirsel doctor --run`."""

    def results(self, name):
        return [check["result"] for check in self["checks"] if check["name"] == name]

    def check(self, name, subject=None):
        (found,) = (c for c in self["checks"] if c["name"] == name and subject in (None, c["subject"]))
        return found

    def named(self, result):
        return {check["name"] for check in self["checks"] if check["result"] == result}


@pytest.fixture
def new_cuda(tmp_path, nvml):
    with contextlib.ExitStack() as drivers:
        yield lambda cards, **options: drivers.enter_context(FakeCuda(tmp_path, nvml, cards, **options))


@pytest.fixture
def cuda(new_cuda, cards):
    return new_cuda(cards)


@pytest.fixture
def new_machine(new_home, tmp_path):
    """Makes a home that sees a stand-in driver, reads it often, and has a temporary folder of its own."""

    def make(cuda=None, config="", env=None):
        (scratch := tmp_path / "scratch").mkdir(exist_ok=True)
        driver = cuda.env | {"CUDA_VISIBLE_DEVICES": None} if cuda else {}
        home = new_home(env=driver | {"TMPDIR": str(scratch)} | (env or {}))
        home.configure(FAST + config)
        home.scratch = scratch
        return home

    return make


@pytest.fixture
def self_test():
    """Runs the self-test, and holds it to its exit status and to leaving no process behind."""

    def run(home, *words, status=0, command=(), **options):
        before = {process.pid for process in tagged(home.tag)}
        words = ("doctor", "--run", "--json", *words)
        call = home.execute if command else home.hirsel
        done = call(*command, *words, status=None, **options)
        assert done.returncode == status and not done.stderr, done.stdout + done.stderr
        report = Report(json.loads(done.stdout))
        assert report["passed"] == (status == 0)
        if not before:
            eventually(lambda: not tagged(home.tag), 10)
        return report

    return run
