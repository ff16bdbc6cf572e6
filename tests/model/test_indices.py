import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hirsel.model.errors import BadRequest
from hirsel.model.jobs import array_indices
from hirsel.model.limits import MAX_ARRAY_LENGTH, MAX_ARRAY_RANGES

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
spans = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 12), st.integers(1, 4)), min_size=1, max_size=8)


def written(spans):
    text = ",".join(f"{first}-{first + length}:{step}" for first, length, step in spans)
    return text, {index for first, length, step in spans for index in range(first, first + length + 1, step)}


@pytest.mark.parametrize(
    ("text", "listed", "at_once"),
    [
        ("0-3", [0, 1, 2, 3], None),
        (7, [7], None),
        ("9, 1, 4-5", [1, 4, 5, 9], None),
        ("0-9:4%2", [0, 4, 8], 2),
        ("1-3,2-4,3", [1, 2, 3, 4], None),
        ("008-010", [8, 9, 10], None),
    ],
)
def test_arrays(text, listed, at_once):
    runs, limit = array_indices.parse_array(text)

    assert (list(array_indices.each(runs)), limit) == (listed, at_once)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("9-0", "runs backwards; did you mean 0-9"),
        ("0-9%0", "needs a number above 0 after the %"),
        ("0-9%", "needs a number above 0 after the %"),
        ("0-9:0", "is not a list of indices"),
        ("0..9", "is not a list of indices"),
        ("1,,2", "is not a list of indices"),
        ("1 2 3", "is not a list of indices"),
        ("-1", "is not a list of indices"),
        ("", "is not a list of indices"),
        (f"0-{MAX_ARRAY_LENGTH}", "has 10,000,001 tasks; the limit is 10,000,000"),
    ],
)
def test_a_wrong_array_is_named(text, message):
    with pytest.raises(BadRequest, match=f"^--array '{text}' {message}"):
        array_indices.parse_array(text)


def test_the_longest_array_is_one_run():
    assert array_indices.parse_array(f"1-{MAX_ARRAY_LENGTH}") == ([(1, MAX_ARRAY_LENGTH + 1, 1)], None)


@pytest.mark.parametrize(("step", "text"), [(1, "0-999"), (3, "0-999:3")])
def test_indices_listed_one_by_one_are_joined(step, text):
    runs, _ = array_indices.parse_array(",".join(map(str, range(0, 1000, step))))

    assert array_indices.format_runs(runs) == text


def test_too_many_separate_ranges_are_refused():
    with pytest.raises(BadRequest, match="100,001 separate ranges; the limit is 100,000"):
        array_indices.parse_array(",".join(f"{at * 3}-{at * 3 + 1}" for at in range(MAX_ARRAY_RANGES + 1)))


@seeded
@given(spans, st.integers(-1, 55))
def test_runs_hold_what_a_set_would(spans, after):
    text, expected = written(spans)
    runs, _ = array_indices.parse_array(text)

    assert array_indices.count(runs) == len(expected)
    assert list(array_indices.each(runs, after)) == sorted(index for index in expected if index > after)
    assert {index for index in range(60) if array_indices.contains(runs, index)} == expected
    assert set(array_indices.each(array_indices.parse_array(array_indices.format_runs(runs))[0])) == expected
    assert set(array_indices.each(array_indices.runs_of(sorted(expected)))) == expected


@seeded
@given(spans, st.lists(st.integers(0, 52), unique=True))
def test_indices_may_be_taken_out_and_put_back(spans, taken):
    text, expected = written(spans)
    runs, _ = array_indices.parse_array(text)
    taken = [index for index in taken if index in expected]

    for index in taken:
        array_indices.remove(runs, index)
    assert list(array_indices.each(runs)) == sorted(expected.difference(taken))

    array_indices.merge(runs, [(index, index + 1, 1) for index in taken])
    assert list(array_indices.each(runs)) == sorted(expected)
    assert all(array_indices.contains(runs, index) for index in expected)
