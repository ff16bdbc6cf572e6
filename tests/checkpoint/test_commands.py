"""`hirsel checkpoint`."""

import numpy as np
import pytest
from checkpoint.folders import flip, generations, state_at
from checkpoint.threads import on_ranks, save
from safetensors.numpy import load_file


def save_steps(path_of):
    for step in (1, 2):
        on_ranks(
            3, lambda comm, step=step: save(state_at(step, comm.rank, 3), path_of(comm.rank), step, comm)
        )


@pytest.fixture
def saved(path):
    save_steps(lambda _: path)
    return path


def test_verify_finds_what_ls_does_not_read(home, saved):
    assert [(each["step"], each["ranks"]) for each in home.json("checkpoint", "ls", saved)] == [
        (1, 3),
        (2, 3),
    ]
    home.hirsel("checkpoint", "verify", saved)

    flip(generations(saved)[1] / "rank-00001.safetensors")

    assert "rank-00001.safetensors" in home.hirsel("checkpoint", "verify", saved, status=1).stdout
    home.hirsel("checkpoint", "verify", saved, "--step", "1")
    assert not home.path.exists()


def test_export_joins_the_shards_and_passes_over_damage(home, saved, tmp_path):
    home.hirsel("checkpoint", "export", saved, tmp_path / "new")
    flip(generations(saved)[1] / "rank-00001.safetensors")
    assert "damaged" in home.hirsel("checkpoint", "export", saved, tmp_path / "old").stderr

    for name, step in (("old", 1), ("new", 2)):
        tensors, right = load_file(tmp_path / name), state_at(step)
        assert np.array_equal(tensors["field"], right["field"].value)
        assert np.array_equal(tensors["weights"], right["weights"])


def test_an_export_that_is_named_like_another_format_gets_a_warning(home, saved, tmp_path):
    assert "warning" not in home.hirsel("checkpoint", "export", saved, tmp_path / "a.safetensors").stderr
    assert "is a safetensors file" in home.hirsel("checkpoint", "export", saved, tmp_path / "a.pt").stderr


def test_two_of_three_private_disks_are_enough_to_export(home, tmp_path):
    save_steps(lambda rank: tmp_path / f"disk{rank}")
    export = ("checkpoint", "export", tmp_path / "disk0", tmp_path / "out")

    assert "is missing" in home.hirsel(*export, status=None).stderr and not (tmp_path / "out").exists()
    home.hirsel(*export, "--also", tmp_path / "disk2")

    assert np.array_equal(load_file(tmp_path / "out")["field"], state_at(2)["field"].value)


def test_a_folder_with_no_checkpoint_is_named(home, tmp_path):
    assert "holds no checkpoint" in home.refused("checkpoint", "verify", tmp_path)
    assert "missing" in home.refused("checkpoint", "ls", tmp_path / "missing")
