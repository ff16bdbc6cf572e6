import tempfile
from pathlib import Path

import pytest
from soak.judge import judge
from soak.plan import WEIGHTS, plan
from soak.runner import Soak

from rigs.hosts import need_hosts
from rigs.mpi import COMPILERS
from rigs.needs import need


@pytest.mark.timeout(900)
def test_every_kind_of_fault_does_no_harm():
    need_hosts()
    need(COMPILERS["openmpi5"][0].exists(), "needs the extra `mpi`")
    with tempfile.TemporaryDirectory(prefix="soak-", dir="/tmp") as folder:
        soak = Soak(Path(folder), seed=1)

        evidence = soak.run(plan(len(WEIGHTS), seed=1, gap=1.2))

        assert judge(evidence) == {}, [Path(folder, "faults.log").read_text(), *evidence.logs.values()]
    assert {fault.kind for fault in soak.struck} == WEIGHTS.keys()
    assert any(life.job.startswith("lease-") for life in evidence.lives)
