"""`--image` and `--mount` together with `--snapshot`."""

import os

import pytest

from rigs.containers import ADDRESS, Registry, equip, path_with


@pytest.mark.parametrize("runtime", ["apptainer", "podman"])
def test_a_mount_of_the_projects_folder_is_the_snapshots_and_an_ignored_one_the_originals(team, runtime):
    registry = Registry(team.folder / "registry")
    registry.push("tools:1", {})
    equip(team.machine("a").host, registry)
    alice = team.user("alice")
    alice.env |= {"HIRSEL_HOME": str(alice.path), "PATH": path_with(runtime, os.environ["PATH"])}
    alice.execute("sh", "-c", "mkdir -p p/conf p/data; echo data > p/.hirselignore; echo old > p/conf/x")
    options = "--snapshot", "--cwd", "p", "--image", f"{ADDRESS}/tools:1", "--begin", "+1h"
    mounts = "--mount", "conf:/conf", "--mount", "data:/data:ro"
    job = alice.submit(*options, *mounts, "sh", "-c", "cat /conf/x /data/x data/x > /conf/out")
    alice.execute("sh", "-c", "echo new | tee p/conf/x > p/data/x")
    alice.hirsel("update", job, "--begin", "+1s")
    assert alice.ended(job)["state"] == "succeeded", alice.logs(job)
    alice.hirsel("fetch", job, "results")
    assert (alice.folder / "results/conf/out").read_text() == "old\nnew\nnew\n"
