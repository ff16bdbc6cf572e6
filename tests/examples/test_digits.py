import os
import re
import signal
import subprocess

import pytest

from rigs.nvml import FakeNvml
from rigs.pools import PYTHON, eventually, tagged

GIB = 2**30
ROW = re.compile(r"^1\.\d +succeeded +(\d+) +([\d.]+) +\S+ +([\d.]+) +\S+s\b", re.MULTILINE)


class Demo:
    """The demo, started as a shell would: in a process group of its own, which Ctrl-C reaches."""

    def __init__(self, home, script):
        self.home, self.script = home, script
        self.scratch = home.folder / "tmp"
        self.scratch.mkdir()

    def start(self, **env):
        self.process = subprocess.Popen(
            [PYTHON, self.script],
            env=self.home.env | {"TMPDIR": str(self.scratch)} | env,
            cwd=self.home.folder,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background run ignores it
        )

    def read_until(self, start):
        text = ""
        for line in self.process.stdout:
            text += line
            if line.startswith(start):
                return text
        pytest.fail(f"the demo never said {start!r}:\n{text}")

    def finish(self, status):
        """The rest of its output, once it has ended and left nothing behind."""
        sockets = [link.resolve() for link in self.scratch.glob("*/home/hosts/*/run")]
        with self.process:
            text = self.process.stdout.read()
        assert self.process.returncode == status and "Traceback" not in text, text
        eventually(lambda: not tagged(self.home.tag))
        assert list(self.home.folder.rglob("*")) == [self.scratch]
        assert not any(folder.exists() for folder in sockets)
        return text

    def interrupt(self, number):
        os.killpg(self.process.pid, number)
        return self.finish(128 + number)


@pytest.fixture
def demo(home, example):
    return Demo(home, example("digits/demo.py", "sklearn"))


def test_the_demo_trains_a_sweep_on_shared_simulated_cards(demo):
    demo.start()
    text = demo.finish(0)

    assert "2 SIMULATED cards" in text
    rows = ROW.findall(text)
    accuracies = [float(accuracy) for _, _, accuracy in rows]
    assert len({(hidden, rate) for hidden, rate, _ in rows}) == 8
    assert re.search(r"hidden=256 rate=0.01 +queued .* needs 0.4 of a card", text)
    assert accuracies == sorted(accuracies, reverse=True) and accuracies[0] > 0.95 and accuracies[-1] > 0.7
    assert f"Best: hidden={rows[0][0]} rate={rows[0][1]}," in text


@pytest.mark.parametrize(
    ("moment", "number"),
    [("No usable GPU", signal.SIGINT), ("Submitting", signal.SIGINT), ("Submitting", signal.SIGTERM)],
    ids=["ctrl-c-while-starting", "ctrl-c-with-jobs", "terminated-with-jobs"],
)
def test_an_interrupted_demo_leaves_nothing_behind(demo, moment, number):
    demo.start()
    demo.read_until(moment)

    assert "Best:" not in demo.interrupt(number)


def test_the_demo_takes_the_real_cards_that_have_room(demo, tmp_path):
    nvml = FakeNvml(tmp_path)
    nvml.add_card(model="Busy").set_processes({os.getpid(): 40 * GIB})
    nvml.add_card(model="Idle")
    del demo.home.env["CUDA_VISIBLE_DEVICES"]
    demo.start(**nvml.env)

    text = demo.read_until("$ hirsel status")
    text += demo.interrupt(signal.SIGINT)

    assert "on 1 of this machine's real GPUs" in text
    assert "Idle" in text and "Busy" not in text and "simulated" not in text.lower()


def test_the_pytorch_version_learns_on_the_device_that_the_pool_chose(home, example):
    script = example("digits/train_torch.py", "torch", "sklearn")
    options = ["--gpu", "2GB", "--device-policy", "cuda-preferred"]

    done = home.hirsel("run", *options, PYTHON, script, "--epochs", 10, env={"HIRSEL_DEVICE": "cuda:7"})

    lines = done.stdout.splitlines()
    assert lines[0] == "device cpu"
    assert float(lines[-1].removeprefix("accuracy ")) > 0.9


def test_the_pytorch_version_goes_by_hirsel_device(home, example):
    script = example("digits/train_torch.py", "torch", "sklearn")

    done = home.execute(PYTHON, script, "--epochs", 0, env={"HIRSEL_DEVICE": "cpu:0"})

    assert done.stdout.startswith("device cpu:0\n")
