"""Jobs that lose a process, a node or a file, and carry on by themselves."""

import itertools
import re
from pathlib import Path

import pytest
from checkpoint.folders import flip, generations, steps_in
from checkpoint.launching import EXAMPLES, PROGRAMS, TESTS, need_mpi, need_torch

from hirsel.model.errors import BadRequest, HirselError
from rigs.pools import PYTHON, eventually

ALONE = (PYTHON, PROGRAMS / "alone.py")
ENV = {"PYTHONPATH": str(TESTS)}


def stories(view):
    return [(each["resumed_step"], each["checkpoint_step"]) for each in view["attempts"]]


def test_a_run_that_keeps_saving_outlasts_more_faults_than_it_has_retries(home):
    acts = ("crash", "hang", "term", "crash", "crash")
    job = home.submit("--stall-after", "2s", "--grace", "1s", *ALONE, 14, *acts, env=ENV)

    view = home.ended(job)

    assert (view["state"], view["step"], view["checkpoint_step"]) == ("succeeded", 14, 14)
    assert stories(view)[:3] == [(None, 2), (2, 4), (4, 7)]
    assert "it stalled for 2s" in view["attempts"][1]["reason"]
    assert steps_in(Path(view["checkpoint_dir"])) == [13, 14]
    assert re.search(
        r"attempt 3 +on \S+: resumed from step 4, reached step 7", home.hirsel("show", job).stdout
    )


def test_a_wrapper_cannot_turn_a_stop_into_a_success(home):
    done = home.hirsel(
        "run", "--retries", "0", "sh", "-c", '"$@"; true', "sh", *ALONE, 9, "term", env=ENV, status=143
    )

    assert "stopped on SIGTERM before its last step" in done.stderr


def test_new_jobs_carry_on_in_an_old_ones_folders(home):
    array = home.submit("--array", "3,4", *ALONE, "{index}", env=ENV)
    home.hirsel("wait", array)

    again = home.submit("--array", "3,4", "--resume-from", array, *ALONE, "1{index}", env=ENV)
    home.hirsel("wait", again)

    assert [stories(home.show(f"{again}.{index}")) for index in (3, 4)] == [[(3, 13)], [(4, 14)]]
    assert "from 14 on" in home.hirsel("run", "--resume-from", f"{again}.4", *ALONE, 15, env=ENV).stdout
    assert (
        "starts afresh"
        in home.hirsel("run", "--array", "5", "--resume-from", array, *ALONE, 1, env=ENV).stderr
    )
    home.hirsel("wait", plain := home.submit("true"))
    assert "has saved no checkpoint" in home.refused("submit", "--resume-from", plain, "true")
    assert "only an array" in home.refused("submit", "--resume-from", array, "true")
    assert "there is no job 99" in home.refused("submit", "--resume-from", "99", "true")


def test_a_job_resumes_on_entirely_different_nodes_with_one_disk_lost(lab):
    need_mpi()
    _, b, c, _ = lab.pool("abcd", "--cpus", "2")
    run = ("--mpi", "-n", "2", PYTHON, PROGRAMS / "counting.py", "")
    first = lab.head.submit("--nodes", "2", "--on", "b,c", *run, 3, env=ENV)
    assert lab.ended(first)["state"] == "succeeded"
    b.host.kill_everything()
    lab.until_nodes(b="lost")
    lab.head.hirsel("node", "dead", "b")

    done = lab.head.hirsel("run", "--resume-from", first, "--nodes", "2", "--on", "a,d", *run, 4, env=ENV)

    assert done.stdout.count("starts from 3") == 2 and "node b cannot be reached" in done.stderr
    assert steps_in(next(c.path.glob(f"checkpoints/{first}-*"))) == [3]


def test_a_job_whose_only_copy_is_away_does_not_start_afresh(lab):
    a, b = lab.pool("ab", "--cpus", "1")
    job = a.submit("--on", "b", "--retries", "0", *ALONE, 5, "crash", env=ENV)
    assert stories(lab.ended(job)) == [(None, 2)]
    a.hirsel("update", job, "--on", "a")
    b.hirsel("down")
    lab.until_nodes(b="stopped")

    a.hirsel("retry", job)
    assert "node b cannot be reached" in lab.ended(job)["last_lines"]

    heir = ("run", "--resume-from", job, *ALONE, 9)
    assert "node b cannot be reached" in a.hirsel(*heir, env=ENV, status=1).stderr

    b.hirsel("up")
    a.hirsel("retry", job)
    assert stories(lab.ended(job))[2] == (2, 5)


def test_a_removed_node_is_still_known_to_hold_the_only_copy(lab):
    a, b = lab.pool("ab", "--cpus", "1")
    a.hirsel("run", "--on", "b", *ALONE, 2, env=ENV)
    b.hirsel("down")
    lab.until_nodes(b="stopped")
    a.hirsel("node", "remove", "b")

    assert "node b cannot be" in a.hirsel("run", "--resume-from", "1", *ALONE, 3, env=ENV, status=1).stderr


def test_a_live_run_on_another_nodes_disk_keeps_its_checkpoints(lab):
    a, b = lab.pool("ab", "--cpus", "1")
    job = a.submit("--on", "b", *ALONE, 5, "hang", env=ENV)
    eventually(lambda: lab.show(job)["checkpoint_step"] == 2)

    second = a.hirsel("run", "--on", "a", "--resume-from", job, *ALONE, 9, env=ENV, status=1)

    assert "FolderInUse: another run is using" in second.stderr and f"of job {job}," in second.stderr
    assert steps_in(next(b.path.glob(f"checkpoints/{job}-*"))) == [1, 2]


def test_a_second_checkpointer_does_not_hide_what_the_first_saved(home):
    second = "import os, hirsel.checkpoint as c; next(c.Checkpointer({}, 'other').steps(1))"
    script = f'"$@" && "$1" -c "{second}" && [ $HIRSEL_ATTEMPT = 2 ]'

    view = home.ended(home.submit("sh", "-c", script, "sh", *ALONE, 3, env=ENV))

    assert (view["state"], view["attempt"], view["checkpoint_step"]) == ("succeeded", 2, 3)


def test_shards_are_served_to_their_own_running_job_alone(lab, gate):
    a, _ = lab.pool("ab", "--cpus", "2")
    a.hirsel("run", "--on", "b", *ALONE, 1, env=ENV)
    tell = ("--on", "a", "sh", "-c", f"echo $HIRSEL_CHECKPOINT_ACCESS; {gate.shell}")
    jobs = [a.submit("--resume-from", "1", *tell), a.submit("--checkpoint-dir", "other", *tell)]
    (ticket, key, _), (other, others_key, _) = (eventually(lambda j=j: a.logs(j)).split(":") for j in jobs)

    def holders(ticket, **fields):
        with lab.api() as pool:
            answer = pool.request("POST", f"/v1/attempts/{ticket}/checkpoints", fields)
        return [node["name"] for node in answer["nodes"]]

    assert (holders(ticket, key=key), holders(other, key=others_key)) == (["b"], [])
    with pytest.raises(HirselError, match="only to their own"):
        holders(ticket, key=others_key)
    with pytest.raises(HirselError, match="inside the job's"):
        holders(other, key=others_key, within="../1")
    assert holders(ticket, key=key, within="caf\udce9") == []  # a folder whose name is not UTF-8
    for field, value in itertools.product(("within", "name"), ("\ud800", "a\0")):
        with lab.api() as pool, pytest.raises(BadRequest, match=f"{field} holds a character that no path"):
            pool.request("POST", f"/v1/attempts/{ticket}/checkpoints/read", {"key": key, field: value})
    gate.open()
    lab.ended(jobs[0])
    with pytest.raises(HirselError, match="only to their own"):
        holders(ticket, key=key)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("example", "need", "options", "steps"),
    [("train.py", need_torch, [], 300), ("heat.py", need_mpi, ["--mpi"], 3000)],
    ids=["ddp", "mpi"],
)
def test_the_examples_finish_with_a_host_killed_and_the_newest_checkpoint_damaged(
    lab, example, need, options, steps
):
    need()
    a, b, c = lab.pool("abc", "--cpus", "1", requeue_after=8)
    every, env = steps // 5, ENV | {"OMPI_MCA_mpi_yield_when_idle": "1"}
    words = (EXAMPLES / example, "--steps", steps, "--every", every)
    unbroken = a.hirsel("run", *options, "-n", "3", PYTHON, *words, env=env, timeout=200).stdout
    paused = (PYTHON, PROGRAMS / "pausing.py", 3 * every)
    job = a.submit(*options, "-n", "2:3", "--grace", "1s", *paused, *words, env=env)
    eventually(lambda: a.logs(job).count("paused") == 3, 200)

    for home in (a, b):
        for shard in generations(next(home.path.glob(f"checkpoints/{job}-*")))[-1].glob("*.safetensors"):
            flip(shard, shard.stat().st_size - 1)
    c.host.kill_everything()

    view = lab.ended(job)
    assert view["state"] == "succeeded", a.logs(job)
    assert [(each["ranks"], each["resumed_step"]) for each in view["attempts"]] == [(3, None), (2, 2 * every)]
    assert re.search(rf"step {3 * every} \S+ is damaged", a.hirsel("logs", job).stderr)
    ours, right = (re.search(r"ranks: \w+ (\S+)", text)[1] for text in (a.logs(job), unbroken))
    assert float(ours) == pytest.approx(float(right), rel=1e-4 if example == "train.py" else 1e-12)
