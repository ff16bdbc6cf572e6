"""Runs the manual's commands and Python examples, in the order of each page, against simulated pools.

A section runs on one machine unless `SETTINGS` says otherwise. What is never run is in `unrun.py`.
"""

import functools
import os
import re
import shutil

import pytest
from docs.manual import PAGES
from docs.reader import CONFIG, Reader
from docs.unrun import is_run

from rigs.needs import need
from rigs.pools import eventually

SETTINGS = {
    "hosts": {
        "README.md": ["More machines"],
        "docs/machines.md": ["Joining", "Gangs", "PyTorch", "Keeping a job off a node"],
    },
    "team": {
        "README.md": ["A team"],
        "docs/users.md": [
            "A shared pool",
            "Quotas",
            "Usage",
            "Suspending a user",
            "The audit log",
            "How a caller is known",
        ],
    },
    "guests": {"README.md": ["MIG, vGPUs and Kubernetes"], "docs/offerings.md": ["KVM guests"]},
    "slurm": {"docs/slurm-and-mpi.md": ["Slurm", "One queue, many allocations"]},
}
NO_GUESTS = 'libvirt = "none"\n'
MPIRUN_ANYWHERE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "PRTE_MCA_hwloc_default_binding_policy": "none",  # the machine may have fewer cores than ranks
}


def setting_of(page, block):
    return next((name for name, pages in SETTINGS.items() if block.heading in pages.get(page.name, ())), None)


def pages_for(setting):
    found = []
    for page in PAGES.values():
        runnable = [b for b in page.blocks if b.language == "python" or any(map(is_run, b.commands()))]
        if blocks := [block for block in runnable if setting_of(page, block) == setting]:
            found.append(pytest.param(page, blocks, id=page.name))
    return pytest.mark.parametrize(("page", "blocks"), found)


def assert_no_job_fails(home):
    home.hirsel("wait", "--all", status=None)
    assert not [(job["command"], job["reason"]) for job in home.json("jobs", "--failed")]


@pytest.fixture
def new_reader(tmp_path, mpi_program, page):
    return lambda user, folder=tmp_path / "work": Reader(folder, user, page, mpi_program)


def at_home(new_home, tmp_path, config, env=None):
    """With the pool's home where the manual says that it is."""
    folder = tmp_path / "user"
    path = folder / ".local/state/hirsel" / os.uname().nodename
    own = {"HOME": str(folder), "CUDA_VISIBLE_DEVICES": None} | MPIRUN_ANYWHERE | (env or {})
    home = new_home("user", path=path, env=own)
    home.configure(config)
    return home


@pages_for(None)
def test_on_one_machine(new_home, tmp_path, new_reader, page, blocks):
    home = at_home(new_home, tmp_path, f'{CONFIG}{NO_GUESTS}name = "gpu1"')
    reader = new_reader(lambda *_: home)

    for block in blocks:
        everywhere = [each.text for each in filter(is_run, block.commands()) if "0.0.0.0" in each.text]
        assert not everywhere, "what listens beyond loopback belongs on test hosts: see SETTINGS"
        starts_a_pool = re.search(r"hirsel (up|run|submit) |hirsel\.connect", block.text)
        if home.processes("daemon") and starts_a_pool and starts_a_pool[1] == "up":
            assert_no_job_fails(home)
            home.hirsel("down")
            shutil.rmtree(home.path)
        elif not starts_a_pool and block.language != "python" and not home.processes("daemon"):
            home.hirsel("up")
        reader.follow(block)

    if home.processes("daemon"):
        assert_no_job_fails(home)
    need(not reader.lacked_torch, "the rest ran, but some of it needs PyTorch")


@pages_for("guests")
def test_with_a_guest(new_home, tmp_path, new_reader, libvirt, page, blocks):
    libvirt.define("render1")
    home = at_home(new_home, tmp_path, CONFIG, libvirt.env)
    home.hirsel("up")
    reader = new_reader(lambda *_: home)

    for block in blocks:
        reader.follow(block)

    assert len(libvirt.hostdevs("render1")) == (0 if "vm detach" in blocks[-1].text else 1)


@pages_for("hosts")
def test_on_two_machines(lab, new_reader, page, blocks):
    machines = {name: lab.machine(name, env={"CUDA_VISIBLE_DEVICES": None}) for name in ("gpu1", "gpu2")}
    for home in machines.values():
        home.configure(CONFIG + NO_GUESTS)
    reader = new_reader(lambda name, _: machines[name or "gpu1"])

    for block in blocks:
        reader.follow(block)

    assert [node["state"] for node in machines["gpu2"].status()["nodes"]] == ["up", "up"]
    assert_no_job_fails(machines["gpu1"])
    need(not reader.lacked_torch, "the rest ran, but some of it needs PyTorch")


@pages_for("team")
def test_in_a_shared_pool(team, new_reader, page, blocks):
    @functools.cache
    def user(name, root):
        if name not in team.machines:
            team.machine(name, env={"CUDA_VISIBLE_DEVICES": None}).configure(CONFIG + NO_GUESTS)
        return team.machines[name] if root else team.user("alice", on=name, env={"SHELL": "/bin/sh"})

    reader = new_reader(lambda name, root: user(name or "gpu1", root), team.folder / "work")

    for block in blocks:
        reader.follow(block)

    assert_no_job_fails(user("gpu1", False))
    assert {job["user"] for job in user("gpu1", True).json("jobs", "--all")} == {"alice"}


@pages_for("slurm")
def test_under_slurm(slurm, new_home, tmp_path, new_reader, page, blocks):
    folder = tmp_path / "user"
    env = slurm.env | {"HOME": str(folder), "CUDA_VISIBLE_DEVICES": None}
    home = new_home("user", path=folder / "sweep", prefix=slurm.login.prefix, env=env)
    home.configure('[node]\nsimulate = "t4:2"')
    reader = new_reader(lambda *_: home)

    for block in blocks:
        if block.text.startswith("#!"):
            reader.prepare(block)
            home.execute("sbatch", input=block.text, cwd=reader.folder)
        else:
            reader.follow(block)
        eventually(lambda: not slurm.run("squeue", "--noheader"), 150)

    said = [path.read_text() for path in reader.folder.glob("slurm-*.out")]
    assert set(slurm.run("squeue", "--noheader", "--states=all", "-o%T").split()) == {"COMPLETED"}, said
    submitted = sum(block.text.count("hirsel submit") for block in blocks)
    assert [job["state"] for job in home.json("jobs", "--all")] == ["succeeded"] * submitted, said
