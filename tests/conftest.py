import itertools
import os
import shutil

import pytest

from hirsel.model.units import GIB
from rigs.hosts import Network
from rigs.installs import built_wheel, released_wheel  # noqa: F401
from rigs.kubernetes import cluster, cluster_without_kubelet  # noqa: F401
from rigs.lab import lab  # noqa: F401
from rigs.libvirt import libvirt  # noqa: F401
from rigs.mpi import mpi_program  # noqa: F401
from rigs.nvml import FakeNvml
from rigs.pools import Gate, Home, end_tagged
from rigs.slurm import slurm  # noqa: F401
from rigs.sysfs import sysfs  # noqa: F401
from rigs.team import team  # noqa: F401

_RIGS = {
    "tag",
    "network",
    "libvirt",
    "sysfs",
    "slurm",
    "cluster",
    "cluster_without_kubelet",
    "driver",
    "nvml",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the tests that use a rig. A fixture whose folder is kept from test to test counts as one."""
    for item in items:
        fixtures = [each[-1] for each in item._fixtureinfo.name2fixturedefs.values()]
        shared = [
            each for each in fixtures if each.scope != "function" and "tmp_path_factory" in each.argnames
        ]
        if shared or _RIGS.intersection(item.fixturenames):
            item.add_marker(pytest.mark.rig)


@pytest.fixture
def tag():
    """Marks this test's processes, all of which are ended afterwards."""
    tag = os.urandom(8).hex()
    yield tag
    end_tagged(tag)


@pytest.fixture
def new_home(tmp_path, tag):
    """Makes homes. A traceback in any daemon's log fails the test."""
    homes = []

    def make(name=None, **options):
        homes.append(Home(tmp_path / (name or f"user{len(homes)}"), tag, **options))
        return homes[-1]

    yield make
    end_tagged(tag)
    for home in homes:
        for link in home.path.glob("hosts/*/run"):  # a home with a long path keeps its sockets elsewhere
            if link.is_symlink():
                shutil.rmtree(link.readlink(), ignore_errors=True)
    for home in homes:
        assert "Traceback" not in home.log(), home.log()


@pytest.fixture
def home(new_home):
    """A home in which no pool runs yet."""
    return new_home()


@pytest.fixture
def new_gate(tmp_path):
    numbers = itertools.count()
    return lambda: Gate(tmp_path / f"gate{next(numbers)}")


@pytest.fixture
def gate(new_gate):
    return new_gate()


@pytest.fixture
def nvml(tmp_path):
    return FakeNvml(tmp_path)


@pytest.fixture
def cards(nvml):
    return [nvml.add_card(total_bytes=17 * GIB, reserved_bytes=GIB) for _ in range(2)]


@pytest.fixture
def network(tmp_path):
    """Makes test hosts. Whatever runs on them is killed afterwards."""
    network = Network(tmp_path / "network")
    yield network
    network.close()
