"""Real pools tell an HTTP server and an SMTP server of their jobs and their problems."""

import json

import pytest

from rigs.mailboxes import mail_server, webhook
from rigs.nvml import FakeNvml
from rigs.pools import eventually, kill


@pytest.fixture
def hook():
    with webhook() as server:
        yield server


def test_ends_are_told_once_each_and_the_url_is_never_shown(home, hook):
    home.configure(f'[job]\nnotify = "{hook.url}"\n')
    home.submit("--notify", "none", "true")
    home.submit("--notify-on", "fail", "true")
    good = home.submit("--name", "good", "true")
    bad = home.submit("--retries", "1", "sh", "-c", "echo out of luck >&2; exit 3")
    array = home.submit("--array", "0-9", "sh", "-c", "echo task {index} >&2; [ {index} -lt 8 ]")
    never = home.submit("--after", bad, "true")

    assert hook.about(f"job {good} (good) succeeded")["type"] == "success"
    assert "status 3.\nIts last lines:\nout of luck\n" in hook.about(f"job {bad} (sh) failed")["message"]
    summary = hook.about(f"job {array} (sh) failed")["message"]
    assert "10 tasks: 8 succeeded, 2 failed." in summary and "\ntask 8\n" in summary
    assert f"job {bad}, which it was to follow" in hook.about(f"job {never} (true) was cancelled")["message"]
    hook.about(f"job {home.submit('true')} ")
    assert len(hook.asked) == 5
    assert home.show(good)["notify"]["services"] == ["json://"]
    assert "s3cret" not in json.dumps(home.json("jobs", "--all")) + home.hirsel("show", good).stdout
    holders = [x.name for x in home.path.rglob("*") if x.is_file() and b"s3cret" in x.read_bytes()]
    assert holders and all(name.startswith("pool") for name in holders)

    for url, cause in (
        ("ada@example.org", "needs an Apprise URL"),
        ("pigeon://s3cret", "the URL that begins pigeon:// names no known service"),
        ("json://:s3cret@", "lacks a part"),
    ):
        assert cause in (refusal := home.refused("submit", "--notify", url, "true"))
        assert "s3cret" not in refusal


def test_a_jobs_text_stays_text_in_a_mail(home):
    with mail_server() as (url, mails):
        script = r"printf '<b>bold</b> \033[2J\n' >&2; exit 1"
        home.submit("--notify", url, "--name", "é\r\nBcc: eve@example.org", "sh", "-c", script)
        (mail,) = eventually(lambda: mails)

    assert "(é\\r\\nBcc: eve@example.org) failed" in mail["Subject"] and mail["Bcc"] is None
    assert mail.get_content_type() == "text/plain"
    assert "<b>bold</b>" in mail.get_content() and "\x1b" not in mail.get_content()


def test_delivery_holds_nothing_up_is_retried_and_outlasts_a_crash(home, hook):
    hook.status = 503
    hook.open.clear()
    job = home.submit("--notify", hook.url, "true")
    eventually(lambda: hook.asked)

    assert home.hirsel("run", "echo", "meanwhile").stdout == "meanwhile\n"
    hook.open.set()
    eventually(lambda: len(hook.asked) >= 2)
    assert "json:// will be tried again: " in home.hirsel("show", job).stdout

    kill(home.controller_pid())
    hook.status = 200
    home.hirsel("up")
    hook.about(f"job {job} (true) succeeded")
    eventually(lambda: not home.show(job)["notify"]["problems"])


def test_administrators_hear_of_a_sick_card(home, hook, tmp_path):
    driver = FakeNvml(tmp_path)
    card = driver.add_card()
    config = '[node]\nprobe_every = "0.2s"\n[pool]\nnotify = "{}"\n'
    home.configure(config.format("pigeon://loft"))
    assert "[pool] notify: the URL" in home.hirsel("up", status=None).stderr
    home.configure(config.format(hook.url))
    home.hirsel("up", env=driver.env | {"CUDA_VISIBLE_DEVICES": None})

    card.raise_xid(79)

    assert "is unhealthy" in hook.about("Card 0")["message"]
