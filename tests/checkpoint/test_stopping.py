"""Stopping a job does not destroy its last save, and hides no exception."""

import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from checkpoint.folders import steps_in
from checkpoint.launching import PROGRAMS, need_torch

from rigs.pools import PYTHON, alive, eventually, text_of

HELPED = (PYTHON, PROGRAMS / "helped.py")
LAUNCHER = """
import os, signal, subprocess, sys
child = subprocess.Popen(sys.argv[1:], start_new_session=True)
signal.signal(signal.SIGTERM, lambda *_: os.killpg(child.pid, signal.SIGTERM))
sys.exit(child.wait())
"""
WRAPPERS = {
    "none": (),
    "shell": ("sh", "-c", '"$@"; touch went-on', "sh"),
    "pipe": ("sh", "-c", '"$@" | tee copy', "sh"),
    "launcher": (PYTHON, "-c", LAUNCHER),
}
PREAMBLE = """
import os, signal, time
from hirsel.checkpoint import Checkpointer
def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
checkpoints = Checkpointer({}, "run", every=None)
"""


def stop(home, *words):
    """Cancel the job once it loops, with a grace time that outlasts the test."""
    job = home.submit("--grace", "10m", *words)
    eventually((home.folder / "going-0").exists)
    home.hirsel("cancel", job)
    return home.ended(job)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_helpers_outlive_the_save_and_then_end_with_their_rank(home, wrapper):
    view = stop(home, *WRAPPERS[wrapper], *HELPED, "process")

    assert view["state"] == "cancelled" and view["checkpoint_step"] >= 4
    assert steps_in(Path(view["checkpoint_dir"])) == [view["checkpoint_step"]]
    assert home.logs(view["id"]) == "saving\n" and not (home.folder / "went-on").exists()


@pytest.mark.parametrize("by", ["shell", "program"])
def test_what_a_job_starts_in_answer_to_the_signal_has_the_grace_time(home, by):
    """The copy lasts until the helper has ended, and so it is under way when the helpers are signalled."""
    program = f"""{PREAMBLE}
import subprocess, sys
helper = subprocess.Popen(["sleep", "600"])
open("helper", "w").write(str(helper.pid))
try:
    for step in checkpoints.steps(10**6):
        open("going-0", "w")
        time.sleep(0.02)
finally:
    subprocess.run(sys.argv[1:] or ["true"])
"""
    copy = home.folder / "copy.sh"
    copy.write_text("while grep -qs 'State:.[RSD]' /proc/$(cat helper)/status; do :; done; echo copied")
    saver = (PYTHON, "-c", program)
    in_shell = ("bash", "-c", f"trap 'sh {copy}' TERM; \"$@\"", "bash", *saver)

    view = stop(home, *(in_shell if by == "shell" else (*saver, "sh", copy)))

    assert home.logs(view["id"]) == "copied\n"


def test_what_a_launcher_starts_during_the_save_is_signalled_with_it(home):
    program = f"""{PREAMBLE}
signal.signal(signal.SIGTERM, lambda *_: os.close(1))
open("going-0", "w")
while not os.path.exists("next"):
    time.sleep(0.02)
os._exit(0)
"""
    launcher = """
import subprocess, sys
subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE).stdout.read()
subprocess.run(["sh", "-c", "trap 'echo heard; exit' TERM; touch next; while :; do sleep 0.05; done"])
"""

    assert home.logs(stop(home, PYTHON, "-c", launcher, PYTHON, "-c", program)["id"]) == "heard\n"


def test_a_shell_is_known_after_an_upgrade_has_replaced_its_file(home):
    program = f"""{PREAMBLE}
shell, (signals, wakeup) = os.getppid(), os.pipe()
os.set_blocking(wakeup, False)
signal.set_wakeup_fd(wakeup)
for step in checkpoints.steps(9):
    open("going-0", "w")
    os.read(signals, 1)  # the shell may be signalled first
    while os.getppid() == shell:
        time.sleep(0.02)
"""
    shell = shutil.copy("/bin/sh", home.folder / "sh")
    script = 'rm "$0"; "$@"; touch went-on'

    stop(home, shell, "-c", script, shell, PYTHON, "-c", program)

    assert steps_in(home.folder / "run") == [1] and not (home.folder / "went-on").exists()


def test_a_job_with_data_loader_workers_saves(home):
    need_torch()

    view = stop(home, *HELPED, "loader")

    assert view["checkpoint_step"] >= 4 and "Traceback" not in home.hirsel("logs", view["id"]).stderr


def test_every_rank_is_spared_its_helpers_and_not_only_the_first(home):
    own_folder = ("sh", "-c", 'HIRSEL_CHECKPOINT_DIR=run-$RANK exec "$@"', "sh")
    job = home.submit("-n", "2", "--cpus", "0.5", "--grace", "10m", *own_folder, *HELPED, "process")
    eventually(lambda: len(list(home.folder.glob("going-*"))) == 2)

    home.hirsel("cancel", job)

    home.ended(job)
    assert steps_in(home.folder / "run-0") and steps_in(home.folder / "run-1")


def test_with_no_checkpointer_open_every_process_gets_the_signal_at_once(home):
    program = f"""{PREAMBLE}
checkpoints.close()
if child := os.fork():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    open("child", "w").write(f"{{child}}\\n")
time.sleep(600)
"""
    job = home.submit("--grace", "10m", PYTHON, "-c", program)
    child = int(text_of(home.folder / "child"))

    home.hirsel("cancel", job)

    eventually(lambda: not alive(child))
    assert home.show(job)["state"] == "running"


def test_a_step_is_finished_and_saved_even_if_its_workers_are_signalled_too(tmp_path):
    need_torch()
    program = f"""{PREAMBLE}
import multiprocessing.connection, torch
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))
with checkpoints:
    for step in checkpoints.steps(9):
        next(batches), next(batches)
        workers = multiprocessing.active_children()
        terminate()
        os.system("kill " + " ".join(str(worker.pid) for worker in workers))
        for worker in workers:
            multiprocessing.connection.wait([worker.sentinel])
"""
    done = subprocess.run([PYTHON, "-c", program], cwd=tmp_path, capture_output=True, text=True)

    assert (done.returncode, steps_in(tmp_path / "run")) == (143, [1]), done.stderr


@pytest.mark.parametrize(
    "loop",
    [
        "with checkpoints:\n for step in checkpoints.steps(9):\n  terminate(); 1 / 0",
        "for step in checkpoints.steps(9):\n terminate(); 1 / 0",
        "with checkpoints:\n checkpoints.reached(1); terminate(); 1 / 0",
        "with checkpoints:\n for step in checkpoints.steps(9):\n  checkpoints.save(1); terminate(); 1 / 0",
        "try:\n with checkpoints:\n  for step in checkpoints.steps(9):\n   terminate(); 1 / 0\n"
        "finally:\n time.sleep(600)",
        "with checkpoints:\n try:\n  for step in checkpoints.steps(9):\n   terminate(); 1 / 0\n"
        " finally:\n  time.sleep(600)",
        "try:\n for step in checkpoints.steps(9):\n  terminate(); 1 / 0\nfinally:\n time.sleep(600)",
    ],
)
def test_an_exception_in_the_loop_prints_once_though_sigterm_has_come(tmp_path, loop):
    done = subprocess.run([PYTHON, "-c", PREAMBLE + loop], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode != 0 and done.stderr.count("ZeroDivisionError") == 1


def test_a_signal_that_the_loop_did_not_see_still_ends_the_program(tmp_path):
    loop = "with checkpoints:\n for step in checkpoints.steps(9):\n  terminate(); break\n time.sleep(600)"

    assert subprocess.run([PYTHON, "-c", PREAMBLE + loop], cwd=tmp_path).returncode == -signal.SIGTERM
