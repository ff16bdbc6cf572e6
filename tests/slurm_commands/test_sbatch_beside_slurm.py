"""The same scripts on a real Slurm and on a pool with the same nodes, compared."""

import re

from hirsel.slurm_commands import salloc, sbatch
from rigs.pools import eventually

BODY = """
echo "$# $1 ${0##*/} ${KEPT-} $(pwd | sed "s|$SLURM_SUBMIT_DIR|.|")"
env | grep -E '^SLURMD?_' | sort
"""
SCRIPTS = [
    "#SBATCH -N2 -n3 -w small,spare -m cyclic",  # first, since its layout depends on which CPUs are free
    "#SBATCH -w small",
    "#SBATCH -N2 -w small,large --mem=100",
    "#SBATCH --nodes 2 --tasks-per-node=2 -c1 -w large,spare --gres=gpu:2 --mem=512mb -t 5:30",
    "#SBATCH -n2 -w large --gpus-per-task=1 --mem-per-cpu=100 -A lab --export=ALL,KEPT=b",
    "#SBATCH -N2 -n1 -x small,spare -G1 --cpus-per-gpu=2 --mem-per-gpu=100 -D sub",
    "#SBATCH -n8",
    "#SBATCH -N2 --gpus-per-task=2 -a [1,3,5]%2 --begin=2020-01-01 --wait-all-nodes=1",
    "#SBATCH -w large --exclusive --mem=0",
    "#SBATCH -w small -a 2-6:2%1 -o %x.%3a.%u.%N.%n.%t.%%.out -e none",
    "#SBATCH -w small -J 'a b'#c -c4\n#SBATCH --part all -o ~$X\"%x\".out\n\n# note\n"
    "#SBATCH -c2\n #SBATCH -c3\nx=1\n#SBATCH -c4",
    "#SBATCH -w small -J one\n##SBATCH -c2\n#sbatch -c2\n#SBATCH -J two -o %a.%s.out --mail-type=START,END",
    "#PBS -N old\n#PBS -o pbs.out\n#SBATCH -w small",
    "#SBATCH -w small --gres=gpu:0 --export=NONE",
]
REFUSED = [
    *(
        "--time = 5",
        "stray",
        "--no-such",
        "--par",
        "-t 2h",
        "--mem=1.5G",
        "--mem=1 --mem-per-cpu=1",
        "-C knl",
    ),
    *("--gres=gpu:3", "--gpus-per-task=1", "--mail-type=START", "-a 3-1", "-N0x", "-c0x", "-w gone", "-J 'a"),
    *("--signal=NOPE", "--open-mode=x", "-d nope:1", "--begin=never", "-G1 -c1 --cpus-per-gpu=1"),
]
ONLY_SLURMS = {"CONF", "TASK_PID", "WORKING_CLUSTER", "GET_USER_ENV"}
OF_ONE_RUN = {"JOB_ID", "JOBID", "ARRAY_JOB_ID", "CLUSTER_NAME", "SUBMIT_DIR", "SUBMIT_HOST"}


def seen_in(folder):
    """Each file that a job wrote, without what differs from one run to the next."""
    files = {}
    for path in folder.rglob("*.out"):
        first, *lines = path.read_text().splitlines()
        found = dict(line.removeprefix("SLURM_").split("=", 1) for line in lines)
        found = {
            name: name in OF_ONE_RUN or value for name, value in found.items() if name not in ONLY_SLURMS
        }
        if found.get("MEM_PER_CPU") == "250":  # the rig's default
            del found["MEM_PER_CPU"]
        files[re.sub(r"slurm-\d+", "slurm-ID", str(path.relative_to(folder)))] = found | {"": first}
    return files


def test_scripts_see_and_print_the_same_and_the_same_are_refused(slurm, new_home, tmp_path):
    real = new_home("real", prefix=slurm.login.prefix, env=slurm.env | {"CUDA_VISIBLE_DEVICES": None})
    ours = new_home("ours")
    ours.hirsel("slurm", "install", tmp_path / "bin")
    ours.env["PATH"] = f"{tmp_path / 'bin'}:{ours.env['PATH']}"
    ours.hirsel("up", "--listen", "127.0.0.1:0", "--name", "small", "--cpus", "2", "--mem", "2000MB")
    for name, cpus, model in (("large", 4, "a100-80gb"), ("spare", 2, "t4")):
        size = ("--cpus", cpus, "--mem", f"{4000 if name == 'large' else 1000}MB", "--simulate", f"{model}:2")
        new_home(name).hirsel("join", ours.hirsel("invite").stdout.split()[-1], "--name", name, *size)

    def run(user, number, header, **options):
        (folder := user.folder / str(number) / "sub").mkdir(parents=True)
        (folder.parent / "job.sh").write_text(f"#!/bin/sh\n{header}{BODY}")
        return user.execute("sbatch", "job.sh", "-x y", cwd=folder.parent, env={"KEPT": "a"}, **options)

    for number, header in enumerate(SCRIPTS):
        for user in (real, ours):
            assert re.fullmatch(r"Submitted batch job \d+\n", run(user, number, header).stdout)
    for number, flags in enumerate(REFUSED, 100):
        theirs, mine = (run(user, number, f"#SBATCH {flags}", status=None) for user in (real, ours))
        assert mine.returncode == theirs.returncode != 0 and not mine.stdout, (flags, mine.stderr)
    ours.hirsel("wait", "--all")
    eventually(lambda: not slurm.run("squeue", "--noheader"))
    for number, header in enumerate(SCRIPTS):
        assert seen_in(ours.folder / str(number)) == seen_in(real.folder / str(number)) != {}, header

    for command, known in (("sbatch", sbatch.FLAGS), ("salloc", salloc.FLAGS)):
        listed = set(re.findall(r"^ +(?:-\w,? +)?--([a-z-]+)", slurm.run(command, "--help"), re.MULTILINE))
        assert len(listed) > 60 and listed - known.long.keys() == {"version"}
