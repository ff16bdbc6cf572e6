"""A request that would swell once parsed is refused before it is."""

import json
import tracemalloc

import pytest

import hirsel
from hirsel.model.errors import BadRequest
from hirsel.transport.json_limits import check_value_count


@pytest.mark.parametrize("item", [b"{}", b"[]", b"0.5", b'"ab"', b'{"a":"\\\\"}'])
def test_millions_of_values_are_refused_in_little_memory(item):
    body = b'{"command":[' + (item + b",") * 3_000_000 + b"0]}"
    tracemalloc.start()
    with pytest.raises(BadRequest, match="500,000 JSON values"):
        check_value_count(body, has_lines=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert peak < 20 * 2**20


def test_lines_may_be_many_and_hold_anything_but_may_not_be_objects():
    lines = ['{"a": [1, 2], "b": "\\\\"}' + "\\" * (number % 3) for number in range(600_000)]

    check_value_count(json.dumps({"lines": lines}).encode(), has_lines=True)
    with pytest.raises(BadRequest):
        check_value_count(json.dumps({"lines": [{}] * 600_000}).encode(), has_lines=True)
    with pytest.raises(BadRequest, match="UTF-8"):
        check_value_count(json.dumps({"lines": [{}] * 600_000}).encode("utf-16"), has_lines=True)


def test_the_pool_refuses_such_a_request(home):
    home.hirsel("up")
    with hirsel.connect(home.path) as pool, pytest.raises(BadRequest, match="JSON values"):
        pool.request("POST", "/v1/jobs", {"command": [{}] * 600_000})
