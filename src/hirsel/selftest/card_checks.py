"""These checks try the cards through libcuda: identity, attribution, the CUDA context and an overrun."""

from __future__ import annotations

import time
from dataclasses import dataclass

from hirsel.model.units import GIB, MIB, format_duration, format_size
from hirsel.selftest.jobs import CheckJob, has_ended
from hirsel.selftest.placement import free_requests, real_cards, share_request, why_unused
from hirsel.selftest.results import CheckFailed, CheckSkipped, View
from hirsel.selftest.session import Check, Session, program, subject_of
from hirsel.selftest.verdicts import (
    attributed_bytes,
    judge_context,
    judge_identity,
    overrun_notice,
    why_unattributed,
)
from hirsel.selftest.waiting import polls

CHECKS = ("card", "monitor", "context", "overrun", "gang-cards")
LONGEST_OVERRUN = 60.0
"""The self-test does not wait for a watchdog that allows an overrun for more seconds than this."""
_OVERRUN_SHARE = GIB
_OVERRUN_EXCESS = 2 * GIB
"""The job takes this much beyond its share, which is far more than the watchdog's margin."""
_HEADROOM = 256 * MIB


@dataclass
class _Device:
    """This is a card or MIG instance while a job of the self-test holds it."""

    job: CheckJob
    lease: View
    pid: int = 0
    context_bytes: int = 0


def check_cards(session: Session) -> None:
    """Run every check of this module, or say why it does not apply."""
    status, node = session.settled_status()
    if not real_cards(node):
        simulated = any(card["simulated"] for card in node["gpus"])
        reason = "the cards are simulated" if simulated else "the node offers no card that CUDA can use"
        for name in CHECKS:
            session.skip(name, reason)
        return
    measured: list[_Device] = []
    # The jobs hold their devices at the same time, so each gets a different one.
    with session.check("card") as holder:
        requests = free_requests(status, node, with_instances=not session.target.may_cut)
        jobs = [session.submit(holder, program("card"), gpu=request) for request in requests]
        holder.job = None
        held = _started(session, jobs)
        for card in node["gpus"]:
            if all(device.lease["card_uuid"] != card["uuid"] for device in held):
                session.skip("card", why_unused(card, session.target.may_cut), f"card {card['index']}")
        opened = _check_identities(session, held)
        whole = {device.lease["uuid"] for device in held if device.lease["kind"] == "whole"}
        if whole <= {device.lease["uuid"] for device in opened}:  # a later job may be given any of them
            session.usable_cards = {card["uuid"]: card for card in node["gpus"] if card["uuid"] in whole}
        measured = _check_monitor(session, opened)
    _check_contexts(session, measured)
    _check_overrun(session, measured)
    _check_gang(session)


def _started(session: Session, jobs: list[CheckJob]) -> list[_Device]:
    devices = []
    for job in jobs:
        with session.check("card", job=job):
            job.send("identify")
            devices.append(_Device(job, job.lease()))
    return sorted(devices, key=lambda device: device.lease["index"])


def _check_identities(session: Session, devices: list[_Device]) -> list[_Device]:
    """Return the devices that have a context. None is opened on a card that the job was not leased."""
    verdicts: list[tuple[_Device, str]] = []
    for device in devices:
        with session.check("card", subject_of(device.lease), device.job):
            seen = device.job.report("identify")
            device.pid = seen["pid"]
            verdicts.append((device, judge_identity(device.lease, seen, 1)))
            device.job.send("open")
    opened = []
    for device, verdict in verdicts:
        with session.check("card", subject_of(device.lease), device.job) as check:
            device.job.report("open")
            opened.append(device)
            check.text = verdict
    return opened


def _check_monitor(session: Session, devices: list[_Device]) -> list[_Device]:
    """Return the devices on which the monitor attributes the job's memory, each with its context's size."""
    if not devices:
        session.skip("monitor", "no job has opened a card")
        return []
    since = time.monotonic()
    session.await_next_reading()
    for device in devices:
        with session.check("monitor", subject_of(device.lease), device.job) as check:
            for _ in polls(session.reading_timeout, since):
                card = session.card(device.lease["card_uuid"])
                if size := attributed_bytes(card, device.job.id):
                    break
                if has_ended(view := device.job.show()):
                    raise CheckFailed(f"the job ended while it held a context: {view['reason']}")
            else:
                raise CheckFailed(why_unattributed(card, device.job.id, device.pid))
            device.context_bytes = size
            check.text = f"the monitor counts {format_size(size)} in process {device.pid} as the job's"
    return [device for device in devices if device.context_bytes]


def _check_contexts(session: Session, devices: list[_Device]) -> None:
    if not devices:
        session.skip("context", "the monitor has measured no job's memory")
    allowances: dict[str, int] = {}
    for device in devices:
        with session.check("context", subject_of(device.lease)) as check:
            size, model = format_size(device.context_bytes), device.lease["model"]
            if device.lease["kind"] == "mig":
                raise CheckSkipped(
                    f"a CUDA context takes {size}; a MIG instance has no cap to compare it with"
                )
            if model not in allowances:
                allowances[model] = _read_allowance(session, check, model)
            check.job = None
            check.text = judge_context(device.context_bytes, allowances[model])


def _read_allowance(session: Session, check: Check, model: str) -> int:
    """Return how far below its share a job is capped. Only a free card has room for so large a share."""
    card = next((card for card in session.free_cards() if card["model"] == model), None)
    if card is None:
        raise CheckSkipped("the card is now in use, so the cap of a share on it cannot be read")
    size = session.plan_share(card, wanted=0, least=0).filler
    job = session.submit(check, program("basic", "caps"), **share_request(session.status()[1], card, size))
    seen = job.report("caps")
    job.succeeded()
    return int(seen["share_bytes"] - seen["cap_bytes"])


def _check_overrun(session: Session, devices: list[_Device]) -> None:
    settings = session.target.settings
    contexts = {each.lease["uuid"]: each.context_bytes for each in devices if each.lease["kind"] == "whole"}
    with session.check("overrun") as check:
        if not contexts:
            raise CheckSkipped("it needs a free card outside MIG mode that passed the monitor check")
        if settings.overrun_after > LONGEST_OVERRUN:
            allowed = format_duration(settings.overrun_after)
            raise CheckSkipped(f"[node] overrun_after is {allowed}, which is too long to wait")
        card = max(session.free_cards(), key=lambda card: card["uuid"] in contexts)
        job = session.submit_share(
            check, program("card"), card, min(_OVERRUN_SHARE, card["memory_bytes"] // 8)
        )
        lease = job.lease()
        job.send("identify")
        judge_identity(lease, job.report("identify"), 1)
        available = card["free_bytes"] - max(contexts.values()) - _HEADROOM
        size = min(lease["memory_bytes"] + _OVERRUN_EXCESS, available)
        if size < lease["memory_bytes"] + _OVERRUN_EXCESS // 2:
            raise CheckSkipped("the card is too small to overrun a share by a wide amount")
        job.send("open")
        job.send(f"allocate {size}")
        try:
            job.report("allocate")
        except CheckFailed:
            if not overrun_notice(job.show()):  # the context alone may overrun a small share
                raise
        check.text = _await_watchdog(session, job, size)


def _await_watchdog(session: Session, job: CheckJob, size: int) -> str:
    settings, lease = session.target.settings, job.lease()
    what = f"a job that took {format_size(size)} on a share of {format_size(lease['memory_bytes'])}"
    timeout = settings.overrun_after + session.reading_timeout
    for _ in polls(timeout):
        if (notice := overrun_notice(view := job.show())) or has_ended(view):
            break
    else:
        seen = format_size(attributed_bytes(session.card(lease["card_uuid"]), job.id))
        verb = "stopped" if settings.overrun == "stop" else "warned of"
        raise CheckFailed(
            f"{what} was not {verb} within {format_duration(timeout)}; the monitor shows {seen}"
        )
    if notice is None:
        raise CheckFailed(f"{what} ended before the watchdog acted: {view['reason']}")
    if notice in view["warnings"] and not has_ended(view):
        return f'{what} was warned of and left running, as [node] overrun = "warn" asks'
    if job.ended()["state"] != "failed":
        raise CheckFailed(f"{what} was told to stop, but did not count as failed")
    return f"{what} was stopped"


def _check_gang(session: Session) -> None:
    with session.check("gang-cards") as check:
        session.free_cards(2)
        job = session.submit(check, program("card", "identify"), gpu=1, ranks=2)
        ranks = job.started()["ranks"]
        for seen in job.reports("identify", 2):
            judge_identity(ranks[seen["rank"]]["gpus"][0], seen, 2)
        job.succeeded()
        check.text = "each rank of a gang found its own card at HIRSEL_DEVICE"
