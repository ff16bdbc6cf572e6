"""A mistake gets one message that names it, and users' text stays text."""

from itertools import takewhile

import pytest

from hirsel.cli.main import _MODULES


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("run --gpu 10GX true", "did you mean 10GB"),
        ("run --time 5mn true", "did you mean 5m"),
        ("run --mem 10 true", "did you mean 10GB"),
        ("run --gpus 1 true", "--gpu"),
        ("submit --device-policy cuda-prefered true", "did you mean cuda-preferred"),
        ("submit --array 0-99999999 true", "the limit is 10,000,000"),
        ("submit --each-line missing true", "missing"),
        ("submit --output {jbo} true", "did you mean {job}"),
        ("run", "COMMAND"),
        ("stauts", "did you mean status"),
        ("show 1..2", "not a job id"),
        ("wait", "--all"),
        ("up --simulate a101", "a100"),
        ("up --cpus many", "--cpus 'many'"),
        ("up --listen a:b:c", "not an address"),
        ("up --config missing.toml", "missing.toml"),
    ],
)
def test_a_wrong_call_is_named_and_starts_nothing(home, words, expected):
    assert expected in home.refused(*words.split())
    assert not (home.path / "pool.db").exists()


def test_a_wrong_config_key_is_named_with_its_near_match(home):
    path = home.configure("[node]\nkeep_bakc = [0]\n")

    message = home.refused("run", "true")

    assert str(path) in message and "did you mean keep_back" in message


def test_what_can_never_be_met_is_refused_at_once(home):
    home.hirsel("up", "--simulate", "t4,a100-80gb", "--name", "gpu-2", "--cpus", "4")

    assert "the largest is 79.2 GiB" in home.refused("run", "--gpu", "100GB", "true")
    assert "the largest has 2 cards (gpu-2)" in home.refused("submit", "--gpu", "3", "true")
    assert "the largest has 4 CPUs" in home.refused("submit", "--cpus", "5", "true")
    assert "no job 9" in home.refused("submit", "--after", "9", "true")
    assert home.json("jobs", "--all") == []
    assert home.submit("true") == "1"


def test_jobs_that_are_not_there(home, gate):
    job = home.submit(*gate.command)

    for command in ("show", "logs", "wait", "attach", "hold", "retry", "jobs"):
        assert "no job 99" in home.refused(command, "99")
    assert "not an array" in home.refused("show", "1.5")
    assert "1 rank" in home.refused("logs", job, "--rank", "1")
    assert "no job 99" in home.refused("cancel", "99", job)
    assert home.ended(job)["state"] == "cancelled"


def test_control_characters_stay_text(home):
    name = "[red]x[/]\x1b[2J\nline\x07"
    home.hirsel(
        "run", "--name", name, "sh", "-c", r"printf '\033]0;t\007' >&2; exit 1", "\x1b[31m", b"\x9b", status=1
    )

    for words in (["jobs", "--all"], ["show", "1"], ["wait", "1"]):
        done = home.hirsel(*words, status=None)
        assert (done.stdout + done.stderr).replace("\n", "").isprintable()
    assert r"[red]x[/]\x1b[2J\nline\x07" in home.hirsel("jobs", "--all").stdout.splitlines()[1]
    assert home.show("1")["name"] == name


def test_every_command_has_help(home):
    overview = home.hirsel("--help").stdout

    for command in _MODULES:
        assert f"\n  {command} " in overview
        assert home.hirsel(command, "-h").stdout.startswith(f"Usage: hirsel {command}")
    assert "..." not in overview.partition("Run jobs")[2]


def test_a_refusal_says_when_cuda_visible_devices_hid_cards_from_the_pool(home):
    home.hirsel("up", "--simulate", "t4:3", "--name", "n1", env={"CUDA_VISIBLE_DEVICES": "1"})
    hidden = "started on n1 with CUDA_VISIBLE_DEVICES='1', which hides 2 cards"

    for words in (("--gpu", "2"), ("--gpu", "1", "-n", "2", "--cpus", "0.5"), ("--gpu-model", "a100")):
        assert hidden in home.refused("submit", *words, "true")
    assert hidden not in home.refused("submit", "--gpu", "1", "--cpus", "9999", "true")
    assert hidden in home.refused("lease", "--offering", "1g.10gb", "--holder", "me")


def test_up_in_the_foreground_warns_of_a_card_that_does_not_exist(home):
    home.configure("[node]\ncards = [99]")

    with home.start("up", "--foreground") as daemon:
        said = list(takewhile(lambda line: "ready" not in line, daemon.stderr))
        daemon.terminate()

    assert any("'99' matches no card" in line for line in said)


def test_a_first_job_warns_of_the_choice_of_cards_and_a_second_does_not(home):
    home.configure("[node]\ncards = [99]")

    assert ["'99' matches no card" in home.hirsel("run", "true").stderr for _ in range(2)] == [True, False]
