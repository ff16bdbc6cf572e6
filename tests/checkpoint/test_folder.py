"""Rotation, full disks, and other runs in the same folder."""

import os
import stat
import subprocess

import pytest
from checkpoint.folders import advance, generations, is_at, state_at, steps_in
from checkpoint.threads import error_on_ranks, resume, save

from hirsel.checkpoint import Checkpointer, FolderInUse, SaveFailed, Superseded
from rigs.needs import need_root


@pytest.fixture
def small_disk(tmp_path):
    need_root("to mount a small disk")
    (path := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", path], check=True)
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "ballast").write_bytes(bytes(2**23))


def test_rotation_goes_by_the_order_of_commits_and_spares_strangers_files(path):
    for step in (900, 1000):
        save(state_at(step), path, step, keep=2)
    strangers = [path / "notes.txt", generations(path)[0] / "plot.png"]
    for file in strangers:
        file.write_text("mine")
    os.utime(generations(path)[1], (2**32, 2**32))

    for step in (20, 3):
        save(state_at(step), path, step, keep=2)

    assert steps_in(path) == [20, 3]
    assert resume(state_at(0), path).step == 3
    assert [file.read_text() for file in strangers] == ["mine"] * 2


def test_a_full_disk_keeps_the_old_checkpoint_and_the_run_goes_on(small_disk, caplog):
    path, state = small_disk / "run", state_at(1)
    with Checkpointer(state, path, keep=1) as checkpoints:
        checkpoints.save(1)
        assert checkpoints.wait()
        fill(small_disk)

        advance(state, 2)
        checkpoints.save(2)

        assert not checkpoints.wait() and "No space left" in caplog.text
        assert len(generations(path)) == 1 and steps_in(path) == [1]
        (small_disk / "ballast").unlink()
        checkpoints.save(2)
        assert checkpoints.wait() and checkpoints.stats()["failures"] == 1
    assert steps_in(path) == [2]


def test_saves_that_keep_failing_raise_on_every_rank_at_one_step(small_disk, tmp_path):
    save(state_at(1), small_disk / "run")
    fill(small_disk)

    def run(comm):
        state, path = state_at(0, comm.rank, 2), (tmp_path, small_disk)[comm.rank] / "run"
        with Checkpointer(state, path, every=1, comm=comm) as checkpoints:
            for step in checkpoints.steps(100):
                advance(state, step + 1, comm.rank, 2)

    assert "3 saves in a row have failed; step 4 was not saved" in error_on_ranks(2, SaveFailed, run)
    assert resume(state := state_at(0), small_disk / "run").step == 1 and is_at(state, 1)


def test_a_second_live_run_is_refused_by_name(path):
    with Checkpointer({}, path), pytest.raises(FolderInUse, match=f"process {os.getpid()} on"):
        Checkpointer({}, path)

    save({}, path)


def test_a_later_attempt_takes_over_and_the_earlier_can_commit_nothing(path, monkeypatch):
    monkeypatch.setenv("HIRSEL_JOB_ID", "7")
    earlier = Checkpointer(state_at(1), path)
    earlier.save(1)
    earlier.wait()

    monkeypatch.setenv("HIRSEL_ATTEMPT", "2")
    with Checkpointer(state_at(0), path) as later:
        assert later.maybe_resume().step == 1
        earlier.save(2)
        with pytest.raises(Superseded):
            earlier.close()
        later.save(3)

    assert steps_in(path) == [1, 3]


def test_no_folder_is_renamed_as_nfs_would_show_that_to_other_ranks_late(path, monkeypatch):
    renamed, rename = [], os.rename

    def noting(old, new, **folders):
        renamed.append(stat.S_ISREG(os.stat(old, dir_fd=folders.get("src_dir_fd")).st_mode))
        rename(old, new, **folders)

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, noting)
    for step in (1, 2):
        save(state_at(step), path, step, keep=1)

    assert renamed == [True] * 3


def test_steps_for_each_epoch_get_one_warning_and_stages_get_none(path, caplog):
    for expected in ([[0, 1], [2, 3]], [[], []]):
        with Checkpointer({"rate": 0.1}, path) as checkpoints:
            assert [list(checkpoints.steps(total)) for total in (2, 4)] == expected
    assert "gives no step" not in caplog.text

    with Checkpointer({"rate": 0.1}, path) as checkpoints:
        assert [list(checkpoints.steps(5)) for _ in range(3)] == [[4], [], []]
    assert caplog.text.count("steps(5) gives no step") == 1
