"""Someone who follows a page, with the programs that the manual takes them to have."""

import re
import shutil
from importlib.util import find_spec

from docs.manual import PAGES, ROOT
from docs.unrun import is_run

from rigs.pools import PYTHON

CONFIG = """
[node]
cpus = 16
simulate = "a100-80gb:4,a100-80gb+mig,v100-32gb+vgpu"
labels = { room = "b12" }
"""
_TRAIN = """
import os, sys

print("training on", os.environ["HIRSEL_DEVICE"])
if sys.argv[1:] == ["--seed", "17"] and not os.path.exists("failed-once"):
    open("failed-once", "w").close()
    sys.exit("a sweep needs a task that fails")
"""
_TRAIN_AND_SAVE = """
import os
from hirsel.checkpoint import Checkpointer

if os.environ.get("RANK", "0") == "0":
    with Checkpointer({}, comm=False) as checkpoints:
        list(checkpoints.steps(3))
"""
_OWN_NAMES = """
import numpy

model, optimizer, dataset = {"weights": numpy.zeros(3)}, {"rate": 0.1}, numpy.arange(100_000)


def train(batch):
    model["weights"] += 1
"""
_USES = {
    "Writing a monitor": """
Path("cards/0000:3b:00.0").mkdir(parents=True)
Path("cards/0000:3b:00.0/memory").write_text("1024")
monitor = AcmeMonitor(AcmeOptions("cards"), "seed")
assert [monitor.read(key).memory_bytes for key in monitor.scan().keys] == [1024]
"""
}
"""What puts an example to use, if it only defines something."""
_NEEDS_TORCH = re.compile(r"import torch|torchrun --|train_torch")


class Reader:
    """`user(machine, root)` gives the `Home` at which a command is typed."""

    def __init__(self, folder, user, page, solver):
        self.folder, self._user, self._solver = folder, user, solver
        self.lacked_torch, self._invitation = False, "INVITATION"
        folder.mkdir(exist_ok=True)
        (folder / "examples").symlink_to(ROOT / "examples")
        (folder / "train.py").write_text(_TRAIN_AND_SAVE if page.path.stem == "checkpoints" else _TRAIN)
        for block in PAGES["docs/reference.md"].blocks:
            if block.language == "csv":
                (folder / block.lead.strip("`:")).write_text(block.text)

    def prepare(self, block):
        """Returns the commands to run."""
        commands = [each for each in block.commands() if is_run(each) and self._can(each.text)]
        if any("./solver" in each.text for each in commands):
            shutil.copy(self._solver(), self.folder / "solver")
        return commands

    def follow(self, block):
        commands = self.prepare(block)
        if block.language == "python":
            self._run_python(block)
        elif block.language == "console" or "sudo " in block.text:
            for command in commands:
                self._type(command)
        else:
            self._bash("\n".join(command.text for command in commands))

    def _can(self, text):
        if lacks := bool(_NEEDS_TORCH.search(text)) and not find_spec("torch"):
            self.lacked_torch = True
        return not lacks

    def _bash(self, script, machine="", root=False):
        return self._user(machine, root).execute("bash", "-euo", "pipefail", "-c", script, cwd=self.folder)

    def _type(self, command):
        text = command.text.removeprefix("sudo ").replace("INVITATION", self._invitation)
        said = self._bash(text, command.machine, command.text.startswith("sudo ")).stdout
        if text.startswith("hirsel invite"):
            self._invitation = said.strip()
        if command.output:
            assert list(map(str.split, said.splitlines())) == list(map(str.split, command.output)), (
                command.text
            )

    def _run_python(self, block):
        if self._can(block.text):
            (self.folder / "example.py").write_text(_OWN_NAMES + block.text + _USES.get(block.heading, ""))
            in_a_job = {"HIRSEL_CHECKPOINT_DIR": str(self.folder / "checkpoints")}
            self._user("", False).execute(PYTHON, "example.py", cwd=self.folder, env=in_a_job)
