"""A rank's variables. Those known only at its start, such as its port, are added by the keeper."""

import pytest

from hirsel.devices import Binding, Vendor
from hirsel.model.gpus.cards import Card
from hirsel.model.jobs.spec import Command
from hirsel.model.messages import Start, TaskOrder
from hirsel.model.records import DeviceAssignment, Placement
from hirsel.model.units import MIB
from hirsel.node.launch.environment import add_default, rank_setups

GIB = 1024 * MIB
CAPS = {"CUPY_GPU_MEMORY_LIMIT", "XLA_PYTHON_CLIENT_MEM_FRACTION", "TF_FORCE_GPU_ALLOW_GROWTH"}


def card(number, numbered=True):
    return Card(
        uuid=f"GPU-{number}",
        model="A100",
        memory_bytes=39 * GIB,
        total_bytes=40 * GIB,
        index=number,
        cuda_index=number if numbered else None,
    )


def whole(number, simulated=False):
    return DeviceAssignment(f"GPU-{number}", f"GPU-{number}", "whole", 39 * GIB, simulated)


def share(number, size):
    return DeviceAssignment(f"GPU-{number}", f"GPU-{number}", "share", size)


def rank(*leases, cpus=1):
    return Placement("node-id", int(cpus * 1000), leases=leases)


def setups(*places, env=None, cards=None, first=0, index=0, attempt=1, vendors=(), **fields):
    start = Start(
        job=7,
        name="train",
        grant=1,
        tasks=[TaskOrder(1, index, attempt)],
        places=dict(enumerate(places, first)),
        command=Command(argv=(b"true",), cwd=b"/", env=encoded(env or {})),
        **{"world_size": len(places)} | fields,
    )
    cards = map(card, range(4)) if cards is None else cards
    return list(rank_setups(start, "gpu-1", {each.uuid: each for each in cards}, None, vendors).values())


def encoded(env):
    return {name.encode(): value.encode("latin-1") for name, value in env.items()}


def decoded(env):
    return {name.decode(): value.decode("latin-1") for name, value in env.items()}


def environments(*places, **options):
    return [decoded(setup.env) for setup in setups(*places, **options)]


def alone(*leases, cpus=1, **options):
    return environments(rank(*leases, cpus=cpus), **options)[0]


def column(envs, name):
    return [env.get(name) for env in envs]


def test_a_lone_rank_gets_the_submitters_variables_and_only_the_documented_others(monkeypatch):
    monkeypatch.setenv("OF_THE_AGENT", "1")
    theirs = {"PATH": "/opt/bin", "EMPTY": "", "NOT_UTF8": "\xff\n="}

    env = alone(env=theirs)

    del env["HIRSEL_ADDED"]
    assert env == theirs | {
        "HIRSEL_JOB_ID": "7",
        "HIRSEL_NODE": "gpu-1",
        "HIRSEL_DEVICE": "cpu",
        "HIRSEL_GPU_UUIDS": "",
        "HIRSEL_GPU_MEMORY": "",
        "CUDA_VISIBLE_DEVICES": "",
        "NVIDIA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
    }


def test_cards_are_shown_by_index_in_pci_order():
    env = alone(whole(3), whole(1))

    assert (env["CUDA_VISIBLE_DEVICES"], env["CUDA_DEVICE_ORDER"]) == ("3,1", "PCI_BUS_ID")
    assert env["NVIDIA_VISIBLE_DEVICES"] == env["HIRSEL_GPU_UUIDS"] == "GPU-3,GPU-1"
    assert env["HIRSEL_GPU_MEMORY"] == f"{39 * GIB},{39 * GIB}"
    assert env["HIRSEL_DEVICE"] == "cuda:0"


@pytest.mark.parametrize(
    "cards", [[card(0), card(1, numbered=False)], [card(0)]], ids=["not numbered", "gone from the survey"]
)
def test_one_uncertain_index_makes_them_all_uuids(cards):
    env = alone(whole(0), whole(1), cards=cards)

    assert env["CUDA_VISIBLE_DEVICES"] == "GPU-0,GPU-1"
    assert "CUDA_DEVICE_ORDER" not in env


def test_the_submitters_choice_of_cards_gives_way_to_the_pools():
    theirs = {
        "CUDA_VISIBLE_DEVICES": "0",
        "NVIDIA_VISIBLE_DEVICES": "all",
        "CUDA_DEVICE_ORDER": "FASTEST_FIRST",
    }

    assert [alone(whole(2), env=theirs)[name] for name in theirs] == ["2", "GPU-2", "PCI_BUS_ID"]
    assert alone(env=theirs)["CUDA_VISIBLE_DEVICES"] == alone(env=theirs)["NVIDIA_VISIBLE_DEVICES"] == ""


def test_first_cards_come_first_so_that_local_rank_names_a_ranks_own():
    envs = environments(rank(whole(2), whole(3)), rank(whole(0), whole(1)))

    assert column(envs, "CUDA_VISIBLE_DEVICES") == ["2,0,3,1"] * 2
    assert column(envs, "NVIDIA_VISIBLE_DEVICES") == ["GPU-2,GPU-0,GPU-3,GPU-1"] * 2
    assert column(envs, "HIRSEL_DEVICE") == ["cuda:0", "cuda:1"]
    assert column(envs, "HIRSEL_GPU_UUIDS") == ["GPU-2,GPU-3", "GPU-0,GPU-1"]


def test_a_card_that_ranks_share_is_listed_once():
    envs = environments(rank(share(3, GIB)), rank(share(3, GIB)), rank(share(1, GIB)))

    assert column(envs, "CUDA_VISIBLE_DEVICES") == ["3,1"] * 3
    assert column(envs, "HIRSEL_DEVICE") == ["cuda:0", "cuda:0", "cuda:1"]
    assert column(envs, "HIRSEL_GPU_MEMORY") == [str(GIB)] * 3


def test_a_rank_on_a_simulated_card_computes_on_the_cpu():
    env = alone(whole(1, simulated=True))

    assert (env["HIRSEL_DEVICE"], env["HIRSEL_GPU_UUIDS"]) == ("cpu", "GPU-1")


def test_a_gang_gets_torchruns_variables():
    envs = environments(rank(), rank(), first=3, world_size=5, node_rank=1, node_count=2, attempt=3)

    for local, env in enumerate(envs):
        expected = {
            "RANK": 3 + local,
            "ROLE_RANK": 3 + local,
            "LOCAL_RANK": local,
            "GROUP_RANK": 1,
            "NODE_RANK": 1,
            "WORLD_SIZE": 5,
            "ROLE_WORLD_SIZE": 5,
            "LOCAL_WORLD_SIZE": 2,
            "GROUP_WORLD_SIZE": 2,
            "PL_TRAINER_NUM_NODES": 2,
            "ROLE_NAME": "default",
            "TORCHELASTIC_RESTART_COUNT": 2,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        assert {name: env[name] for name in expected} == {name: str(v) for name, v in expected.items()}


def test_a_run_id_is_common_to_a_gang_and_differs_between_tasks():
    first, second = (column(environments(rank(), rank(), index=i), "TORCHELASTIC_RUN_ID") for i in (0, 1))

    assert first[0] == first[1] != second[0] == second[1]


def test_accelerate_is_told_of_the_cpu_only_in_a_gang_without_real_cards():
    def told(*places, **options):
        return environments(*places, **options)[0].get("ACCELERATE_USE_CPU")

    assert told(rank(), rank()) == "true"
    assert told(rank(whole(0, simulated=True)), rank(whole(1, simulated=True))) == "true"
    assert told(rank(), rank(), env={"ACCELERATE_USE_CPU": "false"}) == "false"
    assert told(rank(whole(0)), rank(whole(1))) is None
    assert told(rank()) is None


def test_lightning_is_told_how_many_ranks_a_node_has_unless_it_can_count_their_cards():
    def told(*places, **options):
        return environments(*places, **options)[0].get("PL_TRAINER_DEVICES")

    assert told(rank(), rank(), rank()) == "3"
    assert told(rank(), rank(), env={"PL_TRAINER_DEVICES": "1"}) == "1"
    assert told(rank(whole(0)), rank(whole(1))) is None
    assert told(rank()) is None


@pytest.mark.parametrize(("cpus", "threads"), [(0.25, "1"), (2.5, "2"), (8, "8")])
def test_threads_follow_cpus_unless_the_submitter_set_them(cpus, threads):
    assert alone(cpus=cpus)["OMP_NUM_THREADS"] == threads
    assert alone(cpus=cpus, env={"OMP_NUM_THREADS": "5"})["OMP_NUM_THREADS"] == "5"


@pytest.mark.parametrize(
    ("size", "cap", "fraction"),
    [(10 * GIB, 9536 * MIB, 0.2328), (512 * MIB, 256 * MIB, 0.0062), (MIB, MIB // 2, 0.0001)],
)
def test_a_share_caps_frameworks_and_leaves_room_for_a_context(size, cap, fraction):
    [setup] = setups(rank(share(0, size)))
    env = decoded(setup.env)

    assert setup.cap_fraction == float(env["XLA_PYTHON_CLIENT_MEM_FRACTION"]) == fraction
    assert (env["CUPY_GPU_MEMORY_LIMIT"], env["TF_FORCE_GPU_ALLOW_GROWTH"]) == (str(cap), "true")
    assert (env["HIRSEL_GPU_CAP"], env["HIRSEL_GPU_CAP_FRACTION"]) == (str(cap), str(fraction))


def test_a_gang_and_a_launchers_ranks_leave_room_for_nccl_too():
    places = rank(share(0, 10 * GIB)), rank(share(1, 10 * GIB))
    launcher = {"world_size": 1, "hosts": [("a", ["GPU-0"]), ("a", ["GPU-1"])]}

    for envs in (environments(*places), environments(*places, **launcher)):
        assert column(envs, "HIRSEL_GPU_CAP") == [str(8832 * MIB)] * 2


def test_a_cap_is_not_passed_on_to_a_job_that_has_no_share():
    env = alone(whole(0), env=alone(share(0, 10 * GIB)))

    assert not env.keys() & {"HIRSEL_GPU_CAP", "HIRSEL_GPU_CAP_FRACTION"}


def test_a_uuid_with_no_prefix_is_not_left_to_pass_for_an_index():
    uuid = "54d0709b-558d-5a59-9c65-0c5fc14a21a4"

    [env] = environments(rank(DeviceAssignment(uuid, uuid, "whole", GIB)))

    assert (env["CUDA_VISIBLE_DEVICES"], env["HIRSEL_GPU_UUIDS"]) == (f"GPU-{uuid}", uuid)


def test_a_whole_card_has_no_cap():
    [setup] = setups(rank(whole(0)))

    assert setup.cap_fraction is None and not CAPS & decoded(setup.env).keys()


def test_the_submitters_own_caps_stand():
    env = alone(share(0, GIB), env={"CUPY_GPU_MEMORY_LIMIT": "10%", "XLA_CLIENT_MEM_FRACTION": ".01"})

    assert env["CUPY_GPU_MEMORY_LIMIT"] == "10%"
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION" not in env


def test_a_steps_variables_are_removed_and_the_allocations_kept():
    step = ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_STEP_ID", "SLURM_LOCALID"]
    step += ["SLURM_TASKS_PER_NODE", "SLURM_CPU_BIND_LIST", "PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_SIZE"]
    others = ["SLURM_JOB_ID", "SLURM_CONF", "PMIX_MCA_gds", "OMPI_MCA_btl"]

    env = alone(env=dict.fromkeys(step + others, "1"))

    assert [name for name in step + others if name in env] == others


def test_a_job_submitted_from_a_rank_inherits_nothing_of_its_place():
    parent = setups(rank(share(0, GIB), cpus=4), rank(share(1, GIB)), env={"MINE": "1"})[0].env
    add_default(parent, b"GLOO_SOCKET_IFNAME", b"eth0")
    parent |= {b"MASTER_ADDR": b"gpu-1", b"MASTER_PORT": b"20001", b"HIRSEL_ARRAY_INDEX": b"3"}

    assert alone(whole(2), env=decoded(parent)) == alone(whole(2), env={"MINE": "1"})


def test_a_default_that_a_job_changed_passes_to_the_jobs_that_it_submits():
    parent = alone(cpus=4) | {"OMP_NUM_THREADS": "6"}

    assert alone(env=parent)["OMP_NUM_THREADS"] == "6"


def test_a_lone_rank_keeps_the_rank_variables_that_a_user_set():
    theirs = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "gpu-2"}

    assert alone(env=theirs).items() >= theirs.items()


ACME = Vendor("acme", ("ACME_VISIBLE_DEVICES",), device_type="xpu", none_visible="-1")
NO_NVIDIA = {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": ""}


def acme_card(number):
    binding = Binding(ACME, f"a{number}", ("/dev/acmectl", f"/dev/acme{number}"))
    return Card(
        uuid=f"ACME-{number}", model="Acme", memory_bytes=GIB, total_bytes=GIB, vendor="acme", binding=binding
    )


def acme(number, kind="whole"):
    return DeviceAssignment(f"ACME-{number}", f"ACME-{number}", kind, GIB)


def test_each_rank_sees_only_the_cards_of_its_own_vendor():
    cards = [card(0), acme_card(1), acme_card(2)]
    theirs = {"ACME_VISIBLE_DEVICES": "a9", "CUDA_VISIBLE_DEVICES": "0"}

    found = setups(rank(acme(2)), rank(whole(0)), rank(acme(1)), rank(), cards=cards, env=theirs)

    envs = [decoded(setup.env) for setup in found]
    assert column(envs, "ACME_VISIBLE_DEVICES") == ["a2,a1", "-1", "a2,a1", "-1"]
    assert column(envs, "CUDA_VISIBLE_DEVICES") == ["", "0", "", ""]
    assert column(envs, "NVIDIA_VISIBLE_DEVICES") == ["", "GPU-0", "", ""]
    assert column(envs, "HIRSEL_DEVICE") == ["xpu:0", "cuda:0", "xpu:1", "cpu"]
    files = ("/dev/acmectl", "/dev/acme2", "/dev/acme1")
    assert [setup.device_files for setup in found] == [files, (), files, ()]


def test_a_vendors_cards_are_hidden_even_if_the_node_offers_none_of_them():
    assert alone(whole(0), vendors=[ACME])["ACME_VISIBLE_DEVICES"] == "-1"


def test_a_vendor_whose_runtime_reads_cudas_variable_does_not_hide_nvidias_cards_from_their_rank():
    assert alone(whole(1), vendors=[Vendor("hip", ("CUDA_VISIBLE_DEVICES",))])["CUDA_VISIBLE_DEVICES"] == "1"


def test_a_share_of_another_vendors_card_is_told_its_cap_but_gets_none_of_cudas():
    [setup] = setups(rank(acme(1, "share")), cards=[acme_card(1)])

    assert setup.cap_fraction is None and not CAPS & decoded(setup.env).keys()
    assert setup.env[b"HIRSEL_GPU_CAP"] == b"%d" % (GIB // 2)


def test_another_vendors_card_that_has_left_the_survey_is_not_taken_for_nvidias():
    assert alone(acme(1)).items() >= NO_NVIDIA.items()
