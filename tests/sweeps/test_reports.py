"""From `hirsel.report` to the table, with no pool: writing, reading, limits and sorting."""

import csv
import io
import json
import os
import subprocess
import sys
from argparse import Namespace
from collections import namedtuple
from dataclasses import make_dataclass
from datetime import timedelta
from fractions import Fraction
from pathlib import Path

import msgspec
import pytest

import hirsel
from hirsel.cli import results as command
from hirsel.client.results import columns_of, sorted_rows
from hirsel.model import limits
from hirsel.model.errors import BadRequest
from hirsel.node.keeper.results_file import ResultsFile


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("HIRSEL_RESULTS", str(tmp_path / "results"))
    return tmp_path / "results"


def read(path, data=None):
    if data is not None:
        path.write_bytes(data)
    (file := ResultsFile(os.fsencode(path))).read(final=True)
    msgspec.msgpack.encode(results := file.snapshot())
    return results.values, results.problem


def test_report_loads_nothing_of_the_pool_and_does_nothing_outside_a_job(tmp_path):
    script = """
import sys
before = set(sys.modules)
import hirsel
hirsel.report(loss=[object()])
print(*sorted(set(sys.modules) - before - {"__future__"}))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env={}, capture_output=True, text=True
    )

    assert (done.stdout, done.stderr) == ("hirsel hirsel.client hirsel.client.reporting\n", "")
    assert not list(tmp_path.iterdir())


def test_the_last_value_of_each_name_is_kept(path):
    hirsel.report(loss=1, best=0.5, test={"loss": 1, "f1": 2})
    hirsel.report({"val/loss": float("nan")}, loss=Fraction(1, 4), values=Path("a"), test={"loss": 3})
    hirsel.report(done=True, nothing=None, low=float("-inf"), huge=2**70, odd="\udcff")

    assert read(path) == (
        {"loss": 0.25, "best": 0.5, "test.loss": 3, "test.f1": 2, "val/loss": "NaN", "values": "a"}
        | {"done": True, "nothing": None, "low": "-Infinity", "huge": str(2**70), "odd": "\\udcff"},
        None,
    )


def test_numpys_scalars_are_numbers_and_an_array_costs_only_itself(path):
    numpy = pytest.importorskip("numpy")

    hirsel.report(a=numpy.float32(0.5), b=numpy.int64(3), c=numpy.ones(1), curve=numpy.ones(9))

    values, problem = read(path)
    assert values == {"a": 0.5, "b": 3, "c": 1.0} and "'curve' was not kept" in problem


def test_whatever_has_names_is_a_dict_and_a_bad_value_costs_only_itself(path):
    numpy = pytest.importorskip("numpy")
    scores = make_dataclass("Scores", ["f1", "took"])(numpy.longdouble(0.5), timedelta(minutes=1))
    loop = {"x": 1}
    loop["again"] = loop

    hirsel.report(scores, recall={numpy.int64(3): 0.25, (1, 2): 1}, loop=loop)
    hirsel.report(args=Namespace(lr=0.1), test=namedtuple("Test", "p")(2))

    values, problem = read(path)
    assert values == (
        {"f1": 0.5, "took": 60, "recall.3": 0.25, "recall.(1, 2)": 1, "loop.x": 1}
        | {"args.lr": 0.1, "test.p": 2}
    )
    assert "'loop.again' was not kept" in problem


@pytest.mark.parametrize("unnamed", [0.0, "loss", [1, 2], type("Tensor", (), {"__bool__": None})()])
def test_a_value_with_no_name_only_warns(path, unnamed):
    with pytest.warns(RuntimeWarning, match="has no names"):
        hirsel.report(unnamed)


def test_numbers_are_read_as_printf_and_bc_write_them(path):
    line = rb'{"a": .5, "b": -.25, "c": -nan, "d": inf, "e": -Inf, "f": 1.5, "nan": "\" inf .5"}'

    assert read(path, line) == (
        {"a": 0.5, "b": -0.25, "c": "NaN", "d": "Infinity", "e": "-Infinity", "f": 1.5, "nan": '" inf .5'},
        None,
    )


def test_reports_with_no_newline_are_seen_while_the_task_runs(path):
    file = ResultsFile(os.fsencode(path))
    path.write_bytes(b'{"step": 1}{"step": 2}')

    assert file.read(final=False) and file.snapshot().values == {"step": 2}


def test_one_long_object_may_be_written_over(path):
    file = ResultsFile(os.fsencode(path))
    for step in (1, 10):
        path.write_text(json.dumps({"step": step, "curve": [0.5] * 20_000}, indent=2) + "\n")
        assert file.read(final=False) and file.snapshot().values == {"step": step}


def test_a_report_that_cannot_be_written_only_warns(path):
    path.mkdir()

    with pytest.warns(RuntimeWarning, match="could not report"):
        hirsel.report(loss=1)
    assert read(path) == ({}, "$HIRSEL_RESULTS is not a plain file")


@pytest.mark.parametrize(
    "data",
    [
        b'\xef\xbb\xbf{"a": 0}\r\n\r\n  {"a": 1, "b": "\xc3\xa9"}',
        b'{"a": 1}\r{"b": "\\u00e9"}\r',
        b'{\n  "a": 1,\n  "b": "\xc3\xa9"\n}\n',
        b'{\n  "a": 1\n}\n{\r\n\t"b": 0\r\n}{\n  "b": "\xc3\xa9"\n}',
        b'{"a": 0}{"a": 1} {"b": "\xc3\xa9"}',
    ],
)
def test_the_file_reads_alike_however_it_was_written(path, data):
    assert read(path, data) == ({"a": 1, "b": "é"}, None)


@pytest.mark.parametrize(
    "bad", [b"loss=1", b"[1]", b'{"a": 1} x', b'{"a":1}' * 40_000, b'{"a": "\xff"}', b'{"a":' * 99999]
)
@pytest.mark.parametrize("times", [1, 3])
def test_a_bad_line_costs_only_itself_and_is_quoted(path, bad, times):
    values, problem = read(path, b'{"x": 1}\n' + (bad + b"\n") * times + b'{"y": 2}\n')

    assert values == {"x": 1, "y": 2} and f"not one JSON object in UTF-8: '{bad[:4].decode()}" in problem


@pytest.mark.parametrize(
    ("reported", "count", "problem"),
    [
        ({f"n{at}": at for at in range(1005)}, 1000, "'n999' was not kept: the limit for one task is 1,000"),
        ({f"n{at}": "x" * 1000 for at in range(200)}, 100, "names and values is 100,000 characters"),
        ({"a": "x" * 1001}, 1, "the limit for a text is 1,000"),
        ({"a" * 129: 1}, 1, "1 to 128 characters"),
    ],
)
def test_what_is_past_a_limit_is_dropped_and_known_names_still_change(path, reported, count, problem):
    hirsel.report(loss=1)
    hirsel.report(reported)
    hirsel.report(loss=2)

    values, found = read(path)
    assert values["loss"] == 2 and len(values) == count and problem in found


def test_a_flood_keeps_its_first_and_its_last_lines(path):
    flood = b"y\n" * limits.MAX_RESULTS_RATE

    values, problem = read(path, b'{"first": 1}\n' + flood + b'{"last": 2}\n')

    assert values == {"first": 1, "last": 2} and problem


def test_a_long_file_is_followed_through_a_half_line_and_a_rewrite(path):
    file = ResultsFile(os.fsencode(path))
    path.write_bytes(b"".join(b'{"step": %d}\n' % step for step in range(9000)) + b'{"step": 90')
    assert file.read(final=False) and file.snapshot().values == {"step": 8999}
    assert not file.read(final=False)

    with path.open("ab") as appended:
        appended.write(b"00}\n")
    assert file.read(final=False) and file.snapshot().values == {"step": 9000}

    path.write_bytes(b'{"loss": 1}\n')
    assert file.read(final=False)
    assert (file.snapshot().values, file.snapshot().problem) == ({"step": 9000, "loss": 1}, None)


def table(*rows):
    rest = dict.fromkeys(("peak_ram_bytes", "peak_gpu_memory_bytes", "index"))
    return [
        {"id": f"1.{at}", "state": "failed", "parameters": given, "values": got, "run_seconds": -at} | rest
        for at, (given, got) in enumerate(rows)
    ]


@pytest.mark.parametrize(
    ("sort", "descending", "order"),
    [
        ("loss", False, [3, 2, 4, 0, 1]),
        ("LOSS", True, [4, 2, 3, 0, 1]),
        ("-loss", False, [4, 2, 3, 0, 1]),
        ("lr", False, [2, 1, 0, 4, 3]),
        ("time", False, [4, 3, 2, 1, 0]),
        ("id", True, [4, 3, 2, 1, 0]),
        ("index", True, [4, 3, 2, 1, 0]),
    ],
)
def test_numbers_sort_as_numbers_and_rows_with_none_come_last(sort, descending, order):
    losses = [{"loss": "NaN"}, {}, {"loss": 10}, {"loss": 9.5}, {"loss": "Infinity"}]
    rows = table(*zip(({"lr": lr} for lr in ("10", "9", "1e-3", "b", "A")), losses, strict=True))

    assert [rows.index(row) for row in sorted_rows(rows, sort, descending)] == order


def test_a_name_that_is_taken_gets_its_group_before_it():
    rows = table(({"id": "a", "lr": "1"}, {"lr": 2, "state": 0}), ({"id": "b", "lr": "2"}, {"lr": 1}))

    headings = [column.heading for column in columns_of(rows)]
    assert headings[:6] == ["id", "state", "parameters.id", "lr", "values.lr", "values.state"]
    assert sorted_rows(rows, "values.lr", False) == rows[::-1]
    with pytest.raises(BadRequest, match="did you mean lr"):
        sorted_rows(rows, "lrr", False)


def test_text_stays_text_in_the_csv_and_numbers_stay_as_typed(capfd):
    given = {"a": "=1+1", "b": "1e-3", "c": "007", "d": "-5", "e": "1" * 20, "=f": "x,y"}
    command._show_csv(table((given, {"@g": "-2+3", "h": -0.5, "i": "12"})))

    heading, row = csv.reader(io.StringIO(capfd.readouterr().out))
    assert heading[2:11] == ["a", "b", "c", "d", "e", "'=f", "'@g", "h", "i"]
    assert row[2:11] == ["'=1+1", "1e-3", "'007", "-5", "'" + "1" * 20, "x,y", "'-2+3", "-0.5", "'12"]


def test_the_text_table_is_aligned_and_holds_no_control_code(capfd):
    command._show_text(table(({"a": "日本"}, {"b": "\x1b[2J", "c": 1 / 3}), ({"a": "x"}, {"c": True})))

    assert capfd.readouterr().out.splitlines() == [
        "ID   STATE   a     b        c         TIME",
        "1.0  failed  日本  \\x1b[2J  0.333333  0s",
        "1.1  failed  x     -        true      0s",
    ]
