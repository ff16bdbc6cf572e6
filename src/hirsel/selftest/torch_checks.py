"""These checks need PyTorch for CUDA: the memory cap, a checkpoint of CUDA tensors, and NCCL."""

from __future__ import annotations

from hirsel.model.units import GIB, format_apart, format_size
from hirsel.selftest.card_checks import LONGEST_OVERRUN
from hirsel.selftest.jobs import CheckJob, has_ended
from hirsel.selftest.pythons import Torch
from hirsel.selftest.results import CheckFailed, CheckSkipped
from hirsel.selftest.session import Session
from hirsel.selftest.verdicts import attributed_bytes, judge_resume, overrun_notice
from hirsel.selftest.waiting import polls

CHECKS = ("torch-cap", "torch-checkpoint", "torch-nccl")
_TIMEOUT = 120.0
"""Importing PyTorch from a network file system can take a minute."""
_SHARE, _LEAST_SHARE = 4 * GIB, 2 * GIB


def check_torch(session: Session, torches: list[Torch]) -> None:
    """Run every check of this module, or say why it does not apply."""
    if not torches or torches[0].cuda is None:
        missing = "PyTorch is installed neither for the `python` on PATH nor for Hirsel's own"
        for name in CHECKS:
            session.skip(name, f"PyTorch {torches[0].version} is not built for CUDA" if torches else missing)
        return
    _check_cap(session, torches[0])
    _check_checkpoint(session, torches)
    _check_nccl(session, torches[0])


def _check_cap(session: Session, torch: Torch) -> None:
    with session.check("torch-cap") as check:
        card = session.free_cards()[0]
        wanted = min(_SHARE, card["memory_bytes"] * 3 // 4)
        job = session.submit_share(check, torch.command("cap"), card, wanted, _LEAST_SHARE)
        if not job.report("variables")["capped"]:
            raise CheckSkipped(
                f"Hirsel sets no cap for this PyTorch {torch.version}; it does so only where it is sure "
                "that the release is 2.10 or later"
            )
        job.send("fill")
        seen, share = job.report("filled", _TIMEOUT), job.lease()["memory_bytes"]
        taken = f"{format_size(seen['reserved_bytes'])} of a share of {format_size(share)}"
        if not seen["refused"]:
            raise CheckFailed(f"PyTorch ignored its cap, and took {taken}")
        check.text = f"PyTorch stopped at {taken}; {_judge_use(session, job, seen['reserved_bytes'])}"


def _judge_use(session: Session, job: CheckJob, reserved: int) -> str:
    """Fail if the watchdog acts on a job that has filled its cap. Otherwise say what the job uses in all."""
    lease, settings = job.lease(), session.target.settings
    session.await_next_reading()
    for _ in polls(session.reading_timeout):
        used = attributed_bytes(session.card(lease["card_uuid"]), job.id)
        if used > reserved or has_ended(job.show()):
            break
    is_over = used > lease["memory_bytes"]
    wait = min(settings.overrun_after, LONGEST_OVERRUN) + 2 * settings.probe_every + 1 if is_over else 0
    for _ in polls(wait):
        view = job.show()
        if problem := overrun_notice(view) or (has_ended(view) and (view["reason"] or "it exited")):
            raise CheckFailed(f"a job that kept to PyTorch's cap was not left alone: {problem}")
    if used <= reserved:
        return "the monitor does not show that memory"
    if is_over:
        total = format_apart(used, lease["memory_bytes"])[0]
        return f"with its context it uses {total}, which the watchdog tolerated"
    return f"with its context it uses {format_size(used)}"


def _check_checkpoint(session: Session, torches: list[Torch]) -> None:
    with session.check("torch-checkpoint") as check:
        torch = next((each for each in torches if each.cuda and each.has_hirsel), None)
        if torch is None:
            raise CheckSkipped(f"Hirsel is not installed for {torches[0].python}, which has PyTorch")
        session.free_cards()
        job = session.submit(check, torch.command("checkpoint"), gpu=1, retries=1)
        text = judge_resume(job.report("saved", _TIMEOUT), job.report("resumed", 2 * _TIMEOUT))
        job.succeeded()
        check.text = f"with tensors on a card, {text}"


def _check_nccl(session: Session, torch: Torch) -> None:
    with session.check("torch-nccl") as check:
        session.free_cards(2)
        job = session.submit(check, torch.command("nccl"), gpu=1, ranks=2)
        reports = job.reports("reduced", 2, _TIMEOUT)
        if not all(seen["available"] for seen in reports):
            raise CheckSkipped(f"PyTorch {torch.version} was built without NCCL")
        if (sums := [seen["values"] for seen in reports]) != [[3], [3]]:
            raise CheckFailed(f"two ranks added 1 and 2 over NCCL, and got {sums}")
        job.succeeded()
        check.text = "two ranks on two cards added their tensors over NCCL"
