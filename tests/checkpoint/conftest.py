import pytest
from checkpoint.launching import Launcher

_OF_A_JOB = (
    "JOB_ID",
    "ATTEMPT",
    "ARRAY_INDEX",
    "CHECKPOINT_DIR",
    "CHECKPOINT_ACCESS",
    "PROGRESS",
    "RESUME_FROM",
)


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in (*(f"HIRSEL_{name}" for name in _OF_A_JOB), "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoints"


@pytest.fixture
def launch(tmp_path, tag, outside_any_job):
    return Launcher(tmp_path, tag)
