"""`hirsel run` stands in for the command itself: arguments, environment, streams and exit status."""

import json
import os
import random

import psutil
import pytest

from rigs.pools import HIRSEL, PYTHON


def test_streams_stay_apart_and_the_status_is_the_jobs(home):
    done = home.hirsel("run", "sh", "-c", "echo out; echo err >&2; exit 7", status=7)

    assert done.stdout == "out\n"
    assert "\nerr\n" in done.stderr
    assert "no GPU and 1 CPU" in done.stderr
    assert "job 1 failed: exited with status 7" in done.stderr
    assert home.hirsel("run", "sh", "-c", "kill -SEGV $$", status=139).stderr.count("SIGSEGV") == 1
    assert home.hirsel("run", "-q", "true").stderr == ""


def test_arguments_arrive_byte_for_byte(home):
    words = [b"a b", b"", b"$HOME", b"*", b"'\"`;|", b"\xff\xfe", b"line\nbreak", b"--gpu", b"--", b"{index}"]

    done = home.hirsel("run", "printf", r"%s\0", *words, text=False)

    assert done.stdout.split(b"\0")[:-1] == words


def test_the_environment_is_the_submitters_with_documented_additions(home):
    home.hirsel("up", env={"ONLY_THE_DAEMONS": "1"})
    own = {"MINE": "a=b\nc", "LANG": "C", "LC_ALL": None, "LC_CTYPE": None, "OMP_NUM_THREADS": None}

    def environment(done):
        return dict(entry.split("=", 1) for entry in done.stdout.split("\0")[:-1])

    direct = environment(home.execute("env", "-0", env=own))
    inside = environment(home.hirsel("run", "--cpus", "1.5", "env", "-0", env=own))

    assert direct.items() <= inside.items()
    added = {name for name in inside.keys() - direct.keys() if not name.startswith("HIRSEL_")}
    assert added <= {"MASTER_PORT", "NVIDIA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "PYTHONUNBUFFERED"}
    expected = {"HIRSEL_JOB_ID": "1", "HIRSEL_ATTEMPT": "1", "HIRSEL_DEVICE": "cpu", "OMP_NUM_THREADS": "1"}
    assert expected.items() <= inside.items()


def test_slurms_step_variables_are_removed_and_its_job_variables_kept(home):
    env = {"SLURM_PROCID": "3", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "0", "SLURM_JOB_ID": "77"}

    assert home.hirsel("run", "sh", "-c", "env | grep ^SLURM", env=env).stdout == "SLURM_JOB_ID=77\n"


def test_folder_and_umask_are_the_submitters(home):
    folder = home.folder / os.fsdecode(b"caf\xe9 folder")
    folder.mkdir()

    done = home.hirsel("run", "sh", "-c", "pwd -P; umask", cwd=folder, umask=0o027, text=False)

    assert done.stdout == os.fsencode(folder) + b"\n0027\n"


def test_a_job_gets_no_descriptor_or_ignored_signal_of_the_pools(home):
    done = home.hirsel("run", "sh", "-c", "ls /proc/$$/fd; exec grep -E 'Sig(Ign|Blk)' /proc/self/status")

    *rest, ignored = done.stdout.split()
    assert rest == ["0", "1", "2", "SigBlk:", "0" * 16, "SigIgn:"]
    assert int(ignored, 16) & ~(3 << 31) == 0  # 32 and 33 are the C library's own


def test_programs_are_found_on_the_submitters_path(home):
    home.hirsel("up")
    for name in ("one", "two"):
        (tool := home.folder / name / "tool").parent.mkdir()
        tool.write_text(f"#!/bin/sh\necho {name}\n")
        tool.chmod(0o755)
        assert home.hirsel("run", "tool", env={"PATH": f"{tool.parent}:/bin"}).stdout == f"{name}\n"


def test_a_job_that_cannot_start_fails_once_naming_the_node_and_the_cause(home):
    home.hirsel("up", "--name", "gpu-7")
    (home.folder / "plain").write_text("echo")
    (crlf := home.folder / "crlf").write_bytes(b"#!/bin/sh\r\ntrue\r\n")
    crlf.chmod(0o755)

    missing = home.refused("run", "--retries", "3", "no-such-program", status=127)

    assert "gpu-7" in missing and "no-such-program" in missing
    assert home.show("1")["attempt"] == 1
    assert "not an executable file; put its interpreter" in home.refused("run", "./plain", status=126)
    assert "put env before it" in home.refused("run", "DATA=/a/b", "true", status=127)
    assert "or --grid for" in home.refused("run", "--grid", "a=1", "b=2", "echo", "{a}", status=127)
    assert "Windows line endings" in home.refused("run", "./crlf", status=127)


def test_a_folder_that_is_gone_by_the_start_is_named(home, gate):
    (folder := home.folder / "gone").mkdir()
    job = home.submit("--after", home.submit(*gate.command), "true", cwd=folder)
    folder.rmdir()
    gate.open()

    ended = home.ended(job)

    assert ended["state"] == "failed" and str(folder) in ended["reason"]


def test_any_bytes_pass_through_standard_input_and_output(home):
    data = random.Random(1).randbytes(3_000_000)

    assert home.hirsel("run", "cat", input=data, text=False).stdout == data
    assert home.hirsel("logs", "1", text=False).stdout == data


def test_input_is_optional(home):
    assert home.hirsel("run", "head", "-1", input="first\n" + "x\n" * 10**6).stdout == "first\n"
    assert home.hirsel("run", "--no-stdin", "cat", input="unread").stdout == ""
    assert home.logs(home.ended(home.submit("cat", input="unread"))["id"]) == ""


def test_a_big_log_does_not_fill_the_controllers_memory(home):
    home.hirsel("run", "echo")
    controller = psutil.Process(home.controller_pid())
    before = controller.memory_info().rss

    done = home.execute("sh", "-c", f"{HIRSEL} run head -c 300000000 /dev/zero | wc -c")

    assert int(done.stdout) == 300_000_000
    assert controller.memory_info().rss - before < 100 * 2**20


def test_output_is_seen_while_the_job_runs(home, gate):
    script = f"import os, time\nprint('early')\nwhile not os.path.exists('{gate.path}'): time.sleep(0.02)"
    with home.start("run", PYTHON, "-c", script, env={"PYTHONUNBUFFERED": None}) as run:
        assert run.stdout.readline() == "early\n"
        gate.open()
        assert run.wait() == 0


def test_a_run_that_waits_says_why(home, gate):
    home.hirsel("up", "--simulate", "t4")
    home.until(home.submit("--gpu", "10GB", *gate.command), "running")

    with home.start("run", "--gpu", "10GB", "true") as run:
        assert "needs 10 GiB on one card; the most free is 4.6 GiB" in run.stderr.readline()
        gate.open()
        assert "10 GiB of card 0 (simulated T4)" in run.stderr.read()
    assert run.returncode == 0


def test_every_attempt_is_streamed(home):
    done = home.hirsel("run", "--retries", "2", "sh", "-c", "echo $HIRSEL_ATTEMPT; [ $HIRSEL_ATTEMPT = 2 ]")

    assert done.stdout == home.logs("1") == "1\n2\n"
    assert "attempt 1: exited with status 1" in done.stderr
    assert home.logs("1", "--attempt", "1") == "1\n"
    assert home.hirsel("attach", "1").stdout == "2\n"


def test_an_arrays_output_comes_in_order_of_index(home):
    done = home.hirsel(
        "run", "--array", "0-29", "sh", "-c", "echo {index}; [ {index} != 7 ] || exit 5", status=5
    )

    assert done.stdout.split() == home.logs("1").split() == [str(index) for index in range(30)]
    assert "1 of 30 tasks failed; 1.7: exited with status 5" in done.stderr


@pytest.mark.parametrize("on_sigterm", ["exit 0", "exit 3"])
def test_a_job_stopped_at_its_time_limit_never_succeeds(home, gate, on_sigterm):
    script = f"trap '{on_sigterm}' TERM; touch ready; {gate.shell}"
    job = home.submit("--retries", "2", "sh", "-c", script)
    home.execute("sh", "-c", "until [ -e ready ]; do sleep 0.02; done")

    home.hirsel("update", job, "--time", "0.1s")

    assert "time limit of 0.1s" in home.refused("attach", job, status=143 if on_sigterm == "exit 0" else 3)
    assert (home.show(job)["state"], home.show(job)["attempt"]) == ("failed", 1)


def test_ranks_on_one_machine_are_merged_line_by_line(home):
    home.hirsel("up", "--cpus", "4")
    script = (
        "import os\nfor n in range(500): os.write(1, os.environ['RANK'].encode()); os.write(1, b' %d\\n' % n)"
    )

    lines = home.hirsel("run", "-n", "3", PYTHON, "-c", script + "\nos.write(1, b'end')").stdout.splitlines()

    for rank in range(3):
        expected = [f"[{rank}] {rank} {n}" for n in range(500)] + [f"[{rank}] end"]
        assert [line for line in lines if line.startswith(f"[{rank}]")] == expected
    assert home.logs("1", "--rank", "2", "--tail", "2") == "2 499\nend"
    assert [entry["rank"] for entry in json.loads(home.logs("1", "--tail", "1", "--json"))] == [0, 1, 2]


def test_jobs_that_run_together_get_different_ports(home, gate):
    home.hirsel("up", "--cpus", "8")
    jobs = [home.submit("-n", n, "sh", "-c", f"echo $MASTER_PORT; {gate.shell}") for n in (1, 2, 2, 1)]
    for job in jobs:
        home.until(job, "running")
    gate.open()
    home.hirsel("wait", *jobs)

    ports = [{line.split()[-1] for line in home.logs(job).splitlines()} for job in jobs]

    assert [len(own) for own in ports] == [1] * 4 and len(set().union(*ports)) == 4


def test_a_plain_run_loads_only_the_modules_of_the_command_line_that_it_uses(home):
    home.hirsel("up")

    said = home.hirsel("run", "-q", "true", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    loaded = {line.partition(" hirsel.cli.")[2] for line in said.splitlines()} - {""}

    assert loaded == {"attach", "job_text", "log_output", "main", "options", "printing", "stdin"}
