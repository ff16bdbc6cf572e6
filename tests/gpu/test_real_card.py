"""The monitor, shares and checkpoints on a real card."""

import subprocess
from pathlib import Path

import pytest
from docs.manual import PAGES

from hirsel.model.gpus.pci import pci_address
from hirsel.model.units import GIB, MIB
from rigs.pools import PYTHON, eventually

pytestmark = pytest.mark.gpu
HOLD, TRAIN = ((PYTHON, Path(__file__).with_name("programs") / name) for name in ("hold.py", "train.py"))


def seen(pool):
    return pool.node()["gpus"][0]


def test_the_monitor_agrees_with_nvidia_smi(pool, card):
    ours = seen(pool)

    assert (ours["uuid"], ours["model"]) == (card["uuid"], card["name"])
    assert ours["pci_address"] == pci_address(card["pci.bus_id"])
    assert ours["driver_version"] == card["driver_version"]
    assert abs(ours["memory_bytes"] / MIB - (int(card["memory.total"]) - int(card["memory.reserved"]))) <= 2
    assert ours["healthy"] and not ours["simulated"] and ours["foreign_bytes"] < 256 * MIB
    assert 0 < ours["temperature_celsius"] < 110
    if "N/A" not in card["power.limit"]:  # as it is on some laptops
        assert 0 < ours["power_watts"] < 2 * float(card["power.limit"])
    assert not [each for each in pool.json("doctor")["findings"] if each["level"] == "error"]


def test_two_shares_run_at_once_and_a_whole_card_waits_for_them(pool, card, gate):
    shares = [pool.submit("--gpu", "3GB", *HOLD, 1, gate.path) for _ in range(2)]
    whole = pool.submit("--gpu", "1", *HOLD, 1, gate.path)

    def both_hold():
        used = {each["job"]: each["memory_bytes"] or 0 for each in seen(pool)["processes"]}
        return all(used.get(job, 0) > GIB for job in shares)

    eventually(both_hold)
    now = seen(pool)
    assert (now["leased_bytes"], now["excess_bytes"]) == (6 * GIB, 0) and now["foreign_bytes"] < 256 * MIB
    assert pool.show(whole)["state"] == "queued"
    gate.open()
    pool.hirsel("wait", *shares, whole)
    assert [pool.logs(job) for job in (*shares, whole)] == [f"holding {card['uuid']}\n"] * 3


@pytest.mark.parametrize("behind_a_shell", [False, True])
def test_a_job_that_fills_pytorchs_cap_is_within_its_share(pool, gate, behind_a_shell):
    """The cap must leave room for the CUDA context, which PyTorch does not count."""
    fill = """
import os, sys, time, torch
held = [torch.ones(512, 512, device="cuda")]
(held[0] @ held[0]).sum().item()
try:
    while sum(each.nbytes for each in held) < 8 * 2**30:
        held.append(torch.ones(2**24, dtype=torch.uint8, device="cuda"))
except torch.OutOfMemoryError:
    print(torch.cuda.memory_reserved(), flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
"""
    command = (PYTHON, "-c", fill)
    if behind_a_shell:  # where Hirsel sets no cap, and the manual says how to
        (own_cap,) = (b.text for b in PAGES["docs/jobs.md"].blocks if b.heading == "Shares")
        command = ("sh", "-c", '"$@"', "sh", PYTHON, "-c", own_cap + fill)
    job = pool.submit("--gpu", "4GB", *command, gate.path)

    reserved = int(eventually(lambda: pool.logs(job)))
    used = eventually(
        lambda: [n for p in seen(pool)["processes"] if (n := p["memory_bytes"] or 0) > reserved]
    )
    assert 3 * GIB < reserved < used[0] <= 4 * GIB
    gate.open()
    assert pool.ended(job)["state"] == "succeeded"


def test_a_job_that_lifts_the_cap_and_overruns_is_stopped(pool, gate):
    no_cap = {"PYTORCH_CUDA_ALLOC_CONF": "per_process_memory_fraction:1.0"}
    job = pool.submit("--gpu", "2GB", "--grace", "1s", *HOLD, 4, gate.path, env=no_cap)

    ended = pool.ended(job)

    assert ended["state"] == "failed" and "stayed over its GPU share" in ended["reason"]
    eventually(lambda: seen(pool)["used_bytes"] < 256 * MIB)


def test_a_strangers_process_keeps_the_card_from_being_given_whole(pool, gate):
    with subprocess.Popen([*HOLD, "1", gate.path], env=pool.env, stdout=subprocess.DEVNULL):
        try:
            eventually(lambda: seen(pool)["foreign_bytes"] > GIB)
            job = pool.submit("--gpu", "1", "true")
            assert "is used outside the pool" in pool.show(job)["reason"]
        finally:
            gate.open()
    assert pool.ended(job)["state"] == "succeeded"


@pytest.mark.parametrize(
    ("backend", "ranks"), [("none", ()), ("nccl", ("-n", "1:1")), ("gloo", ("-n", "2", "--share-cards"))]
)
def test_a_share_trains_and_when_killed_resumes_cuda_tensors_to_the_same_bits(pool, backend, ranks):
    straight = pool.submit("--gpu", "3GB", *ranks, *TRAIN, -1, backend)
    killed = pool.submit("--gpu", "3GB", "--grace", "1s", *ranks, *TRAIN, 35, backend)

    ended = [pool.ended(job) for job in (straight, killed)]

    assert [(each["state"], each["attempt"]) for each in ended] == [("succeeded", 1), ("succeeded", 2)], ended
    assert 0 < ended[0]["usage"]["peak_gpu_memory_bytes"] <= len(ended[0]["ranks"]) * 3 * GIB
    first, second = (pool.logs(job, "--rank", "0").splitlines() for job in (straight, killed))
    assert second[-2:] == ["resumed from 30", first[-1]]
