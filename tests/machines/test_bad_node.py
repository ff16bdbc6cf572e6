"""A real node that lacks a job's folder, and checkpoints that lie on another node's disk."""

from pathlib import Path

from checkpoint.folders import flip
from checkpoint.launching import PROGRAMS, TESTS

from rigs.pools import PYTHON, eventually


def test_a_sweep_survives_a_node_that_lacks_its_folder(lab, tmp_path):
    a, b = lab.pool("ab", "--cpus", "2")
    (project := tmp_path / "disk/project").mkdir(parents=True)
    b.host.hide(project.parent)

    job = a.submit("--array", "0-29", "sleep", "0.05", cwd=project)
    a.hirsel("wait", job)

    assert {task["attempt"] for task in a.json("jobs", job)} == {1}
    assert f"could not start on b: cannot enter the folder {project}" in a.hirsel("show", job).stdout
    nowhere = a.hirsel("run", "no-such-program", status=127).stderr.splitlines()[-1]
    assert "could not start on" in nowhere and "; nor on" in nowhere
    assert a.hirsel("run", "--exclude", "a", "hostname").stdout == "b\n"
    assert "did you mean" in a.refused("run", "--exclude", "bb", "true").lower()
    b.hirsel("down")
    lab.until_nodes(b="stopped")
    assert "lost" not in a.hirsel("status").stdout


def test_a_job_passes_its_limit_and_its_checkpoints_are_read_by_its_id_from_another_node(lab):
    a, b = lab.pool("ab", "--cpus", "1")
    env = {"PYTHONPATH": str(TESTS)}
    options = ("--on", "b", "--requeue-at-limit", "--time", "1h", "--grace", "1s")
    job = a.submit(*options, PYTHON, PROGRAMS / "alone.py", 4, "hang", env=env)
    eventually(lambda: lab.show(job)["checkpoint_step"] == 2)
    a.hirsel("hold", job)
    a.hirsel("update", job, "--time", "1s")
    eventually(lambda: "time limit" in (lab.show(job)["attempts"][0]["reason"] or ""))
    a.hirsel("update", job, "--time", "1h")
    a.hirsel("resume", job)

    view = lab.ended(job)
    assert (view["state"], view["attempts"][-1]["resumed_step"], view["warnings"]) == ("succeeded", 2, [])
    assert "needs a time limit" in a.refused("submit", "--requeue-at-limit", "true")

    assert [each["step"] for each in a.json("checkpoint", "ls", job)] == [3, 4]
    assert [each["state"] for each in b.json("checkpoint", "verify", job)] == ["ok", "ok"]
    assert a.json("checkpoint", "export", job, "out.safetensors")["step"] == 4
    folder = Path(view["checkpoint_dir"]).name
    flip(
        max(b.path.glob(f"**/{folder}/*/*"), key=lambda path: path.stat().st_size * ("json" not in path.name))
    )
    assert "checksum" in a.hirsel("checkpoint", "verify", job, status=1).stdout
    assert "is not a folder, and there is no job 99" in a.refused("checkpoint", "ls", "99")
    b.hirsel("down")
    assert "the copy on node b cannot be read" in a.refused("checkpoint", "ls", job, status=125)
    (a.folder / job).mkdir()
    assert a.json("checkpoint", "ls", job) == []
