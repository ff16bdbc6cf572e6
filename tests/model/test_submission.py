import pytest

from hirsel.model import limits
from hirsel.model.errors import BadRequest
from hirsel.model.jobs.submission import parse_submission


def parsed(**fields):
    return parse_submission({"command": ["true"], "cwd": "/home/ada"} | fields)


def test_bytes_that_are_not_utf8_reach_the_command_unchanged():
    submission = parsed(command=["./caf\udce9", ""], env={"A": "\udcff"}, cwd="/d\udce9")

    command = submission.command
    assert (command.argv, command.env, command.cwd) == ((b"./caf\xe9", b""), {b"A": b"\xff"}, b"/d\xe9")
    assert submission.spec.name == r"caf\xe9"


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("/usr/bin/sleep 5", "sleep"),
        ("python3.12 -u src/train.py --lr 1", "train.py"),
        ("python -m pkg.train", "pkg.train"),
        ("sh -c true", "sh"),
        ("python", "python"),
    ],
)
def test_a_job_is_named_for_its_script_rather_than_its_interpreter(command, name):
    assert parsed(command=command.split()).spec.name == name


def test_lines_make_an_array_that_takes_no_input():
    submission = parsed(lines=["a b", "c"], stdin=True)

    assert (submission.spec.array, submission.lines) == ([(0, 2, 1)], [b"a b", b"c"])
    assert submission.command.each_line and not submission.spec.stdin


def test_the_checkpoint_folder_is_made_absolute_and_patterns_are_kept():
    command = parsed(options={"checkpoint_dir": "ckpt", "output": "logs/{job}-{index}.log"}).command

    assert (command.checkpoint_dir, command.output) == (b"/home/ada/ckpt", b"logs/{job}-{index}.log")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"comand": []}, "did you mean command?"),
        ({"command": []}, "there is no command to run"),
        ({"command": "ls -l"}, "command must be a list"),
        ({"command": ["sleep", 5]}, "an argument must be text, not '5'"),
        ({"command": ["a\0b"]}, r"holds a NUL character, which no program can be given: 'a\x00b'"),
        ({"command": ["\ud800"]}, "is not valid Unicode"),
        ({"command": ["x" * (limits.MAX_COMMAND_BYTES + 1)]}, "the limit is 2 MiB"),
        ({"env": {"A=B": "c"}}, "'A=B' cannot be a variable's name"),
        ({"cwd": "data"}, "must be an absolute path"),
        ({"umask": 0o1000}, "umask '512' is not a whole number"),
        ({"token": "a b"}, "token must be"),
        ({"lines": []}, "--each-line has 0 lines"),
        ({"lines": ["a", "x" * (limits.MAX_LINE_BYTES + 1)]}, "line 2 of --each-line has 131,072 bytes"),
        ({"lines": ["a"], "options": {"array": "0-1"}}, "cannot be combined"),
        (
            {"options": {"output": "{jobid}.log"}},
            "--output has an unknown field {jobid}; did you mean {job}?",
        ),
        ({"options": {"error": ""}}, "--error must be a path"),
    ],
)
def test_a_wrong_submission_is_named(fields, message):
    with pytest.raises(BadRequest) as refusal:
        parsed(**fields)

    assert message in str(refusal.value)
