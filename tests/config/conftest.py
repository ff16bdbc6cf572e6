import os
from pathlib import Path

import pytest

from hirsel.home.layout import default_config_path


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    """The user's own config file, which does not exist yet."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    path = Path(default_config_path(os.environ))
    assert path.is_relative_to(tmp_path)
    path.parent.mkdir(exist_ok=True)
    return path
