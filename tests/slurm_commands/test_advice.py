"""What Hirsel's own commands say to someone who writes Slurm's words."""

import click
import pytest

from hirsel.cli.main import cli
from hirsel.cli.submit import _warn_of_directives, _warn_of_patterns


def complaint(*words):
    with pytest.raises(click.UsageError) as raised:
        cli.main(words, standalone_mode=False)
    return raised.value.format_message()


@pytest.mark.parametrize("command", ["run", "submit"])
@pytest.mark.parametrize(
    ("flag", "answer"),
    [
        ("--gres=gpu:2", "--gres is Slurm's flag; here, write --gpu 2"),
        ("-N2", "write --nodes N"),
        ("--cpus-per-task=4", "write --cpus N"),
        ("--account=lab", "leave it out"),
        ("--licenses=x", "Hirsel has none like it"),
        ("--retrys=1", "Did you mean"),
    ],
)
def test_a_flag_of_slurms_is_answered_with_our_own(command, flag, answer):
    assert answer in complaint(command, flag, "true")


def test_a_command_of_slurms_is_pointed_to():
    assert "`hirsel slurm sbatch`" in complaint("sbatch", "job.sh")


@pytest.mark.parametrize(
    ("command", "warned"),
    [
        ("./job.sh a", True),
        ("/bin/bash -e job.sh", True),
        ("cat job.sh", False),
        ("./plain.sh", False),
        (".", False),
    ],
)
def test_directives_that_would_not_be_read_are_warned_of(tmp_path, capfd, command, warned):
    (tmp_path / "job.sh").write_text("#!/bin/sh\n#SBATCH --gres=gpu:2\ntrue\n")
    (tmp_path / "plain.sh").write_text("#!/bin/sh\n##SBATCH -N2\n")
    _warn_of_directives(tuple(command.split()), str(tmp_path))
    assert ("`hirsel slurm sbatch " in capfd.readouterr().err) == warned


def test_a_pattern_of_slurms_is_warned_of(capfd):
    _warn_of_patterns({"output": "100%-{job}.log", "error": "%x-%j.err"})
    (warning,) = capfd.readouterr().err.splitlines()
    assert "%x in --error" in warning and "{name}" in warning
