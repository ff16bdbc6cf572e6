"""The self-test meets the stand-in drivers here, both when they are sound and when they are broken."""

import json
import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest

import rigs.libcuda
from hirsel.model.units import GIB, MIB
from hirsel.selftest.session import program
from rigs.needs import need
from rigs.pools import PYTHON, eventually, tagged

CARD_CHECKS = {"card", "monitor", "context", "overrun", "gang-cards"}


def with_constant(module, name, value):
    """Return a command that is `hirsel`, but with a shorter deadline."""
    change = f"import hirsel.selftest.{module} as module; assert module.{name}; module.{name} = {value}"
    script = f"{change}; from hirsel.cli.main import main; main()"
    return PYTHON, "-c", script


IMPATIENT = with_constant("session", "_READING_TIMEOUT", 4)


def test_sound_cards_pass_and_nothing_is_left(new_machine, self_test, cuda, cards):
    cuda.set(context_bytes={cards[1].uuid: 345 * MIB})
    home = new_machine(cuda, '[job]\ngpu = "2"\noutput = "elsewhere"', {"CUPY_GPU_MEMORY_LIMIT": "1"})

    report = self_test(home)

    assert report.named("passed") >= CARD_CHECKS and report["temporary_pool"]
    assert [card.uuid in report.check("card", f"card {at}")["text"] for at, card in enumerate(cards)] == [
        True
    ] * 2
    assert "takes 300 MiB" in report.check("context", "card 0")["text"]
    assert "takes 345 MiB" in report.check("context", "card 1")["text"]
    assert report.check("overrun")["text"].endswith("was stopped")
    assert (report["versions"]["driver"], report["versions"]["cuda"]) == ("580.105.08", "13.0")
    assert not home.path.exists() and not list(home.scratch.iterdir()) and not cuda.holders()


def test_a_running_pool_is_used_and_only_its_free_card(new_machine, self_test, new_cuda, nvml, cards, gate):
    cards.append(nvml.add_card(model="Tesla T4", total_bytes=17 * GIB, reserved_bytes=GIB))
    cards[2].set_processes({os.getpid(): GIB})
    for card in cards[:2]:
        card.set_processes({}, graphics={os.getpid(): GIB})  # a desktop, beside which a card is still free
    cuda = new_cuda(cards, minimal=True)
    home = new_machine(cuda, 'overrun = "warn"')
    home.hirsel("up", "--cpus", "4")
    neighbour = home.submit("--gpu", "500MB", "--gpu-model", "a100", "--preemptible", *gate.command)
    taken = home.until(neighbour, "running")["ranks"][0]["gpus"][0]["uuid"]
    waiting = home.submit("--gpu", "3", "true")

    report = self_test(home)

    free = {card.uuid for card in cards[:2]} - {taken}
    assert cuda.used == free and not report["temporary_pool"]
    assert "used outside" in report.check("card", "card 2")["text"]
    assert "was warned of and left running" in report.check("overrun")["text"]
    jobs = home.json("jobs", "--all")
    assert {(job["id"], job["attempt"]) for job in jobs if not job["ended_at"]} == {
        (neighbour, 1),
        (waiting, 0),
    }
    ours = [job for job in jobs if job["name"].startswith("doctor-")]
    assert {gpu["uuid"] for job in ours for rank in job["ranks"] for gpu in rank["gpus"]} == free
    assert not list(home.path.glob("checkpoints/*"))


def test_a_card_that_keeps_pages_is_checked_in_full(new_machine, self_test, new_cuda, nvml):
    cuda = new_cuda([nvml.add_card(model="NVIDIA GH200 480GB", extra_used_bytes=40 * GIB)])
    cuda.set(keeps_pages=True)

    assert self_test(new_machine(cuda)).named("passed") >= CARD_CHECKS - {"gang-cards"}


def test_a_job_on_the_wrong_card_fails_and_opens_no_context_there(new_machine, self_test, cuda, cards):
    cuda.set(reversed=True)

    report = self_test(new_machine(cuda), status=1)

    text = report.check("card", "card 0")["text"]
    assert report.results("card") == ["failed"] * 2 and report.named("failed") == {"card"}
    assert f"leased {cards[0].uuid}" in text and text.endswith(cards[1].uuid.removeprefix("GPU-"))
    assert not cuda.used


def test_a_process_that_the_monitor_cannot_attribute_fails(new_machine, self_test, cuda, cards):
    """In a container NVML gives the host's pid, or the right pid with no memory."""
    cuda.set(shown_as=lambda uuid, pid, size: (pid + 2**22, size) if uuid == cards[0].uuid else (pid, 0))

    report = self_test(new_machine(cuda), status=1, command=IMPATIENT)

    assert report.named("failed") == {"monitor"} and report.results("overrun") == ["skipped"]
    assert "does not list the job's process" in report.check("monitor", "card 0")["text"]
    assert "with no memory" in report.check("monitor", "card 1")["text"]


def test_an_overrun_that_is_not_stopped_fails(new_machine, self_test, new_cuda, cards):
    cuda = new_cuda(cards)
    cuda.set(shown_as=lambda uuid, pid, size: (pid, min(size, 300 * MIB)))

    report = self_test(new_machine(cuda, "cards = [0]"), status=1, command=IMPATIENT)

    assert report.named("failed") == {"overrun"}
    assert "was not stopped within" in (check := report.check("overrun"))["text"]
    assert '{"step": "allocate"}' in check["last_lines"] and not cuda.holders()


def test_a_context_larger_than_the_allowance_fails(new_machine, self_test, cuda, cards):
    cuda.set(context_bytes={cards[1].uuid: 3 * GIB})

    report = self_test(new_machine(cuda), status=1)

    assert report.named("failed") == {"context"} and report.results("context") == ["passed", "failed"]
    assert "takes 3 GiB, but Hirsel allows" in report.check("context", "card 1")["text"]


def test_a_libcuda_that_returns_an_error_fails(new_machine, self_test, cuda):
    cuda.set(init_result=803)

    report = self_test(new_machine(cuda), status=1)

    assert report.results("card") == ["failed"] * 2
    assert "cuInit returned CUDA_ERROR_SYSTEM_DRIVER_MISMATCH (803)" in report.check("card", "card 1")["text"]


def test_a_libcuda_that_hangs_fails_at_the_deadline(new_machine, self_test, cuda):
    cuda.set(init_result=rigs.libcuda.HANG)

    report = self_test(new_machine(cuda), status=1, command=with_constant("jobs", "STEP_TIMEOUT", 8))

    assert "did not finish its step 'identify' within 8s" in report.check("card", "card 1")["text"]


def test_a_libcuda_that_cannot_name_its_error_or_be_loaded_is_no_crash(home, new_cuda, cards):
    cuda = new_cuda(cards, minimal=True)
    cuda.set(init_result=34)

    def said():
        done = home.execute(*program("card", "identify"), env=cuda.env, status=1)
        return json.loads(done.stdout)["text"]

    assert said().startswith("cuInit returned error 34: this libcuda is the toolkit's stub")
    cuda.library.write_bytes(b"\x7fELF")
    assert said().startswith("the job cannot load libcuda.so.1")


def test_existing_mig_instances_are_checked_and_none_is_made(new_machine, self_test, new_cuda, nvml):
    cut, empty = (nvml.add_card().enable_mig("a100-40gb") for _ in range(2))
    instances = [cut.cut("1g.5gb", 0), cut.cut("1g.5gb", 1), cut.cut("3g.20gb", 4)]
    whole = nvml.add_card(model=cut.model, total_bytes=cut.total_bytes)
    cuda = new_cuda([cut, empty, whole])
    home = new_machine(cuda)
    home.hirsel("up")

    in_the_pool = self_test(home)
    assert in_the_pool.results("card") == ["skipped", "skipped", "passed"] and cuda.used == {whole.uuid}
    assert in_the_pool.results("overrun") == ["passed"]
    assert "with --config" in in_the_pool.check("card", "card 0")["text"]
    report = self_test(home, "--config", home.folder / "config/hirsel/config.toml")

    assert report.results("card") == report.results("monitor") == ["passed"] * 4
    assert cuda.used == {each.uuid for each in (*instances, whole)}
    assert (cut.layout(), empty.layout()) == (instances, [])


@pytest.mark.parametrize(("number", "running"), [(signal.SIGINT, False), (signal.SIGKILL, True)])
def test_an_interruption_leaves_no_job(new_machine, cuda, number, running):
    home = new_machine(cuda)
    home.configure('[node]\nprobe_every = "0.1s"\noverrun_after = "50s"')
    if running:
        home.hirsel("up")
    with home.start("doctor", "--run") as doctor:
        eventually(lambda: any(size > GIB for _, size in cuda.holders().values()))
        doctor.send_signal(number)
        printed = doctor.communicate(timeout=60)[0]

    if running:
        eventually(lambda: not home.json("jobs"))
    else:
        assert doctor.returncode == 130 and "The self-test was interrupted" in printed
        assert not list(home.scratch.iterdir())
        eventually(lambda: not tagged(home.tag), 10)
    assert not cuda.holders()


@pytest.fixture
def torch_env(cards):
    need(find_spec("torch"), "needs PyTorch")
    folder = Path(rigs.libcuda.__file__).with_name("cuda_torch")
    return {"PYTHONPATH": str(folder), "FAKE_TORCH_TOTAL": str(cards[0].total_bytes)}


def test_pytorchs_checks_pass_on_a_stand_in_for_its_cuda_build(new_machine, self_test, cuda, torch_env):
    report = self_test(new_machine(cuda, env=torch_env))

    assert not report.named("skipped") and report["versions"]["pytorch"] == "2.13.0+standin"
    assert "with its context it uses" in report.check("torch-cap")["text"]


def test_pytorchs_checks_can_fail(new_machine, self_test, cuda, torch_env):
    faults = {"FAKE_TORCH_OVERHEAD": str(3 * GIB), "FAKE_TORCH_FAULTS": "no-reduce no-restore"}

    report = self_test(new_machine(cuda, env=torch_env | faults), status=1)

    assert "kept to PyTorch's cap was not left alone" in report.check("torch-cap")["text"]
    assert "with other values" in report.check("torch-checkpoint")["text"]
    assert "got [[1.0], [2.0]]" in report.check("torch-nccl")["text"]
