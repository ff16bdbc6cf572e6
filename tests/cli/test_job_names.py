"""Jobs are found by their names, by `last`, by ranges and by filters."""

import subprocess

import pytest

import hirsel
from hirsel.cli import submit
from hirsel.cli.options import JobCommand
from hirsel.client.line import Line
from hirsel.home.users import own_name
from rigs.pools import HIRSEL


def ids(home, *words):
    return [job["id"] for job in home.json("jobs", *words)]


def test_names_last_and_filters(home):
    home.hirsel("up")
    assert "no job yet" in home.refused("show", "last")
    for name, word in (("Train", "first"), ("train", "second"), ("train[2]", "third")):
        home.ended(home.submit("--name", name, "echo", word))
    running = home.submit("--name", "server", "sleep", "600")
    home.until(running, "running")
    array = home.submit("--after", running, "--array", "0-2", "--name", "sweep.v1", "true")
    node = home.node()["name"]

    assert home.logs("TRAIN") == "second\n"
    assert home.hirsel("attach", "train[2]").stdout == "third\n"
    assert [home.show(word)["id"] for word in ("last", "last.1", "sweep.v1.2")] == [array, "5.1", "5.2"]
    assert "has no job of that name" in home.refused("logs", "trai")
    assert ids(home, "--all", "--name", " train ") == ["1", "2"]
    assert ids(home, "--state", "succeeded", "--name", "tr*") == ["1", "2", "3"]
    assert ids(home, "--name", "s*") == ids(home, "--user", own_name()) == [running, array]
    assert ids(home, "--all", "--user", "someone") == ids(home, array, "--name", "other") == []
    assert ids(home, "--node", node) == [running]
    assert ids(home, "--all", "--node", node) == ["1", "2", "3", running]
    assert ids(home, "last", "--node", node) == []
    assert "there is no node" in home.refused("jobs", "--node", "elsewhere")
    assert "no job matches --name train; --all includes" in home.hirsel("jobs", "--name", "train").stderr
    with hirsel.connect(home.path) as pool:
        assert [job.id for job in pool.jobs(all=True, name="train", node=node)] == ["1", "2"]


def test_cancel_takes_ranges_and_refuses_a_name_of_several_jobs(home):
    first = home.submit("sleep", "600")
    for name in ("twin", "twin", "other", "kept"):
        home.submit("--after-any", first, "--name", name, "true")
    array = home.submit("--after-any", first, "--array", "0-9", "true")

    assert "names 2 jobs that have not ended (2, 3)" in home.refused("cancel", "twin")
    assert "ends before it begins" in home.refused("cancel", "4-2")
    assert [job["id"] for job in home.json("cancel", "3-4")] == ["4", "3"]
    assert [job["id"] for job in home.json("cancel", "twin")] == ["2"]
    home.hirsel("cancel", f"{array}.0-1", f"{array}.8-{array}.999999999")
    assert ids(home, array, "--state", "cancelled") == ["6.0", "6.1", "6.8", "6.9"]
    assert "nothing in 7-99 is queued or running" in home.hirsel("cancel", "7-99").stderr
    home.hirsel("cancel", "last")
    assert ids(home) == [first, "5"]


def test_whatever_takes_an_id_takes_a_name_and_whatever_takes_several_a_range(home, gate):
    def acted(*words):
        return [job["id"] for job in home.json(*words)]

    home.submit("--name", "prepare", "sh", "-c", gate.shell)
    home.submit("--after", "prepare", "--name", "v1.0-1", "false")
    third = home.submit("--after-any", "1-2,last", "--resume-from", "prepare", "--name", "v1", "true")
    assert home.show(third)["request"]["after_any"] == ["1", "2"]
    assert "names 2 jobs" in home.refused("wait", "v1*")
    assert acted("hold", "v1.0-1") == ["2"]
    assert (acted("hold", "2-9"), acted("resume", "2-9")) == (["3", "2"], ["2", "3"])
    home.submit("--after", "1", "--array", "0-3", "true")
    assert acted("cancel", "last.1-2") == ["4.2", "4.1"]
    assert "is a range, and only one job" in home.refused("exec", "1-2", "true")
    assert "no job of yours that has ended" in home.refused("prune", "1-4")
    gate.open()

    assert "job 2 failed" in home.hirsel("wait", "1-4", status=1).stderr
    assert acted("results", "2-4", "--descending") == ["4.3", "4.2", "4.1", "4.0", "3", "2"]
    assert acted("results", "4.1-2") == ["4.1", "4.2"]
    assert "job prepare has no checkpoint" in home.hirsel("checkpoint", "ls", "prepare").stderr
    assert home.json("prune", "last")["pruned"] == 1
    assert acted("retry", "1-3") == ["2"]
    assert "--name is empty" in home.refused("jobs", "--name", "")
    assert "choose one of" in home.refused("jobs", "--failed", "--state", "running")


def test_a_controller_that_would_ignore_a_filter_is_not_believed(tmp_path, monkeypatch):
    monkeypatch.setattr(Line, "request", lambda *_: {"jobs": [{"id": "1"}], "next": None})

    assert hirsel.Pool(tmp_path).jobs() == [{"id": "1"}]
    with pytest.raises(hirsel.BadRequest, match="earlier release, which cannot find jobs by name"):
        hirsel.Pool(tmp_path).jobs(name="train")


def said(*words):
    done = subprocess.run([HIRSEL, *words], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize("words", [[], ["run"], ["node", "drain"]])
def test_help_is_a_command(words):
    assert said("help", *words) == (0, said(*words, "--help")[1])


@pytest.mark.parametrize(
    ("word", "meant"), [("stop", "cancel"), ("kill", "cancel"), ("ls", "jobs"), ("PS", "jobs")]
)
def test_other_tools_commands_lead_to_ours(word, meant):
    status, text = said(word)

    assert (status, f"`hirsel {meant}`" in text, "did you mean" in text) == (2, True, False)


def test_every_job_option_has_a_topic_and_the_everyday_ones_come_first():
    assert isinstance(submit.run, JobCommand)
    sections = said("submit", "--help")[1].split("\n\n")

    assert next(each for each in sections if "\n  -" in each).startswith("Everyday options:\n  --gpu ")
    assert [line.split()[0] for line in sections[-1].splitlines()[1:]] == ["--json", "--pool", "-h,"]
