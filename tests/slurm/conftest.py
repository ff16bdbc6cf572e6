import itertools
import shlex

import pytest

from rigs.pools import eventually


class Cluster:
    """A user on the login node, who sends batch scripts."""

    def __init__(self, slurm, home, new_gate):
        self.slurm, self.home, self._new_gate = slurm, home, new_gate
        self._numbers = itertools.count()

    def sbatch(self, script, *options, nodes="small,large"):
        (path := self.home.folder / f"batch{next(self._numbers)}").write_text(
            f"#!/bin/sh\nset -e\n{script}\n"
        )
        return self.home.execute("sbatch", "--parsable", "-w", nodes, *options, path).stdout.strip()

    def output(self, allocation):
        path = self.home.folder / f"slurm-{allocation}.out"
        return path.read_text() if path.exists() else ""

    def finish(self, allocation, state="COMPLETED"):
        """Its output, once it is over and has left nothing."""
        assert self.slurm.until_over(allocation) == state, self.output(allocation)
        eventually(lambda: not self.slurm.leftovers())
        return self.output(allocation)

    def pool(self, *options, up=(), then="hirsel down", **where):
        """An allocation whose pool is up, and the gate at which its script waits."""
        gate = self._new_gate()
        script = f"hirsel up {shlex.join(up)}\necho ready\n{gate.shell}\n{then}"
        allocation = self.sbatch(script, *options, **where)

        def ready():
            assert self.slurm.state(allocation) in ("PENDING", "RUNNING"), self.output(allocation)
            return "ready\n" in self.output(allocation)

        eventually(ready, 120)
        return allocation, gate


@pytest.fixture
def cluster(slurm, new_home, new_gate):
    home = new_home(prefix=slurm.login.prefix, env=slurm.env)
    yield Cluster(slurm, home, new_gate)
    for log in home.folder.glob("**/hosts/*/*.log"):
        assert "Traceback" not in log.read_text(), log.read_text()
