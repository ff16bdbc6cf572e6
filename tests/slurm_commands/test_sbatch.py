"""`sbatch` and `salloc` on a real pool of two nodes, as `hirsel slurm install` writes them."""

import os
import signal
import subprocess

import pytest

from hirsel.model.batch.ids import numeric_id
from hirsel.model.batch.programs import COMMANDS_FOLDER
from hirsel.slurm_commands import COMMANDS
from rigs.batch import batch_pool
from rigs.mailboxes import mail_server
from rigs.pools import Gate, alive, eventually, text_of


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    config, size = '[slurm]\npartitions = { small = "n2" }\n', "--cpus 4 --mem 4GB"
    with batch_pool(
        tmp_path_factory.mktemp("batch"), config, n1=f"{size} --simulate a100-80gb:2", n2=size
    ) as pool:
        yield pool


@pytest.fixture
def sbatch(pool, tmp_path):
    """Submits a script from the test's own folder, and returns the job's id."""

    def submit(text, *flags, arguments=(), **options):
        (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{text}\n")
        words = ("sbatch", "--parsable", *flags, "job.sh", *arguments)
        return pool.execute(*words, cwd=tmp_path, **options).stdout.strip()

    return submit


def variables_in(path):
    return dict(line.split("=", 1) for line in path.read_text().splitlines() if "=" in line)


def test_the_script_is_copied_and_runs_once_on_the_first_of_its_nodes(pool, sbatch, tmp_path):
    job = sbatch(
        '#SBATCH -N2 --ntasks-per-node=2 -c2 --mem=1G -H\necho "ZERO=$0"; echo "ONE=$1"; env',
        arguments=["-n {index}"],
    )
    (tmp_path / "job.sh").write_text("#!/bin/sh\nexit 9\n")
    assert pool.show(job)["held"]
    pool.hirsel("resume", job)
    view = pool.ended(job)
    assert (view["state"], view["name"]) == ("succeeded", "job.sh")
    assert [(rank["cpus"], rank["memory_bytes"]) for rank in view["ranks"]] == [(4, 2**30)] * 2
    assert view["annotations"]["slurm.script"] == str(tmp_path / "job.sh")
    output = tmp_path / f"slurm-{job}.out"
    seen = variables_in(output)
    assert output.read_text().count("ZERO=") == 1 and seen["ZERO"].endswith("/slurm_script")
    assert (seen["ONE"], seen["SLURMD_NODENAME"], seen["SLURM_JOB_ID"]) == ("-n {index}", "n1", job)
    assert seen["SLURM_JOB_NODELIST"] == "n[1-2]"
    assert not seen.keys() & {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "SLURM_RESTART_COUNT"}
    assert f"SLURM_JOB_ID={job}\n" in pool.logs(job, "--rank", "0")


def test_a_job_on_two_nodes_ends_as_its_script_does_and_only_the_script_is_signalled(pool, sbatch, tmp_path):
    job = sbatch("trap 'exit 7' USR1; echo ready; while :; do sleep 0.05; done", "-N2", "-o", "out")
    holder = pool.until(job, "running")["ranks"][1]["pid"]
    text_of(tmp_path / "out")
    pool.hirsel("signal", job, "USR1")
    view = pool.ended(job)
    assert (view["state"], view["exit_code"], view["attempt"], alive(holder)) == ("failed", 7, 1, False)


def test_an_arrays_elements_have_their_own_ids_and_files_and_wait_gives_the_worst_status(sbatch, tmp_path):
    text = "#SBATCH -a 1-5:2%2 -o logs/%x.%2a -e logs/%j.err -J sweep\nenv; echo bad >&2"
    text += "; exit $SLURM_ARRAY_TASK_ID"
    job = sbatch(text, "--wait", status=5)
    seen, own = variables_in(tmp_path / "logs/sweep.03"), numeric_id(int(job), 3)
    named = {name: seen[f"SLURM_ARRAY_TASK_{name}"] for name in ("ID", "COUNT", "MIN", "MAX", "STEP")}
    assert named == {"ID": "3", "COUNT": "3", "MIN": "1", "MAX": "5", "STEP": "2"}
    assert (seen["SLURM_ARRAY_JOB_ID"], seen["SLURM_JOB_ID"]) == (job, str(own))
    assert (tmp_path / f"logs/{own}.err").read_text() == "bad\n"


def test_a_file_is_emptied_by_a_new_job_and_kept_by_a_later_attempt(pool, sbatch, tmp_path):
    (tmp_path / "out").write_text("old\n")
    (tmp_path / "in").write_text("read")
    job = sbatch('echo "$(cat) ${SLURM_RESTART_COUNT-first}"', "-W", "-o", "out", "-i", "in")
    pool.hirsel("retry", job)
    pool.ended(job)
    pool.execute(
        "sbatch", "-W", "-oout", "--open-mode=append", input="#!/bin/sh\necho $SLURM_JOB_NAME", cwd=tmp_path
    )
    assert (tmp_path / "out").read_text() == "read first\nread 1\nsbatch\n"


def test_dependencies(pool, sbatch, tmp_path):
    gate = Gate(tmp_path / "gate")
    first = sbatch(f"{gate.shell}; exit 1", "-J", "chain")
    kinds = [f"afterok:{first}", f"afternotok:{first}", "singleton"]
    ok, not_ok, single = (
        sbatch("true", "-d", kind, "-J", kind.replace("singleton", "chain")) for kind in kinds
    )
    never = sbatch("true", "-d", f"afternotok:{not_ok},afterok:999999")
    assert pool.show(single)["request"]["after_any"] == [first]
    gate.open()
    states = [pool.ended(job)["state"] for job in (ok, not_ok, single, never)]
    assert states == ["cancelled", "succeeded", "succeeded", "cancelled"]


def test_dependencies_on_elements_on_a_start_and_on_one_of_several(pool, sbatch, tmp_path):
    gate = Gate(tmp_path / "gate")
    first = sbatch(f"case $SLURM_ARRAY_TASK_ID in 2) exit 1;; 3) {gate.shell};; esac", "-a", "1-3")
    second = sbatch("true", "-a", "1-3", "-d", f"aftercorr:{first}")
    kinds = f"afterok:{first}_1", f"after:{first}", f"afterok:{first}?afternotok:{first}_2"
    early = [sbatch("true", "-d", kind) for kind in kinds]
    last = sbatch("true", "-d", f"afterok:{numeric_id(int(first), 3)}")
    states = [pool.ended(job)["state"] for job in (*early, f"{second}.1", f"{second}.2")]
    assert states == ["succeeded"] * 4 + ["cancelled"]
    assert {pool.show(job)["reason"] for job in (last, second)} == {f"waits for job {first}.3 to succeed"}
    gate.open()
    assert [pool.ended(job)["state"] for job in (last, f"{second}.3")] == ["succeeded"] * 2


@pytest.mark.parametrize("shell", ["/bin/bash -l", "/usr/bin/env -S bash --login -e", "/bin/sh -el"])
def test_a_login_shell_keeps_our_commands_whatever_its_profile_does_to_the_path(pool, tmp_path, shell):
    (tmp_path / ".profile").write_text("PATH=/usr/bin:/bin\nmodule() { echo loaded; }\n")
    text = 'module; command -v srun; echo "${0##*/} $# $1 $TMPDIR $(($$ - SLURM_TASK_PID))"; exit 3'
    (tmp_path / "job.sh").write_text(f"#!{shell}\n{text}\n")
    env = {"HOME": str(tmp_path), "TMPDIR": None, "SLURM_TASK_PID": "1"}
    pool.execute("sbatch", "-W", "-o", "out", "job.sh", "a b", cwd=tmp_path, env=env, status=3)
    lines = (tmp_path / "out").read_text().splitlines()
    assert lines[-3:] == ["loaded", f"{COMMANDS_FOLDER}/srun", "slurm_script 1 a b /tmp 0"]


def test_exported_functions_reach_the_script_and_its_steps_and_an_update_reaches_its_variables(
    pool, sbatch, tmp_path
):
    env = {"BASH_FUNC_module%%": '() { echo "$@"; }', "HOSTNAME": "login"}
    text = 'module $HOSTNAME $SLURM_JOB_NAME $SLURM_MEM_PER_NODE; srun bash -c "module step"'
    job = sbatch(text, "-H", "--mem=100", "-o", "out", env=env)
    pool.hirsel("update", job, "--name", "new", "--mem", "1GiB")
    pool.hirsel("resume", job)
    pool.ended(job)
    assert (tmp_path / "out").read_text() == f"{os.uname().nodename} new 1024\nstep\n"


def test_mail_reaches_the_address_of_the_script(pool, sbatch, tmp_path):
    (tmp_path / "hirsel").mkdir()
    with mail_server() as (url, mails):
        config = f'[slurm]\nmail = "{url.replace("ada@example.org", "{address}")}"\n'
        (tmp_path / "hirsel/config.toml").write_text(config)
        flags = "--mail-type=FAIL", "--mail-user=bo+runs@example.org"
        job = sbatch("false", *flags, env={"XDG_CONFIG_HOME": str(tmp_path)})
        (mail,) = eventually(lambda: mails)
    assert (mail["To"], mail["Subject"]) == ("bo+runs@example.org", f"Hirsel job {job} (job.sh) failed")


def test_a_missing_folder_is_answered_with_sbatchs_own_flags(pool, sbatch):
    reason = pool.ended(sbatch("true", "-D", "gone"))["reason"]
    assert "--chdir" in reason and "--snapshot" not in reason


def test_gpus_by_model_and_by_size_and_a_partition(pool, sbatch, tmp_path):
    whole = pool.ended(sbatch("echo $SLURM_GPUS_ON_NODE $SLURM_JOB_GPUS", "--gres=gpu:a100:2", "-o", "out"))
    assert [gpu["kind"] for gpu in whole["ranks"][0]["gpus"]] == ["whole"] * 2
    assert text_of(tmp_path / "out") == "2 0,1"
    shares = pool.ended(sbatch("true", "--gres=gpu:10GB:2"))
    assert [gpu["memory_bytes"] for gpu in shares["ranks"][0]["gpus"]] == [10 * 2**30] * 2
    assert pool.ended(sbatch("./train", "--gres=gpu:auto:1"))["auto_share"]["program"].endswith("/train")
    pool.hirsel("offering", "add", "slice", "--gpu", "5GB")
    assert len(pool.ended(sbatch("true", "-G", "slice:2", "-N1"))["ranks"][0]["gpus"]) == 2
    assert pool.ended(sbatch("true", env={"SBATCH_PARTITION": "small"}))["ranks"][0]["node"] == "n2"
    refused = pool.execute("sbatch", "--gres=gpu:3", "--wrap=true", status=1).stderr
    assert refused.startswith("sbatch: error: Batch job submission failed: ")


def test_a_step_that_runs_out_of_an_auto_share_is_noticed_in_a_file_of_its_own(pool, sbatch, tmp_path):
    once = "[ -e $0.ran ] || { touch $0.ran; echo CUDA out of memory >&2; exit 1; }"
    for name in "abc":
        (tmp_path / f"{name}.sh").write_text(once)
    for step in ("-o opened-by-srun sh a.sh", "-o opened-on-the-node-%t sh b.sh"):
        done = pool.ended(sbatch(f"srun {step}", "--gres=gpu:auto:1"))
        assert done["state"] == "succeeded" and "out of GPU memory" in done["attempts"][0]["reason"]
    hidden = pool.ended(sbatch("sh c.sh; echo done", "--gres=gpu:auto:1"))
    assert hidden["attempt"] == 1 and "printed that GPU memory ran out" in hidden["warnings"][0]


def test_export_none_leaves_the_environment_behind_and_the_job_still_reaches_its_pool(pool, sbatch, tmp_path):
    inner = "sbatch -Q -W -o inner --wrap 'echo $SLURM_JOB_NAME ${SLURM_CPUS_PER_TASK-one}'"
    sbatch(f'echo "$A|$B|$C"; {inner}', "-W", "-c2", "-oout", "--export=B,C=3", env={"A": "1", "B": "2"})
    assert (text_of(tmp_path / "out"), text_of(tmp_path / "inner")) == ("|2|3", "wrap one")


def test_a_plain_job_submitted_from_a_batch_job_is_in_no_allocation(pool, sbatch, tmp_path):
    sbatch("hirsel run -q sh -c 'echo ${SLURM_JOB_ID-none}'", "-W", "-oout")
    assert text_of(tmp_path / "out") == "none"


def test_salloc_runs_its_command_here_and_the_job_ends_with_its_status(pool):
    shell = "echo $SLURM_JOB_ID $SLURM_NNODES $SLURM_TASKS_PER_NODE ${HIRSEL_NODE-here}; exit 3"
    done = pool.execute("salloc", "-n7", "sh", "-c", shell, status=3)
    job, *rest = done.stdout.split()
    assert rest == ["2", "4,3", "here"]
    assert done.stderr.endswith(f"Granted job allocation {job}\nsalloc: Relinquishing job allocation {job}\n")
    assert (pool.show(job)["state"], pool.show(job)["exit_code"]) == ("failed", 3)


def test_an_allocation_ends_when_salloc_is_killed_and_a_busy_pool_refuses_immediate(pool):
    with pool.start("slurm", "salloc", "-N2", "-c4", "cat", stdin=subprocess.PIPE) as salloc:
        job = next(line for line in salloc.stderr if "Granted" in line).split()[-1]
        assert "nodes are busy" in pool.execute("salloc", "-I", "true", status=1).stderr
        salloc.send_signal(signal.SIGKILL)
    eventually(lambda: pool.show(job)["state"] == "cancelled")


def test_install_replaces_only_its_own_files(home, tmp_path):
    folder = tmp_path / "a b"
    assert "export PATH=" in home.hirsel("slurm", "install", folder).stderr
    assert home.json("slurm", "install", folder)["commands"] == [str(folder / name) for name in COMMANDS]
    assert home.execute(folder / "sbatch", "--version").stdout.startswith("slurm ")
    (folder / "srun").write_text("mine")
    assert "is not Hirsel's" in home.refused("slurm", "install", folder)
    assert (folder / "srun").read_text() == "mine"


def test_a_timed_signal_with_b_reaches_the_script_alone(pool, sbatch, tmp_path):
    text = "trap 'exit 0' USR1; echo ready; while :; do sleep 0.05; done"
    job = sbatch(text, "-N2", "-oout", "-t10", "--signal=B:USR1@120")
    text_of(tmp_path / "out")
    pool.hirsel("update", job, "--time", "121s")
    assert pool.ended(job)["state"] == "succeeded"


def test_in_a_shared_pool_the_script_runs_as_its_user_and_others_do_not_see_its_paths(team):
    team.start()
    team.join("b")
    alice, bob = team.user("alice"), team.user("bob")
    inner = "sbatch -Q -W -o inner --wrap 'id -un'"
    alice.hirsel(
        "slurm", "sbatch", "-W", "-N2", "-oout", "--wrap", f"echo $SLURM_JOB_USER $SLURM_NODELIST; {inner}"
    )
    assert [text_of(alice.folder / name) for name in ("out", "inner")] == ["alice a,b", "alice"]
    assert "annotations" in alice.show("1") and "annotations" not in bob.show("1")


def test_the_output_of_a_job_that_is_stopped_ends_with_why(pool, sbatch, tmp_path):
    job = sbatch("echo ready; exec sleep 600", "-oout", "-w", "n2")
    text_of(tmp_path / "out")
    pool.hirsel("cancel", job)
    pool.ended(job)
    assert (
        (tmp_path / "out").read_text().startswith(f"ready\nhirsel: error: *** JOB {job} ON n2 CANCELLED AT ")
    )


def test_srun_follows_the_jobs_uneven_layout_and_its_distribution(sbatch, tmp_path):
    sbatch("srun sh -c 'echo $SLURM_PROCID:$SLURM_NODEID' | sort | xargs", "-W", "-oout", "-n5", "-mcyclic")
    assert text_of(tmp_path / "out") == "0:0 1:1 2:0 3:1 4:0"


def test_a_timed_signal_without_b_reaches_the_steps_on_every_node_and_not_the_script(pool, sbatch, tmp_path):
    task = "trap 'echo task; exit' WINCH; echo ready; while :; do sleep 0.05; done"
    text = f'trap "echo script" WINCH; srun sh -c "{task}"'
    job = sbatch(text, "-N2", "-oout", "-t10", "--signal=WINCH@120")
    eventually(lambda: text_of(tmp_path / "out").count("ready") == 2)
    pool.hirsel("update", job, "--time", "121s")
    assert pool.ended(job)["state"] == "succeeded"
    assert text_of(tmp_path / "out").split() == ["ready", "ready", "task", "task"]
