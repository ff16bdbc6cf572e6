import tempfile
from pathlib import Path

import pytest
from soak.judge import judge
from soak.plan import BASIC_FAULTS, plan
from soak.runner import Soak
from soak.workload import BASIC_WORK

from rigs.hosts import need_hosts
from rigs.mpi import COMPILERS
from rigs.needs import need


@pytest.mark.rig
@pytest.mark.timeout(900)
def test_the_basic_faults_do_no_harm():
    need_hosts()
    need(COMPILERS["openmpi5"][0].exists(), "needs the extra `mpi`")
    with tempfile.TemporaryDirectory(prefix="soak-", dir="/tmp") as folder:
        soak = Soak(Path(folder), seed=1, work=BASIC_WORK)

        evidence = soak.run(plan(len(BASIC_FAULTS), seed=1, gap=1.2, kinds=BASIC_FAULTS))

        assert judge(evidence) == {}, [Path(folder, "faults.log").read_text(), *evidence.logs.values()]
    assert {fault.kind for fault in soak.struck} == set(BASIC_FAULTS)
    assert any(life.job.startswith("lease-") for life in evidence.lives)
