import shlex

import pytest

from hirsel.model.jobs.program_names import program_name
from hirsel.model.jobs.spec import Batch, Command, Container


def name(line, cwd="/p", **fields):
    return program_name(
        Command(argv=tuple(x.encode() for x in shlex.split(line)), cwd=cwd.encode(), **fields)
    )


@pytest.mark.parametrize(
    "line",
    [
        "python train.py --lr {lr}",
        "/opt/venv/bin/python3.12 -u -W ignore ./train.py -m other -c config.py",
        "./train.py 3",
        "python /p/sub/../train.py",
        "uv run train.py",
        "uv run --with numpy --python 3.12 --frozen python train.py",
        "conda run -n torch --no-capture-output python train.py",
        "torchrun --standalone --nproc-per-node 2 train.py",
        "python -m torch.distributed.run --nproc_per_node=2 train.py",
        "accelerate launch --config_file conf/a.yaml train.py",
        "env A=1 B=x.py nice -n 5 timeout 2h python train.py",
        "srun -c 4 -m block python train.py",
        "apptainer exec --nv images/a.sif python train.py",
        "bash -lc 'source env.sh && conda activate x; export A=1; python train.py --lr 1 2>&1 | tee log'",
        "sh -c 'cd sub && SEED=1 python ../train.py \"a b\"'",
    ],
)
def test_what_only_starts_a_script_is_no_part_of_its_name(line):
    assert name(line) == "/p/train.py"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python -m pkg.train --lr 1", "pkg.train in /p"),
        ("uv run -m pkg.train", "pkg.train in /p"),
        ("torchrun --nproc-per-node 2 -m pkg.train a.py", "pkg.train in /p"),
        ("bash -e run.sh train.py", "/p/run.sh"),
        ("uv run --frozen fit config.py", "fit in /p"),
        ("vllm serve model", "vllm in /p"),
        ("./build/solver 12", "/p/build/solver"),
        ("sh -c 'python a.py && python b.py 1; python b.py 2'", "/p/a.py and /p/b.py"),
        ("python", "python in /p"),
    ],
)
def test_other_programs(line, expected):
    assert name(line) == expected


def test_a_batch_script_is_known_by_what_it_runs():
    script = b"""#!/bin/bash -l
#SBATCH --job-name=it's-%d
module load cuda
cd "$SLURM_SUBMIT_DIR"
if [ ! -d data ]; then cp -r /data/set%d data; fi
for seed in 1 2; do
    srun --ntasks 1 python -u \\
        train.py --seed $seed
done
"""
    assert {name(f"job{n}.sh", batch=Batch(script % (n, n))) for n in (1, 2)} == {"/p/train.py"}
    assert name("/p/fit.py", batch=Batch(b"#!/usr/bin/env python\nimport os")) == "/p/fit.py"


def test_programs_that_differ():
    names = [
        name("python train.py"),
        name("python train.py", cwd="/q"),
        name("python train.py", container=Container(b"host:5000/a:1")),
        name("python train.py", container=Container(b"host:5000/b:1")),
        name("python -c 'import a' 1"),
        name("python -c 'import b' 1"),
        *(name(f"python {'x' * 5000}{end}.py") for end in "ab"),
    ]
    assert len(set(names)) == len(names) and max(map(len, names)) < 500
    assert name("python train.py", container=Container(b"host:5000/a:2")) == names[2]
    assert name("python -c 'import a' 2") == names[4]
