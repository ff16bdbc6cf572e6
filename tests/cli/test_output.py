"""Output goes through the keeper, which keeps its order and times, bounds it, and never waits for a disk."""

import os
import re
import subprocess
import time
from datetime import datetime

import psutil

import hirsel
from rigs.pools import PYTHON, eventually

TAKING_TURNS = """
import fcntl, os, termios, time
for stream, line in ((2, "the first and longest"), (1, "second"), (2, "third"), (1, "fourth")):
    with open("/dev/stderr" if stream == 2 else "/dev/stdout", "w") as file:
        print(line, file=file)
    while any(fcntl.ioctl(stream, termios.FIONREAD, bytes(4))):
        time.sleep(0.01)
"""


def size_of_logs(home, job):
    return sum(path.stat().st_size for path in home.path.glob(f"hosts/*/logs/{job}-*/**/*") if path.is_file())


def test_streams_keep_their_order_and_times_and_a_silent_job_has_no_file(home):
    began, wanted = time.time(), "the first and longest\nsecond\nthird\nfourth\n"
    together = {"stderr": subprocess.STDOUT}

    assert home.hirsel("run", "-q", PYTHON, "-c", TAKING_TURNS, **together).stdout == wanted
    home.hirsel("run", "--output", "out", "--error", "err", PYTHON, "-c", TAKING_TURNS, umask=0o027)
    home.hirsel("run", "true")

    assert (home.folder / "err").read_text() == "the first and longest\nthird\n"
    assert (home.folder / "err").stat().st_mode & 0o777 == 0o640
    assert home.hirsel("logs", "1", **together).stdout == wanted and not list(
        home.path.glob("hosts/*/logs/3-*")
    )
    for job in ("1", "2"):
        stamped = home.hirsel("logs", job, "--timestamps", env={"TZ": "XXX-2"}, **together).stdout
        stamps, lines = zip(*(line.split(" ", 1) for line in stamped.splitlines(True)), strict=True)
        times = [datetime.fromisoformat(stamp).timestamp() for stamp in stamps]
        assert "".join(lines) == wanted and stamps[0].endswith("+02:00")
        assert [began, *times] == sorted([began, *times]) and times[-1] < time.time()
    with hirsel.connect(home.path, start=False) as pool:
        assert re.fullmatch(r"\S+ third\n", pool.job("1").logs("stderr", tail=1, timestamps=True))


def test_a_quoted_tilde_in_a_jobs_paths_is_the_home_folder(home, tmp_path):
    (own := tmp_path / "own").mkdir()
    paths = "--output", "~/logs/{job}.out", "--error=~/logs/{job}.err", "--checkpoint-dir=~/saves"

    home.hirsel("run", *paths, "printenv", "HIRSEL_CHECKPOINT_DIR", env={"HOME": str(own)})

    assert (own / "logs/1.out").read_text() == f"{own}/saves\n"
    assert (own / "logs/1.err").exists() and not (home.folder / "~").exists()


def test_checkpoints_that_a_release_saved_under_a_literal_tilde_are_still_found(home, tmp_path):
    (home.folder / "~/saves").mkdir(parents=True)
    words = "run", "--checkpoint-dir=~/saves", "printenv", "HIRSEL_CHECKPOINT_DIR"

    assert home.hirsel(*words, env={"HOME": str(tmp_path)}).stdout == f"{home.folder}/~/saves\n"


def test_the_names_of_descriptors_never_mean_the_keepers_own(home):
    both = "sh", "-c", "echo first-out; echo then-err >&2"

    joined = home.hirsel("run", "-q", "--error", "/dev/stdout", *both)
    apart = home.hirsel("run", "-q", "--output", "out", "--error", "/dev/stderr", *both)

    assert (joined.stdout, joined.stderr) == ("first-out\nthen-err\n", "")
    assert (apart.stdout, apart.stderr) == ("first-out\n", "then-err\n") and "then-err" not in home.log()
    assert "name a file" in home.hirsel("run", "--output", "/dev/fd/63", *both, status=126).stderr


def test_max_log_cuts_the_log_but_no_attached_run_and_no_file(home):
    home.configure('[node]\nmax_log = "64KiB"\n')
    count = 3_000_000
    wanted = subprocess.run(["seq", str(count)], capture_output=True, text=True).stdout

    with home.start("run", "sh", "-c", f"seq {count}; touch printed") as slow:
        eventually(lambda: list(home.path.glob("hosts/*/logs/1-*/long/*/limit-*")))
        home.hirsel("wait", home.submit("--cpus", "0.1", "seq", count))
        home.hirsel("wait", home.submit("--cpus", "0.1", "--output", "mine", "seq", count))
        assert not (home.folder / "printed").exists()
        assert slow.stdout.read() == wanted

    assert (home.folder / "mine").read_text() == wanted
    for job in ("1", "2"):
        start, end = re.split(
            r"hirsel: .* were dropped here, because the log passed max_log .*\n", home.logs(job)
        )
        # A read that just fills a segment can end within a line, and the notice then begins a new one.
        assert wanted.startswith(start[:-1]) and wanted.endswith(end) and min(len(start), len(end)) > 15_000
        assert size_of_logs(home, job) < 70_000

    with home.start("run", "seq", count) as leaving:
        eventually(lambda: list(home.path.glob("hosts/*/logs/4-*/long/*/limit-*")))
        leaving.kill()
    assert home.ended("4")["state"] == "succeeded"


def test_a_stalled_output_holds_up_only_its_own_rank(home):
    os.mkfifo(fifo := home.folder / "fifo")
    with open(os.open(fifo, os.O_RDWR), "rb") as reader:
        small = ("--cpus", "0.1", "--output", fifo)
        ended = home.submit(*small, "sh", "-c", "seq 100000; touch exited")
        eventually((home.folder / "exited").exists)
        assert home.hirsel("run", "--cpus", "0.1", "echo", "beside").stdout == "beside\n"
        assert home.show(ended)["state"] == "running"
        assert [reader.readline() for _ in range(100_000)][-1] == b"100000\n"
        assert home.ended(ended)["state"] == "succeeded"

        timed, cancelled = home.submit(*small, "--time", "1s", "yes"), home.submit(*small, "yes")
        keeper = psutil.Process(home.until(cancelled, "running")["ranks"][0]["pid"]).parent()
        assert "time limit" in home.ended(timed)["reason"]
        # A new rank would inherit it, and wait for its disk when closing it.
        assert str(fifo) not in [os.path.realpath(each) for each in os.scandir(f"/proc/{keeper.pid}/fd")]
        assert keeper.memory_info().rss < 100 * 2**20
        home.hirsel("cancel", cancelled)
        assert home.ended(cancelled)["state"] == "cancelled"

    failed = home.ended(home.submit("--output", "/dev/full", "yes"))
    assert failed["state"] == "failed" and "No space left" in failed["warnings"][0]


def test_checkpoints_are_pruned_only_once_no_job_resumes_from_them(home, gate):
    saving = "import hirsel.checkpoint as h\nwith h.Checkpointer({'x': 1}, every=1) as c: list(c.steps(2))"
    home.hirsel("run", PYTHON, "-c", saving)
    later = home.until(home.submit("--resume-from", "1", *gate.command), "running")["id"]
    (mine := home.path / "checkpoints/by-hand").mkdir()

    assert f"job {later} resumes from them" in home.hirsel("prune", "1", "--checkpoints", status=1).stderr
    assert home.json("prune", "--checkpoints")["checkpoint_folders"] == 0
    assert "only with its whole job" in home.refused("prune", home.submit("--array", "1", "true") + ".1")
    gate.open()
    home.hirsel("wait", later)

    assert home.json("prune", "--older-than", "0", "--checkpoints")["checkpoint_bytes"] > 0
    assert list(mine.parent.iterdir()) == [mine]
