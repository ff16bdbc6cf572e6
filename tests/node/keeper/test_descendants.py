"""A rank has ended only when every descendant has, however it hid."""

import os
from pathlib import Path

import pytest

from hirsel.node.keeper.cgroups import Cgroup
from rigs.needs import need, need_root
from rigs.pools import alive, eventually, text_of

LINGER = "sh -c 'trap \"\" TERM; echo $$ > {0}; while :; do sleep 0.05; done'"
ESCAPES = {
    "child": "{} &",
    "session": "setsid {} &",
    "orphan": "(setsid {} &);",
    "bare": "(env -i PATH=$PATH TEST_RIG_TAG=$TEST_RIG_TAG setsid {} &);",
}
FAMILY = " ".join(escape.format(LINGER.format(name)) for name, escape in ESCAPES.items())


def family(folder):
    return [int(text_of(folder / name)) for name in ESCAPES]


def test_cancel_ends_every_descendant_and_none_of_another_jobs(home, gate):
    home.hirsel("up", "--cpus", "2")
    folders = [home.folder / name for name in ("cancelled", "spared")]
    for folder in folders:
        folder.mkdir()
        home.submit("--grace", "0.2s", "sh", "-c", f"{FAMILY} {gate.shell}", cwd=folder)
    cancelled, spared = map(family, folders)

    home.hirsel("cancel", "1")

    assert home.ended("1")["state"] == "cancelled"
    assert not any(map(alive, cancelled)) and all(map(alive, spared))


def test_a_slice_is_free_only_when_what_a_job_left_behind_is_gone(home, gate):
    home.hirsel("up", "--simulate", "t4")
    first = home.submit("--gpu", "1", "--grace", "1s", "sh", "-c", f"{FAMILY} {gate.shell}")
    left = " ".join(f"/proc/{pid}" for pid in family(home.folder))
    second = home.submit("--gpu", "1", "sh", "-c", f"ls -d {left} 2>/dev/null; true")

    gate.open()

    home.hirsel("wait", first, second)
    assert home.logs(second) == ""


def test_every_rank_gets_the_signal_and_the_whole_grace_time(home, new_gate):
    home.hirsel("up", "--cpus", "3")
    forever, saving = new_gate(), new_gate()
    save = f"echo > told$RANK; [ $RANK = 0 ] || {saving.shell}; echo saved; exit 0"
    job = home.submit(
        "-n", "3", "sh", "-c", f"save() {{ {save}; }}; trap save TERM; echo > up$RANK; {forever.shell}"
    )
    for rank in range(3):
        text_of(home.folder / f"up{rank}")

    home.hirsel("cancel", job)

    for rank in range(3):
        text_of(home.folder / f"told{rank}")
    eventually(lambda: home.show(job)["ranks"][0]["exit_code"] == 0)
    saving.open()
    assert home.ended(job)["state"] == "cancelled"
    assert sorted(home.logs(job).splitlines()) == ["[0] saved", "[1] saved", "[2] saved"]


@pytest.fixture
def cgroup(tag):
    """One that is marked as systemd marks those with Delegate=yes."""
    need_root("to make a cgroup")
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    top = next((mount[1] for mount in mounts if mount[2] == "cgroup2"), None)
    need(top and os.access(top, os.W_OK), "needs a cgroup2 file system that can be written")
    (path := Path(top, f"test-{tag}")).mkdir()
    os.setxattr(path, "trusted.delegate", b"1")
    yield path
    Cgroup(str(path)).kill()
    eventually(lambda: Cgroup(str(path)).remove() or not path.exists())


def test_a_delegated_cgroup_holds_even_what_has_shed_every_mark(cgroup, home, gate):
    home.execute("sh", "-c", f"echo $$ > {cgroup}/cgroup.procs; exec hirsel up --cpus 2")
    assert "a cgroup of its own" in home.hirsel("doctor").stdout
    home.until(home.submit(*gate.command), "running")
    hidden = ESCAPES["bare"].format("prlimit --locks=unlimited " + LINGER.format("hidden"))
    job = home.submit("--grace", "0", "sh", "-c", f"{hidden} {gate.shell}")
    pid = int(text_of(home.folder / "hidden"))
    assert len(list(cgroup.glob("hirsel-*"))) == 2

    home.hirsel("cancel", job)

    home.ended(job)
    assert not alive(pid) and len(list(cgroup.glob("hirsel-*"))) == 1
