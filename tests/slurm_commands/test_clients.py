"""Programs that were written for Slurm, run unchanged with none of Slurm on the PATH."""

import importlib.util
import json
from pathlib import Path

import pytest

from rigs.batch import batch_pool, path_without_slurm
from rigs.lab import PORT
from rigs.needs import need
from rigs.pools import PYTHON, eventually

PROGRAMS = Path(__file__).with_name("programs")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    size = "--cpus 2 --mem 4GB"
    with batch_pool(tmp_path_factory.mktemp("clients"), n1=size, n2=size) as home:
        yield home


def test_submitit_runs_arrays_and_gangs_requeues_itself_and_sees_how_jobs_end(pool, tmp_path):
    seen = json.loads(pool.execute(PYTHON, PROGRAMS / "submitit_user.py", cwd=tmp_path).stdout)

    job = seen["counter id"]
    assert (seen["cluster"], seen["counter"]) == ("slurm", [5, "1", job])
    assert f"Requeued job {job}" in seen["counter log"] and "completed successfully" in seen["counter log"]
    assert [each[:2] for each in seen["array"]] == [[at, f"{int(job) + 1}_{at}"] for at in range(3)]
    assert seen["held"] == ["PENDING"] * 2
    assert [state.split()[0] for state in seen["states"]] == ["FAILED", "PENDING", "CANCELLED"]
    assert [(rank, size, sorted(hosts)) for *_, rank, size, hosts in seen["gang"]] == [
        (rank, 2, ["n1", "n2"]) for rank in range(2)
    ]


def test_dask_jobqueue_starts_a_worker_and_cancels_it(pool, tmp_path):
    in_worker, submitted = pool.execute(PYTHON, PROGRAMS / "dask_user.py", cwd=tmp_path).stdout.split()

    assert in_worker == submitted and pool.ended(submitted)["name"] == "dask-worker"


def test_lightning_saves_on_its_signal_requeues_itself_and_resumes(pool, tmp_path):
    need(importlib.util.find_spec("lightning"), "needs Lightning")
    script = "#!/bin/sh\n#SBATCH -t 30 --signal=SIGUSR1@1199 --open-mode=append -o out\n"
    script += f"srun python {PROGRAMS}/lightning_user.py\n"
    job = pool.execute("sbatch", "--parsable", input=script, cwd=tmp_path).stdout.strip()
    eventually(lambda: (tmp_path / "training").exists() or pool.show(job)["ended_at"], 150)

    # A shorter limit makes the signal due. The hold keeps the next attempt from starting under that limit.
    pool.execute("scontrol", "hold", job)
    pool.execute("scontrol", "update", f"JobId={job}", "TimeLimit=20")
    eventually(lambda: pool.show(job)["state"] != "running")
    pool.execute("scontrol", "update", f"JobId={job}", "TimeLimit=30")
    pool.execute("scontrol", "release", job)

    view, output = pool.ended(job), (tmp_path / "out").read_text()
    assert (view["state"], view["attempt"]) == ("succeeded", 2), output
    said = [f"SLURMEnvironment starts at step {step}" for step in (0, 3)]
    assert all(line in output for line in (*said, f"Requeued SLURM job: {job}", "done at step 8")), output


def test_a_hydra_multirun_and_a_snakemake_workflow_run_on_hosts_without_slurm(lab, tmp_path):
    env = {"PATH": path_without_slurm(tmp_path), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    a, b = lab.machine("a", env=env), lab.machine("b", env=env)
    for machine in (a, b):
        machine.prefix = ("env", "PATH=/usr/bin:/bin", *machine.prefix, "env", f"PATH={env['PATH']}")
    a.configure('[slurm]\npartitions = { far = "b" }\n')
    a.hirsel("slurm", "install", tmp_path / "bin")
    a.hirsel("up", "--listen", f"0.0.0.0:{PORT}", "--cpus", "2")
    b.hirsel("join", a.hirsel("invite").stdout.strip(), "--cpus", "2")

    sweep = ("--multirun", "hydra/launcher=submitit_slurm", "hydra.launcher.partition=far", "+rate=1,2")
    a.execute("python", PROGRAMS / "hydra_user.py", *sweep)
    assert [(a.folder / f"rate-{rate}").read_text() for rate in (1, 2)] == ["b 0", "b 1"]

    polling = ("--slurm-init-seconds-before-status-checks", "5", "--seconds-between-status-checks", "1")
    a.execute("snakemake", "-s", PROGRAMS / "Snakefile", "--executor", "slurm", "--jobs", "2", *polling)
    assert (a.folder / "all.txt").read_text() == "a 2\nb far\n"
    assert a.execute("sacct", "-XnP", "-S", "now-1hour", "-A", "lab", "-o", "partition").stdout == "far\n"
    assert [job["state"] for job in a.json("jobs", "--all")] == ["succeeded"] * 3
