"""PyTorch's cap is set only where it is certain not to make PyTorch raise."""

import os

import pytest

from hirsel.node.keeper.torch_cap import cap_torch

VARIABLE = b"PYTORCH_CUDA_ALLOC_CONF"


def capped(folder, version, program="python3", **env):
    (folder / "bin").mkdir()
    (folder / "bin/python3").write_bytes(b"\x7fELF")
    (folder / "bin/tool").write_text(f"#!{folder}/bin/python3\n")
    (folder / "bin/script").write_text("#!/bin/sh\n")
    if version:
        (package := folder / "lib/python3.12/site-packages/torch").mkdir(parents=True)
        (package / "version.py").write_text(f"__version__ = '{version}'\n")
    env = {name.encode(): value.encode() for name, value in ({"HOME": str(folder)} | env).items()}
    cap_torch(env, os.fsencode(folder / "bin" / program), b"/", 0.25)
    return env.get(VARIABLE)


@pytest.mark.parametrize("program", ["python3", "tool"])
def test_a_pytorch_that_knows_the_option_is_capped(tmp_path, program):
    assert capped(tmp_path, "2.10.0+cu128", program) == b"per_process_memory_fraction:0.25"


@pytest.mark.parametrize(
    ("version", "program"), [("2.9.1", "python3"), (None, "python3"), ("2.13.0", "script")]
)
def test_any_doubt_means_no_cap(tmp_path, version, program):
    assert capped(tmp_path, version, program) is None


@pytest.mark.parametrize(
    ("version", "is_capped"),
    [
        ("2.10.0a0+b558c986e8.nv25.11", False),
        ("2.10.0.dev20251001+cu128", False),
        ("2.10.0rc1", True),
        ("2.10.1a0+git1234", True),
        ("2.11.0a0+eb65b36914.nv26.02", True),
    ],
)
def test_an_early_build_of_the_first_release_with_the_option_gets_no_cap(tmp_path, version, is_capped):
    assert (capped(tmp_path, version) is not None) == is_capped


def test_the_users_own_settings_are_kept(tmp_path):
    value = capped(tmp_path, "2.13.0", PYTORCH_ALLOC_CONF="expandable_segments:True")

    assert value == b"expandable_segments:True,per_process_memory_fraction:0.25"
