"""Real cgroup v2 limits, and a machine that really runs out of RAM, in a guest of 512 MiB."""

import compileall
import json
from pathlib import Path

import pytest

import hirsel
from hirsel.model.units import MIB
from rigs import guest_kernel
from rigs.needs import need
from rigs.pools import PYTHON

PROGRAM = Path(__file__).with_name("programs") / "in_guest.py"
TOP = "/sys/fs/cgroup"
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def guest(tmp_path_factory):
    need(guest_kernel.is_available(), guest_kernel.MISSING)
    compileall.compile_dir(Path(hirsel.__file__).parent, quiet=2)  # the guest could not keep what it compiled
    with guest_kernel.Guest(tmp_path_factory.mktemp("guest")) as guest:
        guest.run("sh", "-c", f"echo +memory +pids > {TOP}/cgroup.subtree_control")
        guest.let_users_run_python()
        yield guest


def play(guest, cgroup, *words, env=None):
    enter = f'mkdir -p {cgroup} && echo $$ > {cgroup}/cgroup.procs && "$@" || ! cat /tmp/*/hosts/*/*.log'
    return json.loads(guest.run("sh", "-c", enter, "sh", PYTHON, PROGRAM, *words, env=env).stdout)


@pytest.fixture(scope="module")
def protected(guest):
    """Root's node, in a cgroup that nobody delegated, with jobs of root and of `nobody`."""
    return play(
        guest, f"{TOP}/box", "protect", guest_kernel.KERNEL / f"boot/vmlinuz-{guest_kernel.version()}"
    )


@pytest.fixture(scope="module")
def enforced(guest):
    """A node with `mem_overrun = "stop"`, in cgroups that are laid out as systemd does for a service."""
    unit = f"{TOP}/system.slice/hirsel.service"
    prepare = f"mkdir -p /run/systemd/system {unit}; echo +memory > {TOP}/system.slice/cgroup.subtree_control"
    guest.run("sh", "-c", prepare)
    return play(guest, unit, "stop", env={"UNIT": unit})


def test_readings_have_shared_pages_once_and_no_page_cache(protected):
    assert 40 * MIB < protected["forked"]["ram_bytes"] < 60 * MIB
    assert protected["reader"]["ram_bytes"] < 2 * MIB < 8 * MIB < protected["charged"]
    assert 0 < protected["busy"]["millicpus"] <= 1100


def test_cpu_weight_follows_the_request_within_a_user_and_between_users(protected):
    small, large = protected["small"], protected["large"]

    assert (small["cpu.weight"], large["cpu.weight"], large["../cpu.weight"]) == ("20", "80", "80")
    assert small["path"].startswith(f"{TOP}/box/") and large["path"].startswith(f"{TOP}/box/")


def test_processes_are_bounded_and_by_default_ram_is_not(protected, guest):
    threads = int(guest.run("cat", "/proc/sys/kernel/threads-max").stdout)

    assert int(protected["small"]["pids.max"]) == int(protected["large"]["pids.max"]) == threads // 2
    assert protected["small"]["memory.max"] == "max"


def test_a_job_that_eats_the_machines_ram_ends_alone_and_says_why(protected):
    assert protected["ended"] == []
    for exit in (protected["hog"], protected["slow_hog"]):
        assert exit["peak_ram_bytes"] > 150 * MIB and not exit.get("at_memory_max")
        # On a loaded host, the kernel may get there first.
        assert exit["oom_kills"] or "ran short of RAM" in exit["halt"]["reason"]
    assert any(protected[name].get("halt") for name in ("hog", "slow_hog"))


def test_under_stop_the_kernel_kills_the_whole_rank_at_its_request(enforced):
    over = enforced["over"]

    assert (enforced["within"]["memory.max"], enforced["without"]["memory.max"]) == (str(50 * MIB), "max")
    assert over["signal"] == 9 and over["oom_kills"] and over["at_memory_max"]
    assert over["peak_ram_bytes"] == pytest.approx(40 * MIB, abs=MIB)
    assert (enforced["killed"]["signal"], enforced["killed"]["oom_kills"]) == (9, 0)
    assert enforced["ended"] == []


def test_a_command_that_enters_a_rank_is_held_to_its_request(enforced):
    assert enforced["entered"]["oom_kills"] and enforced["entered"]["at_memory_max"]


def test_ranks_are_beside_a_service_so_that_it_can_be_started_again(enforced):
    assert enforced["within"]["path"].startswith(f"{TOP}/system.slice/hirsel-jobs-")


def test_no_ranks_or_keepers_cgroup_is_left(protected, enforced, guest):
    assert guest.run("find", TOP, "-name", "hirsel-jobs-*").stdout == ""
