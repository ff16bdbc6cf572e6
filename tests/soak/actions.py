"""What users do besides submitting. Each action is one round, which its thread repeats."""

import contextlib
import hashlib
import os

from soak.testbed import HOSTS

from hirsel.model.errors import HirselError

_ENTERED = ("serial-", "stubborn-", "gang-", "lasting-")


def lease(workload, pool, dice, offerings):
    token = f"lease-{next(workload.numbers)}"
    boots = {name: machine.boots for name, machine in workload.bed.machines.items()}
    try:
        taken = pool.lease(dice.choice(offerings), token=token)
        _hold(workload, taken, token, dice.choice((2, 10, 30)), boots[taken["node"]])
    finally:
        _give_back(workload.bed, pool, token)


def _hold(workload, taken, token, looks, boots):
    """Like a guest, the holder ends when its host reboots."""
    machine, (gpu,), say = workload.bed.machines[taken["node"]], taken["gpus"], workload.record.say
    device = gpu["pci_address"] or gpu["uuid"]
    say(token, "began", job=token, attempt=taken["id"], slices={device: gpu["memory_bytes"]})
    for _ in range(looks):
        there = device in machine.devices()
        if machine.boots != boots:
            return
        say(token, "ran" if there else "missed", device=device)
        workload.stopping.wait(0.2)


def _give_back(bed, pool, token):
    """A request that met an error may have been granted. A restored pool learns of leases as nodes rejoin."""
    while True:
        with contextlib.suppress(HirselError):
            restoring = bed.restoring.is_set()
            if ours := [each for each in pool.leases() if each["token"] == token]:
                pool.release(ours[0]["id"])
            elif not (restoring or bed.restoring.is_set()):
                return
        if bed.closed.wait(0.5):
            return


def enter(workload, pool, dice):
    """Run a command in a running job, as that job's user."""
    if not (jobs := [job for job in pool.jobs(state="running") if job.name.startswith(_ENTERED)]):
        return
    job, who, given = dice.choice(jobs), os.urandom(6).hex(), os.urandom(700_000)
    command = [*workload.command(job.name, "exec", dice.choice((2, 10, 40))), who]
    with contextlib.suppress(TimeoutError), workload.bed.api(job.user) as own:
        rank = dice.randrange(3) if job.name.startswith("gang-") else 0
        done = own.job(job.id).exec(command, rank=rank, input=given, text=False, timeout=40)
        if done.returncode == 0:
            digests = {"input": hashlib.sha256(given), "output": hashlib.sha256(done.stdout)}
            workload.record.say(who, "heard", **{key: each.hexdigest() for key, each in digests.items()})


def book(workload, pool, dice):
    """Book a card, and submit one job in the reservation and one that would like its card."""
    bed, user = workload.bed, dice.choice(list(workload.bed.users))
    restores, token = len(bed.restores), f"booking-{next(workload.numbers)}"
    try:
        if bed.restoring.is_set():
            return
        with bed.api(user) as own:
            booking = own.reserve(1, until="+10m")
        (card,) = booking["cards"]
        job = workload.submit(user, "serial", 2, gpu=1, reservation=booking["id"])
        say = workload.record.say
        say(token, "began", job=token, attempt=booking["id"], card=card["uuid"], own=job)
        workload.submit(user, "serial", 2, gpu=1, on=card["node"])
        for _ in range(dice.choice((5, 25))):
            workload.stopping.wait(0.2)
            cards = [each["cards"] for each in pool.reservations() if each["id"] == booking["id"]]
            if cards != [[card]] or len(bed.restores) != restores:  # it moves when its card falls sick
                return
            say(token, "held")
    finally:
        _unreserve_all(bed, pool)
        workload.stopping.wait(2)


def _unreserve_all(bed, pool):
    while True:
        with contextlib.suppress(HirselError):
            for each in pool.reservations():
                pool.unreserve(each["id"])
            return
        if bed.closed.wait(0.5):
            return


def resume_after_restores(bed):
    """As the manual says, the administrator waits until every node is up."""
    while not bed.closed.wait(0.5):
        if bed.restoring.is_set() and bed.nodes_up() == len(HOSTS):
            with contextlib.suppress(HirselError), bed.api() as pool:
                pool.request("POST", "/v1/restored/resume")
                bed.restoring.clear()
