"""Jobs on a real pool of one machine."""

import json
import os
import sys

import pytest

import hirsel
from rigs.pools import PYTHON


@pytest.fixture
def pool(project, home):
    home.hirsel("up", "--cpus", "2")
    with hirsel.Pool(home.path) as pool:
        yield pool


def test_jobs_that_waited_while_the_branch_changed(project, home, pool, tmp_path):
    script = (
        "#!/bin/sh\necho old $(cat ../data/x ../extra ../link ../beside); echo $1 > out$1; echo >> ../extra\n"
    )
    (project.path / "link").symlink_to("sub/../target")
    (project.path / "beside").symlink_to("../neighbour")
    (tmp_path / "neighbour").write_text("near\n")
    old = project.commit(
        {"sub/go": script, ".gitignore": "data/\n", "data/x": "data\n", "target": "linked\n"}
    )
    project.write({"extra": "untracked\n"})
    sub, later = project.path / "sub", {"begin": "+1h"}
    plain = pool.submit(["true"], cwd=sub, **later)
    sweep = pool.submit(["true"], cwd=sub, array="0-2", **later)
    array = pool.submit([sub / "go", "{index}"], cwd=sub, snapshot=True, array="0-2", **later)
    other = pool.submit(["cat", "../extra"], cwd=sub, snapshot=True, after=[array])
    project.git("checkout", "-qb", "other")
    new = project.commit({"sub/go": "#!/bin/sh\necho new\n", "extra": "changed\n"})
    for job in (plain, sweep, array):
        job.update(begin="+1s")
    plain_view, sweep_view, array_view, _ = pool.wait([plain, sweep, array, other], 60)

    assert (plain_view.commit, plain_view.attempts[0]["commit"]) == (old, new)
    for view in (plain_view, sweep_view):
        assert old[:12] in view.warnings[0] and new[:12] in view.warnings[0]
    assert array.logs() == "old data untracked linked near\n" * 3 and other.logs() == "untracked\n"
    assert (array_view.commit, array_view.dirty, array_view.warnings) == (old, True, [])
    assert f"{old} (dirty)" in home.hirsel("show", array.id).stdout
    assert pool.submit(["true"], cwd=sub).wait(60).warnings == []

    kept = home.hirsel("prune", array.id, status=1).stderr
    assert "nobody has fetched 4 files" in kept and "not pruned" in array.show().warnings[0]
    left = home.hirsel("fetch", array.id, cwd=sub, status=1).stderr
    assert "extra; pass --overwrite" in left and (project.path / "extra").read_text() == "changed\n"
    assert [(sub / f"out{n}").read_text() for n in range(3)] == ["0\n", "1\n", "2\n"]
    assert "nobody has fetched 1 file" in home.hirsel("prune", "--older-than", "0", status=1).stderr
    again = array.fetch(project.path, overwrite=True)
    assert (again["fetched"], len(again["unchanged"])) == (["extra"], 3)

    home.hirsel("fetch", array.id, code := tmp_path / "code", "--code")
    assert sorted(os.listdir(code)) == [".gitignore", "beside", "extra", "link", "sub", "target"]
    assert (code / "sub/go").read_text() == script and os.access(code / "sub/go", os.X_OK)
    assert (code / "extra").read_text() == "untracked\n" and os.readlink(code / "beside") == "../neighbour"
    assert "not empty" in home.refused("fetch", array.id, code, "--code")
    home.hirsel("prune", array.id)
    assert not list(home.path.glob("hosts/*/trees/*"))
    assert b"echo old" not in next(home.path.glob("snapshots/*.db")).read_bytes()


def test_fetching_writes_through_no_link_and_unfetched_files_go_only_when_asked(
    project, home, pool, tmp_path
):
    line = (
        "mkdir d ro; echo 1 > d/a; echo 2 > b; ln -s b c; head -c 9000000 /dev/urandom > ro/big; chmod 500 ro"
    )
    job = pool.submit(["sh", "-c", line + "; cksum < ro/big"], cwd=project.path, snapshot=True)
    assert job.wait(60).state == "succeeded"
    (into := tmp_path / "into").mkdir()
    (outside := tmp_path / "outside").mkdir()
    (into / "d").symlink_to(outside)
    (into / "b").symlink_to(outside / "b")
    answer = job.fetch(into, overwrite=True)
    assert answer["fetched"] == ["b", "c", "ro/big"] and "d is a link" in answer["problems"][0]
    assert not list(outside.iterdir()) and sorted(os.listdir(into)) == ["b", "c", "d", "ro"]
    assert home.execute("sh", "-c", "cksum < into/ro/big", cwd=tmp_path).stdout == job.logs()
    home.hirsel("prune", job.id, status=1)
    home.hirsel("prune", job.id, "--unfetched")
    assert not list(home.path.glob("hosts/*/trees/*"))


def test_a_tilde_in_a_folder_from_python_is_the_home_folder(project, pool, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(project.path.parent))
    monkeypatch.chdir(tmp_path)
    job = pool.submit(["touch", "made"], cwd=f"~/{project.path.name}", snapshot=True)
    assert job.wait(60).state == "succeeded"
    assert job.fetch("~/got")["folder"] == str(project.path.parent / "got")
    assert job.restore_code("~/code")["folder"] == str(project.path.parent / "code")


def test_editable_installs_import_from_the_snapshot_or_warn(project, home, pool):
    project.commit(
        {"src/mine/__init__.py": "v = 'old'", "flat/__init__.py": "v = 'old'", ".gitignore": ".venv"}
    )
    home.execute(PYTHON, "-m", "venv", "--without-pip", project.path / ".venv")
    site = f".venv/lib/python3.{sys.version_info.minor}/site-packages/"
    record = json.dumps({"url": project.path.as_uri(), "dir_info": {"editable": True}})
    project.write({site + "mine-1.dist-info/direct_url.json": record})
    unknown = pool.submit(["true"], cwd=project.path, snapshot=True).wait(60)
    assert "mine is installed with `pip install -e`" in unknown.warnings[0]
    finder = f"MAPPING: dict[str, str] = {{'flat': '{project.path}/flat'}}\n"
    project.write({site + "mine.pth": f"{project.path}/src\n", site + "__editable___flat_finder.py": finder})
    command = [".venv/bin/python", "-Pc", "import mine, flat; print(mine.v, flat.v)"]
    job = pool.submit(command, cwd=project.path, snapshot=True, begin="+1h")
    project.write({"src/mine/__init__.py": "v = 'newer'", "flat/__init__.py": "v = 'newer'"})
    job.update(begin="+1s")
    assert (job.wait(60).warnings, job.logs()) == ([], "old old\n")
    assert job.fetch(project.path)["fetched"] == []


def test_cwd_env_and_clean_env(project, new_home, tmp_path):
    (tmp_path / ".profile").write_text("echo noise; export FROM_PROFILE=yes\n")
    home = new_home(env={"HOME": str(tmp_path)})
    home.configure('[job]\nenv = {A = "config", B = "config"}\n')
    show = ("sh", "-c", 'echo "$(pwd) $A $B $MINE $FROM_PROFILE"')
    options = ("run", "--cwd", "../project", "--env", "B=x=y")
    assert home.hirsel(*options, *show, env={"MINE": "1"}).stdout == f"{project.path} config x=y 1 \n"
    clean = home.hirsel(*options, "--clean-env", *show, env={"MINE": "1"})
    assert clean.stdout == f"{project.path} config x=y  yes\n"
    assert "NAME=VALUE" in home.refused("run", "--env", "B", "true")
    assert "no '/nowhere' here" in home.refused("run", "--snapshot", "--cwd", "/nowhere", "true")
    assert "has no --snapshot" in home.refused("fetch", "1")
    with hirsel.Pool(home.path) as pool:
        job = pool.submit(show, cwd="/", env={"MINE": 2}, clean_env=True)
        assert job.wait(60).clean_env and job.logs() == "/   2 yes\n"


def test_curl_stores_a_snapshot_and_reads_what_its_job_wrote(project, home, pool):
    project.write({"sub/go": "#!/bin/sh\ncat ../hard ../absolute > 'a &\udcff'; git init -q ..\n", "x": "1"})
    os.link(project.path / "x", project.path / "hard")
    (project.path / "absolute").symlink_to(project.path / "x")
    socket = next(home.path.glob("hosts/*/run")).resolve() / "api.sock"

    def curl(path, *options):
        return home.execute("curl", "-sS", "--unix-socket", socket, *options, "http://pool/v1/" + path).stdout

    def store(archive):
        (file := home.folder / "body").write_bytes(archive)
        kind = "Content-Type: application/octet-stream"
        return json.loads(curl("snapshots/tar", "-H", kind, "--data-binary", f"@{file}"))

    home.execute("tar", "cf", tar := home.folder / "code.tar", "-C", project.path, "--exclude=.git", ".")
    for wrong in (b"text", tar.read_bytes()[:1024]):
        assert "whole tar file" in store(wrong)["error"]["message"]
    snapshot = store(tar.read_bytes()) | {"root": str(project.path)}
    (project.path / "x").unlink()
    body = {"command": ["./go"], "cwd": f"{project.path}/sub", "snapshot": snapshot}
    body["options"] = {"snapshot": True, "clean_env": True}
    job = pool.job(json.loads(curl("jobs", "-d", json.dumps(body)))["id"])
    assert job.wait(60).state == "succeeded"
    file = json.loads(curl(f"jobs/{job.id}/written"))["files"][-1]
    assert (file["size_bytes"], curl(f"jobs/{job.id}/written/content?key={file['key']}")) == (2, "11")

    head = (project.path / ".git/HEAD").stat()
    assert "this folder's own repository" in job.fetch(project.path, overwrite=True)["problems"][0]
    assert (project.path / ".git/HEAD").stat().st_ino == head.st_ino
