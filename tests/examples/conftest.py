from importlib.util import find_spec
from pathlib import Path

import pytest

from rigs.needs import need


@pytest.fixture
def example():
    """The path of a file under examples/, given the packages that it imports."""

    def find(name, *packages):
        for package in packages:
            need(find_spec(package), f"needs {package}: pip install -e '.[demo,torch]'")
        return Path(__file__).parents[2] / "examples" / name

    return find
