"""What signals, closed streams and lost terminals do to an attached job."""

import os
import pty
import signal
import subprocess

from rigs.pools import HIRSEL, alive, eventually, kill


def started(home, script, *options, **streams):
    run = home.start("run", *options, "sh", "-c", script, **streams)
    assert run.stdout.readline() == "ready\n"
    return run


def test_ctrl_c_cancels_and_the_job_may_finish_what_it_says(home, gate):
    with started(home, f"trap 'echo saved; exit 0' TERM; echo ready; {gate.shell}") as run:
        os.killpg(run.pid, signal.SIGINT)
        assert run.stdout.read() == "saved\n"

    assert run.returncode == 130
    assert home.show("1")["state"] == "cancelled"


def test_a_second_ctrl_c_kills(home, gate):
    with started(home, f"trap '' TERM; echo ready; {gate.shell}", "--grace", "1h") as run:
        run.send_signal(signal.SIGINT)
        eventually(lambda: "being stopped" in (home.show("1")["reason"] or ""))
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130

    assert home.show("1")["exit_code"] == 137


def test_ctrl_c_cancels_a_job_that_still_waits(home, gate):
    with home.start("run", "--after", home.submit(*gate.command), "true") as run:
        assert "waits for job 1" in run.stderr.readline()
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130

    assert home.show("2")["state"] == "cancelled"


def test_a_closed_stdout_cancels_whether_or_not_the_job_prints_more(home, gate):
    for job, rest in enumerate(["yes", gate.shell], start=1):
        with started(home, f"echo ready; {rest}") as run:
            run.stdout.close()
            assert run.wait() == 141
        assert home.ended(job)["state"] == "cancelled"


def test_sighup_only_detaches_and_attach_streams_again(home, gate):
    with started(home, f"echo ready; {gate.shell}; echo done; exit 4") as run:
        os.killpg(run.pid, signal.SIGHUP)  # this run also started the pool
    with home.start("attach", "1") as attach:
        assert attach.stdout.readline() == "ready\n"
        attach.send_signal(signal.SIGINT)
    assert home.show("1")["state"] == "running"

    gate.open()

    assert home.hirsel("attach", "1", status=4).stdout == "ready\ndone\n"


def test_a_terminal_that_goes_away_ends_neither_job_nor_pool(home, gate):
    master, terminal = pty.openpty()
    command = ["setsid", "--ctty", HIRSEL, "run", "sh", "-c", f"read word; echo got $word; {gate.shell}"]
    with subprocess.Popen(command, env=home.env, stdin=terminal, stdout=terminal, stderr=terminal) as run:
        os.close(terminal)
        os.write(master, b"this\n")
        seen = b""
        while b"got this" not in seen:
            seen += os.read(master, 4096)
        controller = home.controller_pid()
        os.close(master)
        assert run.wait() in (129, -signal.SIGHUP)

    gate.open()

    assert home.ended("1")["state"] == "succeeded" and alive(controller)


def test_ssh_without_a_terminal_closes_both_streams_and_only_detaches(home, gate):
    with started(home, f"echo ready; {gate.shell}") as run:
        run.stderr.close()
        run.stdout.close()
        assert run.wait() == 129

    gate.open()

    assert home.ended("1")["state"] == "succeeded"


def test_input_is_closed_when_its_submitter_is_gone(home):
    with started(home, "echo ready; cat; echo end of input", stdin=subprocess.PIPE) as run:
        kill(run.pid)

    assert home.ended("1")["state"] == "succeeded"
    assert home.logs("1").endswith("end of input\n")


def test_wait_shows_progress_on_a_terminal(home, gate):
    job = home.submit("--array", "0-9%1", "sh", "-c", f"[ {{index}} -lt 4 ] || {gate.shell}")
    master, terminal = pty.openpty()
    with home.start("wait", job, stderr=terminal, env={"TERM": "xterm", "COLUMNS": "120"}) as wait:
        os.close(terminal)
        seen = b""
        while b"5 queued, 1 running, 4 succeeded" not in seen:
            seen += os.read(master, 4096)
        gate.open()
        while b"10 succeeded" not in seen:
            seen += os.read(master, 4096)
        assert wait.wait() == 0
    os.close(master)
