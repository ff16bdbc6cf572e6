"""What `--grid` and `--each-row` give each task, with no pool."""

import itertools
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hirsel.client.submission import submission
from hirsel.model import limits
from hirsel.model.errors import BadRequest
from hirsel.model.jobs import array_indices, grids
from hirsel.model.jobs.submission import parse_submission


@pytest.fixture(autouse=True, scope="module")
def no_config(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        yield


def submitted(*words, **options):
    return parse_submission(submission(["run", *words], "/", {}, options))


def arguments(job, index):
    parameters = grids.Parameters(job.command.sweep, lambda at: job.lines[at], bytes).of(index)
    return [word.decode() for word in job.command.arguments(index, None, parameters)[1:]]


def tasks(*words, **options):
    job = submitted(*words, **options)
    return [arguments(job, index) for index in array_indices.each(job.spec.array)]


@pytest.mark.parametrize(
    ("listed", "values"),
    [
        ("0.1, 1e-3 ,-1", ["0.1", "1e-3", "-1"]),
        ("0-2,a,7-7,b,c,10-20:5", ["0", "1", "2", "a", "7", "b", "c", "10", "15", "20"]),
        ("-1-1,08-10", ["-1", "0", "1", "08", "09", "10"]),
        ("2026-01-31,a=b,resnet-50", ["2026-01-31", "a=b", "resnet-50"]),
        ('[64,64],(1,[2,3]),{"a":1,"b":2}', ["[64,64]", "(1,[2,3])", '{"a":1,"b":2}']),
        ('"0-4", "a,b","","say ""hi""","["', ["0-4", "a,b", "", 'say "hi"', "["]),
    ],
)
def test_values_are_listed_or_ranges_and_are_otherwise_left_as_typed(listed, values):
    assert tasks("{x}", grid=f"x={listed}") == [[value] for value in values]


texts = st.text(st.characters(exclude_characters="\0", exclude_categories=["Cs"]), max_size=5)
axes = st.lists(texts, min_size=1, max_size=3) | st.builds(
    range, st.integers(-3, 0), st.integers(1, 3), st.integers(1, 3)
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(axes, min_size=1, max_size=3))
def test_any_grid_from_python_is_its_product_in_order(lists):
    grid = {f"p{at}": values for at, values in enumerate(lists)}

    found = tasks(*(f"{{{name}}}" for name in grid), grid=grid)

    assert found == [list(map(str, each)) for each in itertools.product(*lists)]


def test_a_million_combinations_are_stored_as_their_axes():
    job = submitted("{a}", "{b}", grid={"a": range(500_000), "b": "x,y"})

    assert job.spec.array == [(0, 1_000_000, 1)] and job.lines is None
    assert len(msgspec.msgpack.encode(job.command.sweep)) < 200
    assert arguments(job, 999_999) == ["499999", "y"]
    assert job.spec.needs.keeper.option == "--grid"


def test_each_row_is_repeated_for_the_grid():
    rows = [{"model": "a", "lr": 0.1}, {"lr": 0.2, "model": "b"}]

    found = tasks("{model}/{lr}/{seed}/{index}", each_row=rows, grid="seed=0-1")

    assert found == [["a/0.1/0/0"], ["a/0.1/1/1"], ["b/0.2/0/2"], ["b/0.2/1/3"]]


def test_only_a_parameters_own_placeholder_is_replaced_and_only_once():
    words = ["${lr}{lr}", "${x:-{lr}}", '{"lr": {lr}}', "{print $1}", "{}", "{model.size}", "{größe}"]
    options = {"grid": ["lr=1", "model.size={lr}", "größe=3"]}

    assert tasks(*words, **options) == [["${lr}1", "${x:-1}", '{"lr": 1}', "{print $1}", "{}", "{lr}", "3"]]
    assert submitted(*words, **options).warnings == ()


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("LR", "lr"),
        ("rl", "lr"),
        ("lrr", "lr"),
        ("lr:.3f", "lr"),
        ("batch-size", "batch_size"),
        ("sed", "seed"),
    ],
)
def test_a_near_miss_is_left_alone_with_a_warning(typed, name):
    job = submitted(f"{{{typed}}}", "{loss}", grid=f"{name}=1")

    assert arguments(job, 0) == [f"{{{typed}}}", "{loss}"]
    assert job.warnings == (
        f"{{{typed}}} names no parameter, and is left as it is; did you mean {{{name}}}?",
    )


@pytest.mark.parametrize(
    ("word", "options", "warning"),
    [
        ("${lr}", {"grid": "lr=1"}, "no argument has {lr}, so no task is given that; ${lr} belongs to the"),
        ("x", {"each_row": [{"a": 1, "b": 2}]}, "no argument has {a}, {b}"),
        ("{lr}", {"grid": "lr=1", "env": "LR={lr}"}, "{lr} is replaced only in the command"),
        ("{lr}", {"grid": "lr=1", "name": "run-{lr}"}, "{lr} is replaced only in the command"),
        *(("{a}", {"grid": f"a={x}"}, f"the one value '{x}'") for x in ("1 2", "0:5", "{0..3}", "0.1-0.5")),
        *(
            ("{a}", {"each_row": [{"a": 1}, {"a": x}]}, "for {a}, as it is; if that is a number")
            for x in ("0,1", "1,00E-04", "1,000,000", "10\u202f000", "1'000.5", "1.000.000", "1.234,5", "5 %")
        ),
        *(("{a}", {"each_row": [{"a": x}]}, "a formula's error") for x in ("#N/A", "#DIV/0!", "#WERT!")),
        ("{a}", {"each_row": [{"a": "GB"}, {"a": 1}, {"a": 2}]}, "'GB', looks like a row of units"),
        ("{a}", {"each_row": [{"a": 1}, {"a": 2}, {"a": "Source: lab"}]}, "a row of notes"),
        *(("{a}", {"each_row": [{"a": 1}, {"a": x}]}, "a row of totals") for x in ("Total", "Summe", "合計")),
    ],
)
def test_what_is_likely_a_mistake_gets_a_warning(word, options, warning):
    (found,) = submitted(word, **options).warnings

    assert warning in found


@pytest.mark.parametrize(
    ("word", "options"),
    [
        ("{a}", {"each_row": [{"a": x, "unused": "0,1"} for x in ("192.168.100.200", "#fff", "1.000")]}),
        ("{a}", {"each_row": [{"a": x} for x in ("None", 5, 10, "auto")]}),
        ("{a}", {"grid": "a=2026-01-31"}),
        ("{port}", {"grid": "port=1"}),
        ("{port}{ports}", {"grid": "ports=1", "port": 0}),
    ],
)
def test_what_is_likely_meant_gets_no_warning(word, options):
    assert submitted(word, **options).warnings == ()


def test_a_parameter_cannot_take_the_place_of_the_jobs_port():
    with pytest.raises(BadRequest, match="Hirsel's own port"):
        submitted("{port}", grid="port=1", port=0)


def test_a_tensor_in_a_grid_is_its_number():
    torch = pytest.importorskip("torch")

    assert tasks("{a}", grid={"a": torch.tensor([0.5, 2])}) == [["0.5"], ["2.0"]]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"grid": "lr"}, "must be written like"),
        ({"grid": "lr="}, "must be written like"),
        ({"grid": "=1"}, "cannot be a parameter's name"),
        ({"grid": "{lr}=1"}, "cannot be a parameter's name"),
        ({"grid": "lr=1,,2"}, "an empty value"),
        ({"grid": "lr=1,"}, "an empty value"),
        ({"grid": "lr=4-0"}, "runs backwards"),
        ({"grid": "lr=0-4:0"}, "a step of 0"),
        ({"grid": "lr=[1,2"}, "leaves a bracket open"),
        ({"grid": 'lr="1,2'}, "does not end with one"),
        ({"grid": 3}, "must be text"),
        ({"grid": {"lr": []}}, "no values for 'lr'"),
        ({"grid": ["lr=1", "lr=2"]}, "given twice"),
        ({"grid": "lr=1", "each_row": [{"lr": 1}]}, "given twice"),
        ({"grid": ["a=1-9999", "b=1-9999"]}, "the limit is 10,000,000"),
        ({"grid": [f"p{at}=1-999999999999999" for at in range(1000)]}, "too many tasks"),
        ({"grid": "lr=1", "array": "0-3"}, "neither --array nor"),
        ({"each_row": [{"lr": 1}], "each_line": ["a"]}, "neither --array nor"),
        ({"grid": "index=5"}, "rename the parameter"),
        ({"grid": "name=a", "output": "{name}.log"}, "rename the parameter"),
        ({"grid": "lr=1", "output": "{rate}.log"}, "unknown field"),
        ({"each_row": []}, "a list of dicts"),
        ({"each_row": [{"a": 1}, {"b": 1}]}, r"each_row\[1\] has 'a'"),
        ({"each_row": [{"a": "x" * 2**17}]}, "row 2 of --each-row has 131,072 bytes"),
    ],
)
def test_a_bad_sweep_is_refused_with_its_cause(options, problem):
    with pytest.raises(BadRequest, match=problem):
        submitted("{index}", **options)


CLEAN = 'model,learning rate,note\nvit,0.1,"a, b; c"\nzoë,1e-3,\n'
SAVED = {
    "clean": CLEAN.encode(),
    "excel": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": "model\tlearning rate\tnote\nvit\t0.1\ta, b; c\nzoë\t1e-3\t\n".encode("utf-16"),
    "semicolons": 'model;learning rate;note\nvit;0.1;"a, b; c"\nzoë;1e-3;\n'.encode(),
    "declared": 'sep=;\nmodel;learning rate;note\nvit;0.1;"a, b; c"\nzoë;1e-3;'.encode(),
    "title": ("Runs for March,,\n,,\n" + CLEAN + ",,\n\n").encode(),
    "spaces": 'model , learning rate, note\n vit, 0.1 , "a, b; c"\nzoë,1e-3,\n'.encode(),
    "empty columns": 'model,learning rate,note,,\nvit,0.1,"a, b; c",,\nzoë,1e-3,,,\n'.encode(),
    "wrapped": CLEAN.replace("learning rate", '"learning\xa0\nrate"').encode(),
    "pandas": ',model,learning rate,note\n0,vit,0.1,"a, b; c"\n1,zoë,1e-3,\n'.encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_csv_reads_alike_however_it_was_saved(tmp_path, form):
    (path := tmp_path / "runs.csv").write_bytes(SAVED[form])

    found = tasks("{model}", "{learning rate}", "{note}", each_row=path)

    assert found == [["vit", "0.1", "a, b; c"], ["zoë", "1e-3", ""]]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"a,b\n1,2\n\n3\n", "row 4: it has 1 value, but the header has 2"),
        (b"a,b\n1,2,3\n", "row 2: it has 3 values, but the header has 2; a value that holds ','"),
        (b'a,b\n1,2\n"3,4\n5,6\n', "row 3: .* is a quote left open"),
        (b"a,a\n1,2\n", "row 1: there are two columns called 'a'"),
        (b"a,,b\n1,2,3\n", "row 2: '2' is in a column that has no name"),
        (b"a,b\n1,2\na,b\n", "row 3: it repeats the header"),
        (b"a,b\n1,caf\xe9\n", "row 2: it is not UTF-8"),
        (b"a,b\n", "no rows under its header"),
        (b"\n,\n", "has no header"),
        (b"PK\3\4\0\0", "not plain text"),
    ],
)
def test_a_bad_row_is_named(tmp_path, data, problem):
    (path := tmp_path / "runs.csv").write_bytes(data)

    with pytest.raises(BadRequest, match=problem):
        submitted("{a}", each_row=str(path))


def test_a_workbook_is_told_to_be_saved_as_csv():
    with pytest.raises(BadRequest, match="save its sheet as CSV"):
        submitted("{a}", each_row="Runs.XLSX")


def test_too_many_rows_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("hirsel.config.csv_files.MAX_ROWS", 2)
    Path(path := tmp_path / "runs.csv").write_text("a\n1\n2\n3\n")

    with pytest.raises(BadRequest, match="more than the limit of 2 rows"):
        submitted("{a}", each_row=path)
    assert limits.MAX_ROWS < limits.MAX_REQUEST_VALUES  # or a file within the limit could not be sent
