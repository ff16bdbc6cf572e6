import pytest
from checkpoint.launching import Launcher, need_torch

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
def process_group():
    """PyTorch's default group, with this process as its only rank."""
    need_torch()
    import torch.distributed

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.fixture
def launch(tmp_path, tag, outside_any_job):
    return Launcher(tmp_path, tag)
