"""Listings that are longer than one page are printed as they arrive."""

import json

import pytest

from hirsel.cli import jobs
from hirsel.cli.printing import show_json, show_json_list
from hirsel.client.line import Line
from hirsel.home.users import own_name


def queued(id, name, user=None):
    unset = dict.fromkeys(("reason", "estimated_start", "started_at"))
    known = {"id": id, "name": name, "user": user or own_name(), "state": "queued", "held": False}
    return unset | known | {"ranks": [], "request": {"gpu": None}}


@pytest.mark.parametrize("batches", [[], [[{}]], [[{"a": [1, "é\n"]}, {"b": {}}], [{"c": None}], [[]]]])
def test_json_in_batches_is_the_same_text_as_json_at_once(batches, capfd):
    show_json([item for batch in batches for item in batch])
    at_once = capfd.readouterr().out

    show_json_list(batches)

    assert capfd.readouterr().out == at_once


def test_columns_never_narrow_and_a_late_job_of_another_user_shows_its_user(capfd):
    jobs._show_table(
        [[queued("1", "longest")], [queued("2", "a")], [queued("3", "b", "someone")], [queued("4", "c")]]
    )

    lines = capfd.readouterr().out.splitlines()
    assert lines[:3] == [
        "ID  NAME     STATE   TIME  GPU  NODE  RAM  CPU  PROCS  NOTE",
        "1   longest  queued  -     -    -     -    -    -",
        "2   a        queued  -     -    -     -    -    -",
    ]
    assert [line.split()[:2] for line in lines[3:]] == [["ID", "USER"], ["3", "someone"], ["4", own_name()]]


def test_a_listing_of_several_pages_is_whole(home):
    home.submit("--after", home.submit("sleep", "600"), "--array", "0-2000", "true")
    ids = [f"2.{index}" for index in range(2001)]

    assert [line.split()[0] for line in home.hirsel("jobs", "2").stdout.splitlines()] == ["ID", *ids]
    assert [task["id"] for task in json.loads(home.hirsel("jobs", "2", "--json").stdout)] == ids


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_each_batch_is_printed_before_the_next_is_fetched(flags, tmp_path, monkeypatch, capfd):
    def pages(*_):
        yield from (queued(f"1.{index}", "a") for index in range(1000))
        assert "1.999" in capfd.readouterr().out
        yield queued("1.1000", "a")

    monkeypatch.setattr(Line, "pages", pages)

    jobs.jobs.main(["1", "--pool", str(tmp_path), *flags], standalone_mode=False)

    assert "1.1000" in capfd.readouterr().out
