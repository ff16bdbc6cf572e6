import os
from unittest import mock

import pytest

import hirsel
from rigs.pools import Home, end_tagged


@pytest.fixture(scope="module")
def running_home(tmp_path_factory):
    """A pool with one card of 16 GB, which this process is a client of."""
    home = Home(tmp_path_factory.mktemp("functions"), tag := os.urandom(8).hex())
    home.hirsel("up", "--simulate", "t4:1", "--cpus", "8")
    with mock.patch.dict(os.environ, home.env, clear=True):
        yield home
    end_tagged(tag)
    assert "Traceback" not in home.log()


@pytest.fixture(scope="module")
def pool(running_home):
    with hirsel.connect(running_home.path) as pool:
        yield pool
