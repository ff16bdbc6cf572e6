"""Whole pools over the stand-in driver, set to readings that real machines have been reported to give."""

import subprocess

import psutil
import pytest

from hirsel.model.gpus.cards import Card
from hirsel.model.units import GIB, MIB
from hirsel.node.reconciler.pacing import Pacing
from rigs.needs import need_root
from rigs.nvml import FakeNvml
from rigs.pools import eventually, text_of

QUICK = '[node]\ncpus = 8\nprobe_every = "0.1s"\noverrun_after = "0.3s"\n'
HOST_PID = 2**22 + 5


def pool_over(new_home, nvml, config=QUICK):
    home = new_home(env=nvml.env | {"CUDA_VISIBLE_DEVICES": None})
    home.configure(config)
    return home


@pytest.fixture
def outsider(gate):
    """A process that descends from no rank."""
    with subprocess.Popen(gate.command) as process:
        yield process.pid
        gate.open()


def running(home, gate, *options):
    job = home.until(home.submit(*options, *gate.command), "running")
    return job["id"], job["ranks"][0]["pid"]


def test_idle_cards_that_show_memory_in_use_are_given_out_as_the_pool_starts(new_home, tmp_path, outsider):
    nvml = FakeNvml(tmp_path, old_driver=True)
    nvml.add_card(total_bytes=8 * GIB, extra_used_bytes=2880 * MIB, utilization=7, graphics={HOST_PID: None})
    nvml.add_card(compute={outsider: 450 * MIB}, graphics={outsider: 450 * MIB})
    nvml.add_card(model="NVIDIA GH200 480GB", extra_used_bytes=60 * GIB)
    nvml.add_card(reserve_is_used=True)

    done = pool_over(new_home, nvml, "").hirsel("run", "--gpu", "4", "printenv", "CUDA_VISIBLE_DEVICES")

    assert done.stdout == "0,1,2,3\n"


def test_the_next_job_waits_for_memory_that_is_listed_after_an_exit_but_not_for_kept_pages(
    new_home, nvml, gate
):
    card, home = nvml.add_card(), pool_over(new_home, nvml)
    first, pid = running(home, gate, "--gpu", "60GB")
    card.set_processes({pid: 55 * GIB})
    eventually(lambda: home.node()["gpus"][0]["processes"])
    second = home.submit("--gpu", "60GB", "true")

    gate.open()
    home.ended(first)
    for celsius in (40, 41, 42):  # each is a further reading
        card.set(temperature=celsius)
        eventually(lambda wanted=celsius: home.node()["gpus"][0]["temperature_celsius"] == wanted)

    assert "has yet to free" in home.show(second)["reason"]
    card.keep_pages_of(pid)
    home.hirsel("wait", second)


def test_the_cards_are_read_at_once_when_a_listed_rank_ends(new_home, nvml, gate):
    card, home = nvml.add_card(), pool_over(new_home, nvml, '[node]\nprobe_every = "1h"\n')
    _, pid = running(home, gate, "--gpu", "1")
    card.set_processes({pid: 55 * GIB})
    home.hirsel("clear", "0", status=None)  # which asks for a reading
    eventually(lambda: home.node()["gpus"][0]["processes"])
    second = home.submit("--gpu", "1", "true")

    card.set_processes({})
    gate.open()

    home.until(second, "succeeded")


def test_a_rank_that_fills_its_cap_on_an_h100_runs_on(new_home, nvml, gate):
    card = nvml.add_card(model="NVIDIA H100 80GB HBM3", total_bytes=81_559 * MIB, reserved_bytes=480 * MIB)
    home = pool_over(new_home, nvml)
    careful = home.submit("--gpu", "1GB", "sh", "-c", f"echo $$ $HIRSEL_GPU_CAP > cap; {gate.shell}")
    pid, cap = map(int, text_of(home.folder / "cap").split())
    greedy, greedy_pid = running(home, gate, "--gpu", "1GB")

    card.set_processes({pid: cap + 689 * MIB, greedy_pid: 2 * GIB})

    assert "stayed over its GPU share" in home.ended(greedy)["reason"]
    gate.open()
    assert home.ended(careful)["state"] == "succeeded"


@pytest.mark.parametrize("kind", ["host pid", "0 bytes", "docker run"])
def test_doctor_and_the_job_say_that_shares_are_not_enforced(new_home, nvml, gate, outsider, kind):
    card, home = nvml.add_card(utilization=100), pool_over(new_home, nvml)
    job, pid = running(home, gate, "--gpu", "4GB")
    assert "enforced" not in home.hirsel("doctor").stdout

    listed = {"host pid": {HOST_PID: 3 * GIB}, "0 bytes": {pid: 0}, "docker run": {outsider: 3 * GIB}}[kind]
    card.set(compute=listed, extra_used_bytes=3 * GIB - sum(listed.values()))

    assert "shares are not being enforced" in eventually(lambda: home.show(job)["warnings"])[0]
    assert home.hirsel("doctor").stdout.count("shares are not being enforced") == 1
    [seen] = home.node()["gpus"]
    assert (seen["foreign_bytes"], seen["slices"][0]["used_bytes"]) == (0, None)


def test_another_users_process_is_not_taken_for_a_job_that_has_yet_to_open_its_card(new_home, nvml, gate):
    need_root("to start a process as another user")
    card, home = nvml.add_card(utilization=100), pool_over(new_home, nvml)
    job, _ = running(home, gate, "--gpu", "30GB")

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, user="nobody") as stranger:
        card.set_processes({stranger.pid: 30 * GIB})
        eventually(lambda: home.node()["gpus"][0]["processes"])

        assert "outside the pool by nobody" in home.show(home.submit("--gpu", "30GB", "true"))["reason"]
        assert not home.show(job)["warnings"]


def test_a_jetson_is_cudas_card_0_and_its_memory_is_the_systems(new_home, nvml, gate):
    uuid = "54d0709b-558d-5a59-9c65-0c5fc14a21a4"
    nvml.add_card(model="Orin (nvgpu)", uuid=uuid, pci=None, total_bytes=None, lists_processes=False)
    home, most = pool_over(new_home, nvml), f"{psutil.virtual_memory().total * 9 // 10 // MIB}MB"
    home.configure(f'{QUICK}mem = "{most}"\n')

    assert home.hirsel("run", "--gpu", "1", "printenv", "CUDA_VISIBLE_DEVICES").stdout == "0\n"
    running(home, gate, "--gpu", most)
    assert "of RAM; the most free is" in home.show(home.submit("--mem", most, "true"))["reason"]


def test_readings_come_faster_only_while_a_card_may_be_about_to_count_as_idle():
    def interval_after(now, used, utilization):
        fields = {"used_bytes": used, "utilization": utilization}
        pacing.observe(
            [Card(uuid="a", model="T4", memory_bytes=16 * GIB, total_bytes=16 * GIB, **fields)], now
        )
        return pacing.interval(now)

    pacing = Pacing(2.0, 256 * MIB)

    readings = [
        (0, 0, 0),
        (2, 9 * GIB, 90),
        (8, 9 * GIB, 70),
        (10, 9 * GIB, 0),
        (13, 9 * GIB, 0),
        (15, 9 * GIB, 0),
    ]
    assert [interval_after(*each) for each in readings] == [2, 2, 2, 0.25, 0.25, 2]
