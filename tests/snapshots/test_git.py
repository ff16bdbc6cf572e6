"""What Hirsel reads from a repository is compared with what git says of it."""

import os
import random
import shutil

import pytest

from hirsel.home.git_head import commit_of
from hirsel.model.errors import BadRequest
from hirsel.snapshots.git_objects import read_object
from hirsel.snapshots.git_status import Index
from hirsel.snapshots.ignore import Patterns
from hirsel.snapshots.scan import Scan


def look(path):
    top = os.fsencode(path)
    index = Index(top, commit_of(top))
    scan = Scan(top, index.paths, ())
    return scan, index.is_dirty(scan.files)


@pytest.mark.parametrize("format", ["sha1", "sha256"])
def test_the_commit_is_found_however_git_keeps_it(new_project, tmp_path, format):
    project = new_project("project", f"--object-format={format}")
    inner = os.fsencode(project.path / "a/b")
    assert commit_of(inner) is None
    first = project.commit({"a/b/c": "1"})
    assert commit_of(inner) == first
    project.git("pack-refs", "--all")
    assert commit_of(inner) == first
    second = project.commit()
    project.git("worktree", "add", "-q", "-b", "side", tmp_path / "linked", first)
    assert (commit_of(inner), commit_of(os.fsencode(tmp_path / "linked"))) == (second, first)
    assert look(tmp_path / "linked")[1] is False
    project.git("checkout", "-q", "--detach", first)
    assert commit_of(inner) == first


def test_a_head_that_is_no_commit_is_none_and_never_blocks(project):
    head = project.path / ".git/HEAD"
    for content in (b"", b"\0\xff", b"ref: refs/heads/\0", b"ref: refs/../HEAD", b"z" * 40):
        head.write_bytes(content)
        assert commit_of(os.fsencode(project.path)) is None
    head.unlink()
    os.mkfifo(head)
    assert commit_of(os.fsencode(project.path)) is None


def test_packed_objects_are_read_through_their_deltas(project):
    commits = [project.commit(message="a long message " * 200 + str(n)) for n in range(6)]
    for offsets in ("true", "false"):
        project.git("-c", f"repack.useDeltaBaseOffset={offsets}", "repack", "-adfq")
        assert "chain length" in project.git("verify-pack", "-v", *project.path.glob(".git/*/pack/*.idx"))
        for commit in commits:
            found = read_object(os.fsencode(project.path / ".git/objects"), bytes.fromhex(commit))
            assert found.decode().strip() == project.git("cat-file", "commit", commit)


@pytest.mark.parametrize("version", ["2", "4"])
def test_a_tree_is_dirty_when_git_says_so(new_project, version):
    project, module = new_project(), new_project("module")
    module.commit({"m": "1"})
    project.git("submodule", "-q", "add", module.path, "lib")
    (project.path / "link").symlink_to("a.b")
    project.commit({"a/b": "1", "a.b": "2", "a0": "3", "a/c/d": "#!", ".gitignore": "*.log\n"})
    project.git("update-index", "--index-version", version)
    changes = [
        (False, lambda: project.write({"x.log": "ignored", "a/b": "1"})),
        (True, lambda: project.write({"a/b": "2"})),
        (True, lambda: project.write({"new": ""})),
        (True, lambda: (project.write({"a/b": "2"}), project.git("add", "-A"))),
        (True, lambda: (project.path / "a0").unlink()),
        (True, lambda: (project.path / "a0").chmod(0o755)),
        (True, lambda: project.write({"lib/m": "2"})),
        (False, lambda: project.git("gc", "-q")),
    ]
    for dirty, change in changes:
        change()
        assert look(project.path)[1] is dirty is bool(project.git("status", "--porcelain"))
        project.git("reset", "-q", "--hard", "--recurse-submodules")
        project.git("clean", "-fdq")


def test_the_files_are_those_that_git_lists_under_any_patterns(project):
    chance = random.Random(1)
    folders = ["", "a/", "b/", "a/b/", "a/ab/", "b/a/b/"]
    project.write(
        {folder + name: "" for folder in folders for name in ("x", "ax.py", "b.py", "#c", "d e", "[")}
    )
    project.git("add", "a/b/x", "b.py")
    words = r"a,b,x,*,**,?,*.py,a*,*b*,[ab],[!a]*,[a-c].py,[[:alpha:]],\#c,[,\[,*x*,a?,d\ e"

    def pattern():
        body = "/".join(chance.choices(words.split(","), k=chance.choice([1, 1, 2, 3])))
        return chance.choice(["", "", "!", "/", "!/"]) + body + chance.choice(["", "", "/", " "])

    for _ in range(150):
        files = (".gitignore", "a/.gitignore", ".git/info/exclude")
        rules = {name: "\n".join(pattern() for _ in range(4)) for name in files}
        project.write(rules)
        listed = project.git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")[:-1]
        assert sorted(map(os.fsdecode, look(project.path)[0].files)) == sorted(listed), rules


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_hirselignore_outranks_git_however_it_was_saved(project, encoding):
    project.commit({"big": "", "keep": "", ".gitignore": "*.env\n", "a.env": "", "b.env": ""})
    project.write({".hirselignore": "big\r\n!a.env\r\n".encode(encoding)})
    scan, _ = look(project.path)
    assert scan.ignored == [b"b.env", b"big"] and b"a.env" in scan.files


def test_many_stars_do_not_make_a_match_slow():
    patterns = Patterns(b"*a" * 40 + b"b\n" + b"**/a/" * 40 + b"b", b"")
    assert patterns.verdict(b"a/" * 99 + b"a" * 200, b"a" * 200, False) is None


def test_a_project_over_the_limit_is_refused_with_its_largest_paths(project):
    project.write({"runs/1/model.pt": "", "data/a": "", "data/b": "", "train.py": "x"})
    shutil.rmtree(project.path / ".git")
    for name, size in (("runs/1/model.pt", 2**31), ("data/a", 2**29), ("data/b", 2**29)):
        os.truncate(project.path / name, size)
    with pytest.raises(
        BadRequest, match=r"limit is 1 GiB.*runs/1/model.pt \(2 GiB\), data/ \(1 GiB\).*\.hirseli"
    ):
        look(project.path)


@pytest.mark.parametrize("kind", ["plain", "linked", "split"])
def test_an_awkward_tree_has_the_files_that_git_lists(new_project, tmp_path, kind):
    project, module = new_project(), new_project("module")
    module.write({"forced.tmp": ""})
    module.git("add", "forced.tmp")
    module.commit({"data/loader.py": "", "a.log": "", ".gitignore": "*.tmp\n"})
    project.git("submodule", "-q", "add", module.path, "vendor/lib")
    odd = [os.fsdecode(b"\xff\n"), "-x", " ", "é *", "Icon\r", "Icon[", "back\\", "linked/x"]
    project.commit(dict.fromkeys(["kept.log", "gone", "data/.keep", "rules", *odd[:2]], "x"))
    if kind == "linked":
        project.git("worktree", "add", "-q", tmp_path / "linked")
        project.path = tmp_path / "linked"
        project.git("submodule", "-q", "update", "--init")
    elif kind == "split":
        project.git("update-index", "--split-index")
    (project.path / "gone").unlink()
    project.write(dict.fromkeys([*odd, "new.log", "data/x", "vendor/x"], "x"))
    project.write(dict.fromkeys(["vendor/lib/new.log", "vendor/lib/new.tmp"], ""))
    project.write({".gitignore": "*.log\ndata/\nvendor/\nIcon[\r]\nback\\\\ \n"})
    (project.path / "linked/.gitignore").symlink_to("../rules")

    def listed(folder):
        return project.git("-C", folder, "ls-files", "-zco", "--exclude-standard").split("\0")[:-1]

    expected = {*listed("."), *(f"vendor/lib/{x}" for x in listed("vendor/lib"))} - {"gone", "vendor/lib"}
    assert set(map(os.fsdecode, look(project.path)[0].files)) == expected
    assert {"vendor/lib/data/loader.py", "vendor/lib/forced.tmp", "kept.log"} <= expected


def test_packed_refs_are_read_again_only_when_they_change(project, monkeypatch):
    top, opened, real_open = os.fsencode(project.path), [], os.open
    monkeypatch.setattr(
        os, "open", lambda path, *rest, **more: opened.append(path) or real_open(path, *rest, **more)
    )
    for _ in range(2):
        commit = project.commit()
        project.git("pack-refs", "--all")
        assert [commit_of(top) for _ in range(5)] == [commit] * 5
    assert sum(os.fsdecode(path).endswith("packed-refs") for path in opened) == 2
