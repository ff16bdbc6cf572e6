"""Cards from driver to user and back: a whole pool over the stand-in NVML library."""

import getpass
import subprocess

import pytest

from hirsel.model.units import GIB, MIB
from rigs.pools import alive, eventually, text_of

QUICK = '[node]\ncpus = 8\nprobe_every = "0.1s"\noverrun_after = "0.3s"\n'
VARIABLES = "echo $HIRSEL_DEVICE $CUDA_VISIBLE_DEVICES $NVIDIA_VISIBLE_DEVICES $HIRSEL_GPU_MEMORY"


@pytest.fixture
def home(new_home, nvml):
    home = new_home(env=nvml.env | {"CUDA_VISIBLE_DEVICES": None})
    home.configure(QUICK)
    return home


@pytest.fixture
def stranger(new_gate):
    """A process that the pool did not start."""
    gate = new_gate()
    with subprocess.Popen(gate.command) as process:
        yield process
        gate.open()


def running(home, gate, *options):
    job = home.until(home.submit(*options, *gate.command), "running")
    return job["id"], job["ranks"][0]["pid"]


def card_where(home, index, check):
    return eventually(lambda: check(card := home.node()["gpus"][index]) and card)


def test_status_shows_each_card_and_each_process_with_its_owner_and_job(home, cards, gate, stranger):
    job = home.submit("--gpu", "4GB", "sh", "-c", f"(setsid sleep 600 & echo $! > child); {gate.shell}")
    child = int(text_of(home.folder / "child"))
    cards[0].set(
        utilization=83, temperature=61, power_watts=250.5, compute={child: GIB, stranger.pid: 2 * GIB}
    )

    card = card_where(home, 0, lambda card: card["processes"])

    expected = {
        "uuid": cards[0].uuid,
        "model": "NVIDIA A100-SXM4-80GB",
        "memory_bytes": 16 * GIB,
        "leased_bytes": 4 * GIB,
        "used_bytes": 3 * GIB,
        "foreign_bytes": 2 * GIB,
        "utilization": 83,
        "temperature_celsius": 61,
        "power_watts": 250.5,
        "driver_version": "580.105.08",
        "cuda_version": "13.0",
        "healthy": True,
        "simulated": False,
    }
    assert {key: card[key] for key in expected} == expected
    owners = {process["pid"]: (process["user"], process["job"]) for process in card["processes"]}
    assert owners == {child: (getpass.getuser(), job), stranger.pid: (getpass.getuser(), None)}
    table = home.hirsel("status").stdout
    assert all(str(part) in table for part in ("83%", "61 C", "CUDA 13.0", stranger.pid, "foreign"))


def test_a_rank_sees_its_card_by_index_and_by_uuid(home, cards, gate):
    running(home, gate, "--gpu", "1")

    done = home.hirsel("run", "--gpu", "10GB", "sh", "-c", VARIABLES)

    assert done.stdout.split() == ["cuda:0", "1", cards[1].uuid, str(10 * GIB)]
    assert home.offerings("name", "kind", "memory_bytes", "used", "max") == [
        {"name": "gpu", "kind": "whole", "memory_bytes": 16 * GIB, "used": 1, "max": 2}
    ]


def test_ranks_get_distinct_cards_and_see_all_of_the_jobs(home, cards):
    done = home.hirsel(
        "run", "-n", "2", "--gpu", "1GB", "sh", "-c", "echo $HIRSEL_DEVICE $CUDA_VISIBLE_DEVICES"
    )

    assert sorted(done.stdout.splitlines()) == ["[0] cuda:0 0,1", "[1] cuda:1 0,1"]


def test_leases_count_not_present_use_and_a_share_sits_on_one_card(home, cards, gate):
    for _ in cards:
        running(home, gate, "--gpu", "12GB")

    waiting = home.submit("--gpu", "8GB", "true")

    assert home.show(waiting)["reason"] == "needs 8 GiB on one card; the most free is 4 GiB"
    home.hirsel("run", "true")  # a job that needs no card does not wait behind it


def test_device_policies(home, cards, gate):
    def device(policy):
        return home.hirsel("run", "--gpu", "1", "--device-policy", policy, "printenv", "HIRSEL_DEVICE").stdout

    assert (device("CUDA_PREFFERED"), device("cpu-only")) == ("cuda:0\n", "cpu\n")
    running(home, gate, "--gpu", "2")
    assert device("cuda-preferred") == "cpu\n"
    assert "none is free" in home.show(home.submit("--device-policy", "cuda-required", "true"))["reason"]


def test_a_colleagues_use_is_subtracted_and_never_signalled(home, cards, gate, stranger):
    cards[0].set_processes({stranger.pid: 10 * GIB})
    cards[1].set_processes({}, graphics={stranger.pid: 40 * MIB})
    running(home, gate, "--gpu", "1")

    waiting = home.submit("--gpu", "8GB", "true")

    assert f"used outside the pool by {getpass.getuser()}" in home.show(waiting)["reason"]
    cards[0].set_processes({stranger.pid: 7 * GIB})
    home.hirsel("wait", waiting)
    home.hirsel("down", "--force")
    assert stranger.poll() is None


def test_pids_of_another_namespace_are_unattributed(home, cards, gate):
    job, pid = running(home, gate, "--gpu", "2GB")

    cards[0].set_processes({2**22 + 5: 9 * GIB})

    card = card_where(home, 0, lambda card: card["processes"])
    assert (card["processes"][0]["user"], card["processes"][0]["job"]) == (None, None)
    assert card["foreign_bytes"] == 7 * GIB and alive(pid) and home.show(job)["reason"] is None


def test_a_rank_that_stays_over_its_share_is_stopped_and_its_neighbour_is_not(home, cards, gate):
    (greedy, greedy_pid), (modest, modest_pid) = (running(home, gate, "--gpu", "4GB") for _ in range(2))

    cards[0].set_processes({greedy_pid: 6 * GIB, modest_pid: 3 * GIB})

    ended = home.ended(greedy)
    assert ended["state"] == "failed" and "peak was 6 GiB, and its share is 4 GiB" in ended["reason"]
    assert home.show(modest)["state"] == "running"


def test_an_overrun_can_be_only_warned_of_and_use_is_shown_at_the_end(home, cards, gate):
    home.configure(QUICK + 'overrun = "warn"\n')
    cards[0].set(utilization=40)
    job, pid = running(home, gate, "--gpu", "4GB")

    cards[0].set_processes({pid: 6 * GIB})

    eventually(lambda: home.show(job)["warnings"])
    gate.open()
    assert "warning: it stayed over its GPU share" in home.hirsel("attach", job).stderr
    assert (
        "peak GPU memory 6 GiB of its 4 GiB; mean utilisation of its card 40%"
        in home.hirsel("show", job).stdout
    )


def test_a_job_on_the_wrong_card_is_reported_and_charged_there(home, cards, gate):
    job, pid = running(home, gate, "--gpu", "12GB")

    cards[1].set_processes({pid: 12 * GIB})

    assert "uses card 1" in eventually(lambda: home.show(job)["warnings"])[0]
    assert home.node()["gpus"][1]["foreign_bytes"] == 0
    assert "the most free is 4 GiB" in home.show(home.submit("--gpu", "8GB", "true"))["reason"]


@pytest.mark.parametrize("fault", ["lost", "hang", "crash"])
def test_a_sick_card_is_unhealthy_and_the_other_works_on(home, cards, fault):
    home.configure(QUICK + 'probe_deadline = "3s"\n')
    home.hirsel("up")

    cards[0].set(fault=fault)

    card = card_where(home, 0, lambda card: not card["healthy"])
    assert home.hirsel("run", "--gpu", "1", "printenv", "HIRSEL_GPU_UUIDS").stdout.strip() == cards[1].uuid
    assert card["uuid"] == cards[0].uuid and "unhealthy" in home.hirsel("status").stdout
    assert any(
        finding["level"] == "error" and finding["advice"] for finding in home.json("doctor")["findings"]
    )


def test_a_fault_holds_until_it_is_cleared(home, cards):
    home.hirsel("up")
    cards[1].raise_xid(48)
    card_where(home, 1, lambda card: not card["healthy"])
    job = home.submit("--gpu", "2", "true")
    assert "card 1" in home.show(job)["reason"]

    home.hirsel("clear", "1", status=None)

    home.hirsel("wait", job)


def test_the_agent_keeps_to_its_own_cuda_visible_devices(home, cards):
    home.hirsel("up", env={"CUDA_VISIBLE_DEVICES": cards[1].uuid})

    assert [card["uuid"] for card in home.node()["gpus"]] == [cards[1].uuid]
    assert home.hirsel("run", "--gpu", "1", "sh", "-c", VARIABLES).stdout.split()[1:3] == ["1", cards[1].uuid]


def test_a_machine_whose_driver_does_not_load_is_a_cpu_node(home, nvml, cards):
    nvml.set(init_error="DRIVER_NOT_LOADED")

    assert "not loaded" in home.hirsel("doctor").stdout
    assert "hirsel doctor" in home.refused("run", "--gpu", "1", "true")
    assert home.node()["gpus"] == []
    assert "no GPU" in home.hirsel("run", "--device-policy", "cuda-preferred", "true").stderr


def test_simulated_cards_are_labelled_in_every_view(home, gate):
    home.hirsel("up", "--simulate", "h100-80gb")
    job, _ = running(home, gate, "--gpu", "1GB")

    for words in (["status"], ["jobs"], ["show", job], ["doctor"], ["up"], ["run", "--gpu", "1GB", "true"]):
        done = home.hirsel(*words)
        assert "simulated" in done.stdout + done.stderr, words
    assert home.hirsel("run", "--gpu", "1GB", "printenv", "HIRSEL_DEVICE").stdout == "cpu\n"


def test_only_the_visible_mig_instances_are_offered_and_each_rank_sees_its_own(nvml, new_home, gate):
    card = nvml.add_card(errors=dict.fromkeys(["nvmlDeviceGetMemoryInfo_v2"], "no_permission"))
    first, _, second = (card.add_instance(slot) for slot in (0, 1, 3))
    home = new_home(env=nvml.env | {"CUDA_VISIBLE_DEVICES": f"{first.uuid},{second.uuid}"})
    home.configure(QUICK)

    job = home.submit("-n", "2", "--gpu", "1g.10gb", "sh", "-c", f"{VARIABLES}; {gate.shell}")
    home.until(job, "running")

    offering = {"name": "1g.10gb", "kind": "mig", "memory_bytes": 9728 * MIB, "used": 2, "max": 2}
    assert home.offerings(*offering) == [offering]
    gate.open()
    assert [rank["gpus"][0]["card_uuid"] for rank in home.ended(job)["ranks"]] == [card.uuid] * 2
    for rank, instance in enumerate((first, second)):
        assert home.logs(job, "--rank", rank) == f"cuda:0 {instance.uuid} {instance.uuid} {9728 * MIB}\n"
    assert "a MIG instance of 9.5 GiB" in home.hirsel("run", "--gpu", "2GB", "true").stderr
