"""The reporting commands on a real pool, for what is not compared with Slurm."""

import os
import pwd
import shlex

import pytest

from hirsel.model.batch.ids import numeric_id
from hirsel.slurm_commands.reports import accounting_fields, queue_fields, text
from hirsel.slurm_commands.sacct import Window
from rigs.batch import batch_pool
from rigs.pools import eventually, text_of

USER = pwd.getpwuid(os.geteuid()).pw_name
CONFIG = """
[pool]
max_time = "2d"
[node]
labels = { size = "big" }
[slurm]
partitions = { big = "size=big", none = "size=huge" }
"""


class Shell:
    """Gives commands in one test's folder."""

    def __init__(self, home, folder):
        self.home, self.folder = home, folder

    def __call__(self, command, **options):
        return self.home.execute(*shlex.split(command), cwd=self.folder, **options).stdout

    def refused(self, command):
        return self.home.execute(*shlex.split(command), status=1).stderr

    def sbatch(self, script, flags=""):
        return self(f"sbatch --parsable {flags}", input=f"#!/bin/bash\n{script}\n").strip()

    def until(self, command, output):
        eventually(lambda: self(command).split() == output.split())


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    nodes = {"n1": "--cpus 2 --mem 2GiB --simulate a100-80gb:2", "n2": "--cpus 2 --mem 2GiB"}
    with batch_pool(tmp_path_factory.mktemp("reports"), CONFIG, **nodes) as home:
        yield home


@pytest.fixture
def sh(pool, tmp_path):
    shell = Shell(pool, tmp_path)
    yield shell
    shell("scancel --me --signal KILL")
    shell.until("squeue -h", "")


def test_sacct_lists_jobs_and_steps_as_slurm_does(sh):
    failed = sh.sbatch("srun true; exit 3", "-J train -A root -w n1")
    cancelled = sh.sbatch("sleep 600", "-J wrap -A root")
    sh.until(f"squeue -h -t all -j {failed},{cancelled} -o%t", "F R")
    eventually(lambda: sh.home.show(cancelled)["live"])  # so that its RAM is known
    sh(f"scancel {cancelled}")
    sh.until("squeue -h", "")

    assert sh(f"sacct -j {failed} -j {cancelled}").splitlines() == [
        "JobID           JobName  Partition    Account  AllocCPUS      State ExitCode ",
        "------------ ---------- ---------- ---------- ---------- ---------- -------- ",
        f"{failed:12}      train        all       root          1     FAILED      3:0 ",
        f"{failed + '.batch':12}      batch                  root          1     FAILED      3:0 ",
        f"{failed + '.0':12}       true                  root          1  COMPLETED      0:0 ",
        f"{cancelled:12}       wrap        all       root          1 CANCELLED+      0:0 ",
        f"{cancelled + '.batch':12}      batch                  root          1  CANCELLED     0:15 ",
    ]
    by = f"CANCELLED by {os.geteuid()}"
    since = "--clusters all --starttime now-2days --endtime now"
    assert (
        sh(f"sacct -X --parsable2 --noheader --format=JobIdRaw,State {since} --name WRAP")
        == f"{cancelled}|{by}\n"
    )
    assert (
        sh(f"sacct -X --noheader --format=jobid,state%20 --job {cancelled},9999")
        == f"{cancelled:12} {by:>20} \n"
    )
    assert sh(f"sacct -j {failed} -n -X -o nodelist%-256") == f"{'n1':256} \n"
    assert sh(f"sacct -j {failed}.0 -npo jobid,ntasks,totalcpu --delimiter ,") == f"{failed}.0,1,,\n"
    assert sh(f"sacct -j {failed},{cancelled} -s f -XnPo jobid,derived") == f"{failed}|0:0\n"
    assert not sh(f"sacct -j {failed} -n -E now-1hour") and not sh("sacct -n -s failed")
    assert int(sh(f"sacct -j {cancelled}.batch -nPo maxrss --noconvert").strip().removesuffix("K")) > 100
    assert "invalid option" in sh.refused(f"sacct -nu {USER} -o Account%256 | tail -1")


def test_sacct_writes_a_killed_script_and_resources_as_slurm_does(sh):
    job = sh.sbatch("kill -9 $$", "--gres gpu:1 --mem 1G")

    sh.until(f"sacct -nPj {job} -o state,exitcode", "FAILED|0:9 CANCELLED|0:9")
    long = sh(f"sacct -XnPlj {job}").split("|")
    assert (len(long), long[23], long[40]) == (54, "FAILED", "cpu=1,gres/gpu=1,mem=1G,node=1")


def test_an_array_folds_its_waiting_elements_and_each_can_be_named(sh):
    job = sh.sbatch('[ "$SLURM_ARRAY_TASK_ID" = 0 ] || sleep 600', "--array 0-9%1")
    sh.until(f"squeue -h -j {job} -o '%i %t %r'", f"{job}_[2-9%1] PD JobArrayTaskLimit {job}_1 R None")
    sh(f"scontrol hold {job}_[3-4]")
    sh(f"scancel {numeric_id(int(job), 9)}")

    assert sorted(sh(f"sacct -XnP -o JobID,State,Reason -j {job}").splitlines()) == [
        f"{job}_0|COMPLETED|None",
        f"{job}_1|RUNNING|None",
        f"{job}_9|CANCELLED by {os.geteuid()}|None",
        f"{job}_[2,5-8%1]|PENDING|JobArrayTaskLimit",
        f"{job}_[3-4%1]|PENDING|JobHeldUser",
    ]
    assert sh(f"sacct -XnP -o JobIDRaw -j {job}_1,{job}_9").split() == [str(numeric_id(int(job), 1)), job]
    assert f"ArrayJobId={job} ArrayTaskId=1 " in sh(f"scontrol show job {numeric_id(int(job), 1)}")
    sh(f"scancel --state=PENDING {job}")
    assert sh(f"squeue -h -j {job} -o '%i %t'") == f"{job}_1 R\n"


def test_a_job_requeues_itself_and_can_be_requeued_held_once_it_has_ended(sh):
    script = (
        'echo "run ${SLURM_RESTART_COUNT:-0}"; [ "$SLURM_RESTART_COUNT" ] || scontrol requeue $SLURM_JOB_ID'
    )
    job = sh.sbatch(f"trap : TERM; {script}; echo $?", "-o out --open-mode append")
    state = f"squeue -h -t all -j {job} -O statecompact,reason,restartcnt"
    sh.until(state, "CD None 1")

    sh(f"scontrol requeuehold {job}")
    assert sh(state).split() == ["PD", "JobHeldUser", "2"]
    sh(f"scontrol release {job}")
    sh.until(state, "CD None 2")
    said = [line for line in (sh.folder / "out").read_text().splitlines() if "requeued by" not in line]
    assert said == ["run 0", "0", "run 1", "0", "run 2", "0"]


def test_what_a_job_waits_for_is_shown_and_can_be_replaced(sh):
    first, array = sh.sbatch("true", "-H"), sh.sbatch("true", "-H -a 0-1")
    job = sh.sbatch("true", f"-d afterok:{first},after:{array}_1+5")
    follower = sh.sbatch("true", f"-a 0-1 -d aftercorr:{array}")
    update, waits = f"scontrol update JobId={job} Dependency=", f"squeue -h -o %E -j {job}"
    assert sh(waits) == f"afterok:{first}(unfulfilled),after:{array}_1+5(unfulfilled)\n"
    assert sh(f"squeue -h -o %E -j {follower}") == f"aftercorr:{array}_*(unfulfilled)\n"
    assert "wait for itself" in sh.refused(f"scontrol update JobId={first} Dependency=afterany:{job}")

    sh(f"{update}afternotok:{array}_0?afterok:{array}_1")
    sh(f"scancel {first} {follower}")
    assert "could then never start" in sh.refused(f"{update}afterok:{first}")
    assert sh(waits) == f"afternotok:{array}_0(unfulfilled)?afterok:{array}_1(unfulfilled)\n"
    sh(f"{update}afterany:{array}")
    sh(f"scancel {array}_0")
    assert sh(waits) == f"afterany:{array}(unfulfilled)\n"
    assert sh("sacct -XnP -o JobID -s PENDING") == f"{array}_1\n{job}\n"
    sh(update)
    sh.until(f"sacct -XnP -o State -j {job}", "COMPLETED")


def test_a_signal_goes_to_the_steps_or_to_the_script_and_one_step_can_be_ended(sh):
    listen = "trap 'echo $0 >> heard' USR1; echo >> $0.ready; while :; do sleep 0.05; done"
    (sh.folder / "listen").write_text(listen)
    job = sh.sbatch('srun bash -c "$(cat listen)" step &\nexec bash -c "$(cat listen)" script')
    for name in ("step", "script"):
        eventually((sh.folder / f"{name}.ready").exists)

    for count, flags in enumerate(("", "--batch"), 1):
        sh(f"scancel {job} --signal SIGUSR1 {flags}")
        eventually(lambda: len(text_of(sh.folder / "heard").split()) == count)  # noqa: B023
    assert text_of(sh.folder / "heard").split() == ["step", "script"]
    assert f"StepId={job}.0 " in sh(f"scontrol show step {job}.0")
    sh(f"scancel {job}.0")
    sh.until(f"squeue -hs -j {job} -o%i", f"{job}.batch")


def test_a_time_limit_ends_a_job_as_timeout(sh):
    job = sh.sbatch("exec sleep 600", "-t 5")
    sh.until(f"squeue -h -j {job} -o%t", "R")
    sh(f"hirsel update {job} --time 0.1s")

    sh.until(f"sacct -nPj {job} -o state,exitcode", "TIMEOUT|0:0 CANCELLED|0:15")


def test_gpus_partitions_and_limits_are_shown_and_what_is_shown_can_be_asked_for(sh):
    gres = sh("sinfo -h -p big -o %G").strip()
    job = sh.sbatch("sleep 600", f"-p big --gres {gres} --mem 1G -C big")
    sh.until("squeue -h -p big -o '%i %N'", f"{job} n1")

    assert gres.startswith("gpu:a100") and "TRES=cpu=1,mem=1G,node=1,gres/gpu=2\n" in sh(
        f"scontrol show job {job}"
    )
    assert "AllocTRES=cpu=1,mem=1G,gres/gpu=2\n" in sh("scontrol show node n1")
    assert sh("sinfo -h -o '%P %l %D %t %f'").splitlines() == [
        "all* 2-00:00:00 1 mix big",
        "all* 2-00:00:00 1 idle (null)",
        "big 2-00:00:00 1 mix big",
        "none 2-00:00:00 0 n/a n/a",
    ]
    assert " Nodes=n[1-2]\n" in sh("scontrol show partition unmapped")
    waiting = sh.sbatch("true", "-H --gres gpu:2")
    assert "TRES=cpu=1,node=1,gres/gpu=2\n" in sh(f"scontrol show job {waiting}")
    assert "Job is pending execution" in sh.refused(f"scancel -s USR1 {waiting}")
    sh(f"scontrol update job {waiting} partition=big nice=5 StartTime=now+1hour ExcNodeList=n2")
    assert sh(f"squeue -h -j {waiting} -o '%P %y %x'") == "big 5 n2\n"
    assert sh.home.show(waiting)["request"]["on"] == ["size=big"]


def test_every_field_can_be_printed_for_every_kind_of_job(sh):
    ended = sh.sbatch("srun true", "-N2")
    sh(f"hirsel wait {ended}")
    plain = sh("hirsel submit -n 2 --gpu 1 sleep 600").strip()
    sh.sbatch("true", f"-a 1-7:2 -d afterany:{plain}")
    sh.until(f"squeue -h -j {plain} -O state,numtasks,tres-per-node,partition", "RUNNING 2 gres:gpu:2 all")

    for flags, fields in (("-t all", queue_fields.JOB_FIELDS), ("-s", queue_fields.STEP_FIELDS)):
        names = [field.spellings[-1] for field in fields if len(field.spellings[-1]) > 1]
        lines = sh(f"squeue {flags} -O {':@,'.join(names)}:@").splitlines()
        assert len(lines) > 1 and {line.count("@") for line in lines} == {len(names)}
    names = [field.name for field in accounting_fields.FIELDS]
    lines = sh(f"sacct -P --delimiter @ -T -o {','.join(names)}").splitlines()
    assert lines[0].split("@") == names and {line.count("@") for line in lines} == {len(names) - 1}
    assert sh("scontrol -o show job").count("\n") == len(sh("squeue -h -t all").splitlines())
    assert len(sh("sinfo -N -p all -o %all").splitlines()) == 3


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("squeue --json", "--json is not supported"),
        ("squeue -M other", "No cluster 'other'"),
        ("squeue -o %999999999999i", "characters wide"),
        ("squeue -j 1_[0-9999999]", "which is the limit"),
        ("sacct --duplicates", "--duplicates is not supported"),
        ("sacct -o JobID,Colour", 'Invalid field requested: "Colour"'),
        ("scancel --name=", "--name is empty"),
        ("scontrol show res", "use `hirsel reservations`"),
        ("sacctmgr add account lab", "add is not supported"),
        ("scontrol suspend 1", "suspend is not supported"),
        ("scontrol update JobId=1 NumNodes=2", "not supported: numnodes=2"),
        ("scontrol update NodeName=n1 State=DOWN", "State=down is not supported"),
        ("scontrol show node n9", "Node n9 not found"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(pool, command, words):
    assert words in Shell(pool, None).refused(command)


def test_before_a_pool_first_starts_it_has_no_jobs_and_is_not_started(home):
    assert home.hirsel("slurm", "sacct", "-X").stdout.count("\n") == 2
    assert not home.hirsel("slurm", "squeue", "-h").stdout and not home.processes()


def test_times_and_sizes_are_written_as_slurm_writes_them():
    assert [text.short_duration(x) for x in (3, 3599, 3600, 86400)] == [
        "0:03",
        "59:59",
        "1:00:00",
        "1-00:00:00",
    ]
    assert [text.size(x << 20) for x in (0, 1000, 1024, 1536, 2**20)] == ["0", "1000M", "1G", "1536M", "1T"]
    assert [text.cpu_time(x) for x in (None, 61.25, 3600)] == ["00:00:00", "01:01.250", "01:00:00"]


@pytest.mark.parametrize(
    ("start", "end", "states", "listed"),
    [
        (0, 5, (), False),
        (25, 26, (), True),
        (31, 2**31, (), False),
        (12, 15, ("PENDING",), True),
        (12, 15, ("RUNNING",), False),
        (25, 25, ("RUNNING",), True),
        (25, 26, ("FAILED",), False),
        (25, 35, ("FAILED",), True),
        (25, 35, ("COMPLETED",), False),
    ],
)
def test_sacct_lists_a_job_that_was_in_one_of_the_states_during_the_window(start, end, states, listed):
    assert Window(start, end, states).holds("FAILED", 10, 20, 30) == listed
