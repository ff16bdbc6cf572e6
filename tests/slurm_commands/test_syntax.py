"""Slurm's flags, units, ids, host lists and file names, with no pool."""

import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hirsel.model.batch import file_names, hostlists, ids, variables
from hirsel.model.errors import BadRequest
from hirsel.slurm_commands import units
from hirsel.slurm_commands.errors import SlurmError
from hirsel.slurm_commands.flags import Flags

FLAGS = Flags("H|hold t|time= time-min= p|partition= parsable k|no-kill=? j|jobs|job=")


@pytest.mark.parametrize(
    ("line", "flags", "words"),
    [
        ("-Ht5 a", [("hold", None), ("time", "5")], ["a"]),
        ("--time 5 --time-m=3 --part x", [("time", "5"), ("time-min", "3"), ("partition", "x")], []),
        ("--no-kill off -koff", [("no-kill", None), ("no-kill", "off")], ["off"]),
        ("--jo 1 -p -H", [("jobs", "1"), ("partition", "-H")], []),
        ("- --partition= -- -H", [("partition", "")], ["-", "-H"]),
    ],
)
def test_flags_are_read_as_getopt_reads_them(line, flags, words):
    assert FLAGS.parse(line.split()) == (flags, words)


def test_the_first_word_may_end_the_flags():
    assert FLAGS.parse(["-H", "job.sh", "-t", "--"], False) == ([("hold", None)], ["job.sh", "-t", "--"])


@pytest.mark.parametrize(
    ("word", "complaint"),
    [
        ("--par", "ambiguous; possibilities: '--parsable' '--partition'"),
        ("--nope", "unrecognized option"),
        ("--=1", "unrecognized option"),
        ("--hold=1", "doesn't allow an argument"),
        ("--time", "requires an argument"),
        ("-Ht", "requires an argument"),
        ("-Hz", "invalid option"),
    ],
)
def test_a_wrong_flag_is_named(word, complaint):
    with pytest.raises(SlurmError, match=complaint):
        FLAGS.parse([word])


def test_times_and_sizes_have_slurms_units():
    minutes = {"30": 30, "5:30": 6, "3-0": 4320, "0-4:00": 240, "1:00:01": 61, "1-1:1:1": 1502}
    assert {text: units.parse_time(text) // 60 for text in minutes} == minutes
    assert {units.parse_time(text) for text in ("0", "0:00:00", "UNLIMITED", "-1")} == {None}
    sizes = {"100": 100, "1g": 1024, "1GB": 1024, "1gb": 1024, "1025K": 2, "1T": 2**20, "0": 0}
    assert {text: units.parse_memory(text, "--mem") for text in sizes} == sizes
    for text in ("2h", "1.5G", "", "1:2:3:4", "-5", "9" * 5000):
        for parse in (units.parse_time, units.parse_memory, units.parse_count, units.parse_begin):
            with pytest.raises(SlurmError, match="--flag"):
                parse(text, "--flag")


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("now+90", "2026-03-06 12:01:30"),
        ("now+2hours", "2026-03-06 14:00"),
        ("16:00", "2026-03-06 16:00"),
        ("9am", "2026-03-07 09:00"),
        ("midnight", "2026-03-07 00:00"),
        ("tomorrow", "2026-03-07 00:00"),
        ("2026-04-01T09:30:10", "2026-04-01 09:30:10"),
        ("04/01/26-09:30", "2026-04-01 09:30"),
        ("0102", "2027-01-02 00:00"),
    ],
)
def test_a_time_to_begin(text, meant):
    now = datetime.datetime(2026, 3, 6, 12).timestamp()
    assert units.parse_begin(text, now=now) == datetime.datetime.fromisoformat(meant).timestamp()


@given(st.integers(1, 10**9 - 1), st.none() | st.integers(0, ids.MAX_ARRAY_SIZE - 1))
def test_an_id_is_read_back_in_either_form(job, index):
    assert ids.parse_id(str(ids.numeric_id(job, index))) == (job, index)
    assert ids.parse_id(ids.display_id(job, index)) == (job, index)


def test_a_usual_elements_id_can_be_a_seed():
    assert ids.numeric_id(299_999, 10_000) < 2**32


def test_host_lists():
    assert hostlists.expand("n[08-10,3],x r[1-2]c[1,2]") == [
        "n08",
        "n09",
        "n10",
        "n3",
        "x",
        "r1c1",
        "r1c2",
        "r2c1",
        "r2c2",
    ]
    assert hostlists.compress(["n08", "n09", "n10", "n3", "x", "y1"]) == "n[08-10,3],x,y1"
    for text in ("n[1", "n]", "n[3-1]", "n[a]", "n[1-999999999999]", "n[1-999]c[1-999]"):
        with pytest.raises(BadRequest):
            hostlists.expand(text)


@given(st.lists(st.text("ab019-", min_size=1, max_size=4)))
def test_a_compressed_list_has_the_same_names_in_the_same_order(names):
    assert hostlists.expand(hostlists.compress(names)) == names


def test_file_names():
    facts = {"job": 7, "index": None, "name": "%j", "user": "ann", "node": "one"}
    assert file_names.fill("%x-%4j-%A-%a-%J-%N-%u-%%j-%q", **facts) == "%j-0007-7-4294967294-7-one-ann-%j-%q"
    assert file_names.fill("%A_%3a-%J-%t", **facts | {"index": 2}, step=1, task=3) == "7_002-1000074335.1-3"
    assert file_names.fill("a\\%j", **facts) == "a%j"


def test_counts_by_node():
    assert variables.repeated(variables.task_counts([2, 2, 2], 5)) == "2(x2),1"
    assert variables.task_counts([2, 8, 4], 6, 2) == [1, 3, 2]
    assert variables.task_counts([1, 1], 5) == [3, 2]
    assert variables.task_counts([4, 6], None, 2) == [2, 3]
