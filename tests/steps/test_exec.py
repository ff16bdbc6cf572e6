"""`hirsel exec` and `Job.exec`, on a real pool."""

import fcntl
import os
import pty
import signal
import struct
import subprocess
import termios

import psutil
import pytest

import hirsel
from hirsel.model.errors import Conflict
from rigs.pools import Home, alive, end_tagged, eventually, kill

SLEEPER = ("sh", "-c", "echo $$; exec sleep 600")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("exec"), os.urandom(8).hex())
    home.configure("[node]\ncpus = 8\n")
    home.hirsel("up", "--simulate", "t4:4")
    yield home
    end_tagged(home.tag)
    assert "Traceback" not in home.log(), home.log()


@pytest.fixture(scope="module")
def gang(pool):
    line = "ulimit -Sn 321; umask 027; hirsel submit --name gang --ranks 2 --gpu 1 --env OWN=mine sleep 600"
    job = pool.execute("sh", "-c", line).stdout.strip()
    pool.until(job, "running")
    return job


def started(home, job, *words, **options):
    """An `exec` whose command has printed its pid."""
    client = home.start("exec", job, *(words or SLEEPER), **options)
    return client, int(client.stdout.readline())


def test_a_command_on_a_terminal_meets_the_end_of_piped_input(pool, gang):
    assert "42" in pool.hirsel("exec", gang, "--tty", "bash", "--norc", input="echo $((6 * 7))\n").stdout
    assert "4" in pool.hirsel("exec", gang, "--tty", "wc", "-c", input="open").stdout


def test_a_command_has_the_ranks_variables_cards_limits_and_folder(pool, gang):
    line = 'echo $RANK $OWN $HIRSEL_GPU_UUIDS $(ulimit -Sn) $(umask) "$PWD" $1; echo no >&2; exit 7'
    done = pool.hirsel("exec", "gang", "--rank", 1, "sh", "-c", line, "sh", "--rank", status=7, cwd="/")
    card = pool.show(gang)["ranks"][1]["gpus"][0]["uuid"]
    assert (done.stdout, done.stderr) == (f"1 mine {card} 321 0027 {pool.folder} --rank\n", "no\n")


def test_bytes_pass_both_ways_beyond_what_a_keeper_holds(pool, gang):
    data = os.urandom(2**20) * 20
    assert pool.hirsel("exec", gang, "--", "cat", input=data, text=False).stdout == data


def test_with_no_command_a_shell_reads_the_input(pool, gang):
    assert pool.hirsel("exec", gang, input="echo $RANK; exit 3", status=3).stdout == "0\n"


def test_what_cannot_run_is_refused_by_its_cause(pool, gang):
    assert "cannot run nosuch: No such file" in pool.refused("exec", gang, "nosuch", status=127)
    assert "has 2 ranks" in pool.refused("exec", "--rank", 2, gang, "true")
    waiting = pool.submit("--begin", "+1h", "--array", "3-4", "true")
    assert f"as in {waiting}.3" in pool.refused("exec", waiting, "true")
    assert "is queued" in pool.refused("exec", f"{waiting}.3", "true")


def test_a_read_only_token_may_not(pool, gang):
    token = pool.hirsel("token", "create", "--read-only").stdout.strip()
    assert "read-only" in pool.refused("exec", gang, "true", env={"HIRSEL_TOKEN": token})


def test_signals_reach_the_command(pool, gang):
    client, _ = started(pool, gang, "sh", "-c", "trap 'echo got' USR1; echo $$; while :; do sleep 0.05; done")
    eventually(lambda: psutil.Process(client.pid).num_threads() >= 2 and _catches(client.pid, signal.SIGUSR1))
    client.send_signal(signal.SIGUSR1)
    assert client.stdout.readline() == "got\n"
    client.terminate()
    assert client.wait(60) == 128 + signal.SIGTERM


def _catches(pid, number):
    with open(f"/proc/{pid}/status") as file:
        return int(file.read().split("SigCgt:")[1].split()[0], 16) >> (number - 1) & 1


def test_a_terminal_has_job_control_and_follows_its_size(pool, gang):
    master, far = pty.openpty()
    termios.tcsetwinsize(master, (30, 100))
    before, seen = termios.tcgetattr(master), bytearray()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), far)
    client = pool.start(
        "exec", gang, "bash", "--norc", **streams, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    )
    os.set_blocking(master, False)

    def shows(text, typed=b""):
        os.write(master, typed)
        if struct.unpack("i", fcntl.ioctl(master, termios.FIONREAD, bytes(4)))[0]:
            seen.extend(os.read(master, 2**16))
        return text in seen

    eventually(lambda: shows(b"bash-"))
    eventually(lambda: shows(b"30 100", b"stty size\r"))
    termios.tcsetwinsize(master, (40, 120))
    eventually(lambda: shows(b"40 120", b"stty size\r"))
    os.write(master, b"sh -c 'echo asleep$((1+1)); exec sleep 600'\r")
    eventually(lambda: shows(b"asleep2"))
    os.write(master, b"\x03")
    eventually(lambda: shows(b"130", b"echo $?\r") or client.poll())
    os.write(master, b"exit 5\r")
    assert client.wait(60) == 5 and termios.tcgetattr(master) == before
    os.close(master), os.close(far)


def test_a_command_ends_when_its_reader_or_its_client_has_gone(pool, gang):
    client, pid = started(pool, gang, "sh", "-c", "echo $$; exec yes")
    client.stdout.close()
    assert client.wait(60) == 141
    client, other = started(pool, gang)
    client.kill(), client.wait()
    eventually(lambda: not alive(pid) and not alive(other))


def test_python_runs_a_command_and_stops_one_that_takes_too_long(pool, gang, tmp_path):
    with hirsel.connect(pool.path) as connected:
        job = connected.job(gang)
        done = job.exec(["sh", "-c", "cat; echo $RANK$X >&2; exit 2"], rank=1, input="é", env={"X": "x"})
        assert (done.returncode, done.stdout, done.stderr) == (2, "é", "1x\n")
        with pytest.raises(TimeoutError):
            job.exec(["sleep", "601"], timeout=0.2)
        keeper = pool.processes("node.keeper")[0]
        eventually(lambda: len(keeper.children()) == 2)
        with pytest.raises(Conflict, match="not running"):
            connected.job(connected.submit(["true"]).wait().id).exec(["true"])


def test_what_it_starts_runs_on_and_ends_with_the_job(pool, gate):
    job = pool.submit(*gate.command)
    pool.until(job, "running")
    left = int(pool.hirsel("exec", job, "sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!").stdout)
    client, pid = started(pool, job)
    assert alive(left)
    gate.open()
    assert pool.ended(job)["state"] == "succeeded"
    assert not alive(left) and not alive(pid) and client.wait(60) == 128 + signal.SIGTERM


def test_it_outlives_the_controller_and_dies_with_the_keeper(home):
    job = home.submit("--no-requeue", "sleep", "600")
    home.until(job, "running")
    client, pid = started(home, job, "sh", "-c", "echo $$; exec cat", stdin=subprocess.PIPE)
    kill(home.controller_pid())
    client.stdin.write("after\n"), client.stdin.flush()
    assert client.stdout.readline() == "after\n"
    _, sleeper = started(home, job)
    daemon = psutil.Process(home.controller_pid())
    daemon.suspend()  # so that no other keeper comes to end them
    kill(home.processes("node.keeper")[0].pid)
    eventually(lambda: not alive(pid) and not alive(sleeper))
    daemon.resume()
    assert client.wait(60) == 2 and "keeper has died" in client.stderr.read()


def test_in_a_shared_pool_only_the_owner_enters_and_as_themselves(team):
    root = team.start()
    team.join("b")
    alice = team.user("alice")
    job = alice.submit("--on", "b", "sleep", "600", cwd="/")
    alice.until(job, "running")
    assert alice.hirsel("exec", job, "sh", "-c", "id -un; hostname").stdout == "alice\nb\n"
    for other in (team.user("bob"), team.user("admin"), root):
        assert "belongs to alice" in other.refused("exec", job, "true")
