"""Real pools cut a stand-in A100 through the real binding."""

import pytest

from hirsel.model.units import GIB
from rigs.nvml import FakeNvml
from rigs.pools import eventually, kill

SHOW = ("sh", "-c", "echo $CUDA_VISIBLE_DEVICES")


@pytest.fixture
def card(tmp_path):
    return FakeNvml(tmp_path).add_card().enable_mig("a100-40gb")


@pytest.fixture
def up(card, new_home):
    def start(config=""):
        home = new_home("user", env=card.nvml.env | {"CUDA_VISIBLE_DEVICES": None})
        home.configure(f'[node]\ncpus = 16\nprobe_every = "0.2s"\n{config}')
        home.hirsel("up")
        return home

    return start


def shape(card):
    return [(cut.profile, cut.start) for cut in card.layout()]


def test_1g_2g_and_4g_run_at_once_and_a_7g_job_after_them(up, card, gate):
    home = up()
    assert [home.count(name) for name in ("1g.5gb", "1g.5gb+me", "2g.10gb", "7g.40gb")] == [
        (0, 7),
        (0, 1),
        (0, 3),
        (0, 1),
    ]
    jobs = [home.submit("--gpu", profile, *gate.command) for profile in ("1g.5gb", "2g.10gb", "4g.20gb")]
    last = home.submit("--gpu", "7g.40gb", *SHOW)

    given = [home.until(job, "running")["ranks"][0]["gpus"][0]["uuid"] for job in jobs]

    assert shape(card) == [("4g.20gb", 0), ("2g.10gb", 4), ("1g.5gb", 6)]
    assert given == [cut.uuid for cut in reversed(card.layout())]
    assert home.show(last)["state"] == "queued" and home.count("2g.10gb") == (1, 1)
    gate.open()
    home.hirsel("wait", last)
    assert shape(card) == [("7g.40gb", 0)] and home.logs(last).strip() == card.layout()[0].uuid


def test_an_instance_is_kept_and_is_still_hirsels_own_after_a_restart(up, card):
    home = up()
    first = home.hirsel("run", "--gpu", "4GB", "--isolated", *SHOW).stdout
    kill(home.controller_pid())

    assert home.hirsel("run", "--gpu", "1g.5gb", *SHOW).stdout == first
    home.hirsel("run", "--gpu", "7g.40gb", "true")


def test_an_administrators_instance_goes_only_once_the_card_is_handed_over(up, card):
    theirs = card.cut("3g.20gb", 0)
    home = up()

    assert home.hirsel("run", "--gpu", "3g.20gb", *SHOW).stdout.strip() == theirs.uuid
    assert "hand_over" in home.refused("run", "--gpu", "7g.40gb", "true")
    home.hirsel("down")
    up("hand_over = [0]").hirsel("run", "--gpu", "7g.40gb", "true")


def test_an_instance_that_was_made_in_the_place_of_hirsels_is_not_hirsels(up, card):
    home = up()
    home.hirsel("run", "--gpu", "1g.5gb", "true")
    home.hirsel("down")
    card.reboot()
    card.cut("1g.5gb", 6)

    assert "did not make" in up().refused("run", "--gpu", "7g.40gb", "true")


def test_an_instance_that_a_stranger_has_taken_stays_until_they_leave(up, card):
    home = up()
    uuid = home.hirsel("run", "--gpu", "1g.5gb", *SHOW).stdout.strip()
    card.use(uuid, {1: GIB})
    eventually(lambda: home.count("7g.40gb") == (0, 0))

    job = home.submit("--gpu", "7g.40gb", "true")

    assert home.show(job)["state"] == "queued" and shape(card) == [("1g.5gb", 6)]
    card.use(uuid, {})
    home.hirsel("wait", job)


def test_without_the_privilege_only_what_exists_is_offered(up, card):
    card.cut("2g.10gb", 0)
    card.set(privileged=False)
    home = up()

    assert home.offerings("name", "max") == [{"name": "2g.10gb", "max": 1}]
    assert "Making instances needs privilege" in home.hirsel("doctor").stdout
    home.hirsel("run", "--gpu", "9GB", "true")


@pytest.mark.parametrize(
    ("function", "fault", "words"),
    [
        ("nvmlDeviceCreateGpuInstanceWithPlacement", "no_permission", "lacks the privilege"),
        ("nvmlGpuInstanceCreateComputeInstance", "insufficient_resources", "the driver has no room"),
        ("nvmlGpuInstanceCreateComputeInstance", "crash", "card 0"),
    ],
)
def test_a_failure_half_way_leaks_nothing_and_the_job_runs_once_it_passes(up, card, function, fault, words):
    home = up()
    card.set(errors={function: fault})
    job = home.submit("--gpu", "1g.5gb", "--no-requeue", "true")

    eventually(lambda: words in home.show(job)["reason"])
    card.set(errors={})

    assert home.ended(job)["attempt"] == 1
    home.hirsel("run", "--gpu", "7g.40gb", "true")


def test_a_leased_instance_comes_back_after_a_reboot(up, card):
    home = up()
    lease = home.json("lease", "--offering", "3g.20gb", "--holder", "notebook")
    assert lease["gpus"][0]["uuid"] == card.layout()[0].uuid and lease["hostdev"] is None

    card.reboot()

    eventually(lambda: [x["gpus"][0]["uuid"] for x in home.json("leases")] == [x.uuid for x in card.layout()])
    assert shape(card) == [("3g.20gb", 4)] and home.count("3g.20gb") == (1, 2)


def test_simulated_cards_are_cut_too_and_named_offerings_come_from_config_and_command(home, gate):
    home.configure('[offerings.Two-Small]\ngpu = "1g.5gb"\ncount = 2\ncap = 2\n')
    home.hirsel("up", "--cpus", "8", "--simulate", "a100-40gb+mig,t4")
    home.hirsel("offering", "add", "little", "--gpu", "4GB", "--gpu-model", "t4")
    job = home.submit("--gpu", "two-small", *gate.command)
    given = home.until(job, "running")["ranks"][0]["gpus"]
    kill(home.controller_pid())
    home.hirsel("up")

    assert [each["uuid"] for each in reversed(given)] == [
        x["uuid"] for x in home.node()["gpus"][0]["mig_instances"]
    ]
    assert [home.count(name) for name in ("two-small", "1g.5gb", "little")] == [(1, 2), (2, 7), (0, 3)]
    assert "2 MIG instances of 1g.5gb, cap 2, simulated" in home.hirsel("offerings").stdout
    assert "the config defines two-small" in home.refused("offering", "remove", "two-small")
    home.hirsel("offering", "remove", "little")
    assert "there is no offering 'little'" in home.refused("run", "--gpu", "little", "true")
