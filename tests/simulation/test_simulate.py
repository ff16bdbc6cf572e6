"""`hirsel simulate`, through the real command."""

import csv
import json
import os
import subprocess
import sys
from collections import Counter

import pytest

NODES = "sn,cpu_milli,memory_mib,gpu,model\na,16000,65536,2,T4\nb,32000,65536,4,A10\n"
JOBS = """name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time
pair,4000,1024,2,1000,,0,100
half,2000,1024,1,500,T4,10,30
cpu,1000,1024,0,0,,20,50
huge,1000,1024,1,100,H100,30,40
"""
SHARES = {"pair": 1000, "half": 500, "cpu": 0, "huge": 100}


@pytest.fixture
def simulate(tmp_path):
    (tmp_path / "nodes.csv").write_text(NODES)
    (tmp_path / "jobs.csv").write_text(JOBS)

    def run(*words, **options):
        command = [sys.executable, "-m", "hirsel", "simulate", "--nodes", "nodes.csv", "--jobs", "jobs.csv"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        return subprocess.run([*command, *words], cwd=tmp_path, text=True, **options)

    return run


def test_the_placements_add_up_to_the_result(simulate, tmp_path):
    words = "--seeds", "3", "--fill", "200", "--placements", "out.csv", "--json"
    done = simulate(*words)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    held = Counter()
    for row in rows:
        for card in row["cards"].split():
            held[row["seed"], row["node"], card] += SHARES[row["job"]]

    assert (done.returncode, done.stderr) == (0, "")
    assert list(rows[0]) == ["seed", "job", "node", "cards"]
    assert max(held.values()) == 1000
    assert {row["node"] for row in rows if row["job"] == "huge"} == {""}
    assert {row["node"] for row in rows if row["job"] == "half"} <= {"a", ""}
    assert json.loads(done.stdout)["allocation_percent"] == pytest.approx(held.total() / 3 / 60)
    assert simulate(*words).stdout == done.stdout


def test_a_timed_job_waits_until_there_is_room(simulate):
    result = json.loads(simulate("--timed", "--first-nodes", "1", "--json").stdout)

    assert (result["jobs"], result["dropped"]) == (4, 1)
    assert result["wait_seconds"] == {"mean": 30, "median": 0, "longest": 90}
    assert result["allocation_percent"] == pytest.approx((100 * 100 + 25 * 20) / 120)


def test_a_terminal_shows_progress(simulate):
    ours, theirs = os.openpty()
    with open(ours, "rb", buffering=0) as terminal, open(theirs, "wb") as stderr:
        done = simulate(stderr=stderr)

        assert b"seed 1 of 1: 1 of " in terminal.read(4096)
    assert "GPU allocated" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--timed", "--seeds", "2"], "takes no --fill or --seeds"),
        (["--limit-factor", "2"], "needs --timed"),
        (["--timed", "--limit-factor", "0.5"], "at least 1"),
        (["--fill", "nan"], "--fill"),
        (["--placements", "jobs.csv"], "would overwrite the trace"),
        (["--placements", "missing/out.csv"], "cannot write"),
        (["--plot", "out.txt"], "must end in"),
    ],
)
def test_a_wrong_call_says_why(simulate, words, message):
    done = simulate(*words)

    assert done.returncode == 2
    assert message in done.stderr


def test_a_trace_with_no_gpu_job_cannot_fill(simulate, tmp_path):
    (tmp_path / "jobs.csv").write_text("name,cpu_milli,memory_mib,num_gpu,gpu_milli\ncpu,1,1,0,0\n")

    assert "none of the jobs asks for a GPU" in simulate().stderr


def test_a_plot_without_matplotlib_names_the_install_command(simulate, tmp_path):
    (tmp_path / "matplotlib.py").write_text("raise ImportError")

    assert "-m pip install '" in simulate("--plot", "out.png").stderr


@pytest.mark.parametrize("words", [[], ["--timed"]])
def test_a_plot_is_drawn(simulate, tmp_path, words):
    pytest.importorskip("matplotlib", reason="needs the `plot` extra")

    assert simulate("--plot", "out.png", *words).returncode == 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
