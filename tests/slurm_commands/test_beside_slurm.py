"""The same commands are given to a real Slurm and to a pool with the same nodes, and must print the same."""

import re

from rigs.batch import batch_pool
from rigs.pools import eventually

SUBMISSIONS = """
echo '#!/bin/sh\nsrun -n1 sleep 600' > train.sh
sbatch -J train-a-long-name -w large -t 30 -n2 --gres=gpu:2 --mem=1G --comment hi -A lab train.sh
sbatch -J sweep -d afterok:1 --array 0-9%2 --mem=100 -t 5 --wrap true
sbatch -J next -w large --gres=gpu:1 --mem=100 -t 1-2:00 --wrap true
sbatch -J held -H --mem-per-cpu=100 -c2 -t 90 --wrap true
sbatch -J bad -w small --mem=100 -t 5 --wrap 'exit 3'
sbatch -J fixed -w small --no-requeue --mem=100 -t 5 --wrap 'sleep 600'
sbatch -J later --begin=now+1hour --mem=100 -t 5 --wrap true
"""
READY = "squeue -h -t all -j5,6 -o%t -Si; squeue -hs -j1 -o%i; squeue -h -j2,3,7 -Si -o%r"
SETTLED = "F R 1.0 1.batch Dependency Resources BeginTime"
COMMANDS = r"""
squeue -Si -j1,2,3,4,6,7
squeue -j1,2,3,4
squeue -l -Si
squeue -h -t all -j5
squeue -r -j2 -o'%i %F %K'
squeue -j5
squeue -j 2_3
squeue -j 2_77
squeue -j99
squeue -j98,99
squeue -j x
squeue -t bad
squeue stray >/dev/null
squeue --bad
squeue -n TRAIN-a-long-name,held -Si -h
squeue -u root -p all -A lab -w large -t R
squeue --me -t pd -S-i -o%i
squeue -p nope
squeue -w nope
squeue -u nobody
squeue -j1,2,4,5 -t all -Si -o '%a|%A|%b|%B|%C|%D|%E|%f|%F|%g|%G|%i|%j|%k|%K|%l'
squeue -j1,2,4,5 -t all -Si -o '%m|%n|%N|%P|%r|%R|%t|%T|%u|%U|%v|%V|%x|%y|%Z'
squeue -j1 -o 'a%5jb%.5ic%-7i|%%|%.i|%0j|%!| %o %S %e %L'
squeue -j1 -O 'jobid,name:5,username:.8,state:|,partition:.6x,NumTasks,cpus-per-task,stdout:0,bad'
squeue -j1,5 -t all -Si -O 'exit_code,restartcnt,requeue,batchflag,tres-per-node'
squeue -s -j1
squeue -s 1.0 -o '%i|%j|%A|%N|%P|%u|%U'
squeue --noheader -o '%i %t' -t all -p all -u root -Si
squeue --noheader --format='%i %t' --job 1,4
squeue '--format=%i|%T' --states=all --noheader --name bad
sinfo
sinfo -N
sinfo -l
sinfo -Nl
sinfo -s
sinfo -o %P
sinfo -n nope
sinfo -n large
sinfo -t idle
sinfo -t bad
sinfo -o '%a|%A|%c|%C|%D|%E|%F|%l|%L|%m|%N|%P|%R|%t|%T|%z'
sinfo -e -o '%P %c %m %N' -S-m
sinfo -h -o '%20n %.10C'
sinfo -N -O nodelist,cpusstate,allocmem,memory,statelong:.12,partitionname:|
scontrol show job 1
scontrol -d show job 1 | grep -Eo '(JOB_)?GRES=\S*| Mem=\S*'
scontrol -o show job 5
scontrol show jobid=4
scontrol show job 99
scontrol show partition
scontrol show hostnames 'a[01-03,7],b[1-2]c[3-4]'
SLURM_NODELIST='n[8-10]' scontrol show hostname
scontrol show hostlist a1,a2,a3,b,a5,a09,a10
scontrol show hostlistsorted b,a2,a1
scontrol show node large | grep -Eo '(NodeName|CPUAlloc|CPUTot|RealMemory|AllocMem|State|Partitions)=\S*'
scontrol show config | grep MinJobAge
scontrol bad
scontrol hold
scontrol requeue 4
scontrol requeue 6
scontrol requeue 99
scontrol hold 5
scontrol release 99
scontrol update jobid=3 bad=1
scontrol update jobid=3 timelimit=2h
scontrol update jobid=5 timelimit=4
scontrol update JobId=3 TimeLimit=+10 JobName=renamed Comment=why
scontrol update jobid=2 ArrayTaskThrottle=3
scontrol uhold 3
squeue -j2,3 -Si -o '%i %j %k %l'
squeue -j3 -o%r
scancel
scancel 99
scancel x
scancel -s BAD 1
scancel -s USR1 99
scancel '2_[1-2]' 2_4,2_5
scancel -t PD 1
scancel -n held
scancel -n nope 3
scancel 4
squeue -Si -o '%i %t'
scancel -u root -t pending
squeue -Si -o '%i %t'
scontrol update nodename=spare state=drain reason=fan
sinfo -o '%T %E %N'
sinfo -R -o '%E %N'
scontrol update nodename=spare state=resume
"""
UNLIKE = (
    (r"\d{4}-\d\d-\d\dT[\d:]{8}|\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}", "DATE"),
    (r"\b([0-4]|2\d|30):\d\d\b(?!:)|RunTime=\S+", "TIME"),
    (r"(Priority|LastSchedEval|Scheduler|Sid|Eligible\w+|Accrue\w+)=\S+", r"\1"),
    (r",billing=\d+|,gres/gpu=\d+", ""),  # which depend on Slurm's accounting
    (r"(?m)^ +\n| +$(?=\n\n|\n\[)", ""),
)


def transcript(home):
    """Give every command, and return its output and its exit status."""
    home.execute("sh", "-ec", SUBMISSIONS)
    eventually(lambda: home.execute("sh", "-c", READY).stdout.split() == SETTLED.split())
    commands = COMMANDS.strip().splitlines()
    text = home.execute("sh", "-c", "".join(f'{each}\necho "[$?]"\n' for each in commands)).stdout
    home.execute("scancel", "--user", "root")
    text = text.replace(str(home.folder), "DIR")
    for pattern, same in UNLIKE:
        text = re.sub(pattern, same, text)
    return dict(enumerate(zip(commands, re.findall(r"(?ms).*?^\[\d+\]\n", text), strict=True)))


def test_the_reporting_commands_print_what_slurms_do_and_exit_alike(slurm, new_home, tmp_path):
    nodes = {
        "large": "--cpus 4 --mem 4000MiB --simulate t4:2",
        "small": "--cpus 2 --mem 2000MiB",
        "spare": "--cpus 2 --mem 1000MiB",
    }
    theirs = transcript(new_home(prefix=slurm.login.prefix, env=slurm.env))
    with batch_pool(tmp_path / "pool", **nodes) as home:
        ours = transcript(home)

    unlike = [
        f"$ {ours[at][0]}\n{ours[at][1]}Slurm:\n{theirs[at][1]}" for at in ours if ours[at] != theirs[at]
    ]
    assert not unlike, "\n".join(unlike)
