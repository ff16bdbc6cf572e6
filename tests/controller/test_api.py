"""The HTTP API, through a client that is not Hirsel's own."""

import http.client
import json
import re
import socket

import pytest


@pytest.fixture
def call(home):
    home.hirsel("up")
    path = next(home.path.glob("hosts/*/run")).resolve() / "api.sock"

    def call(method, route, body=None, headers=None):
        connection = http.client.HTTPConnection("hirsel")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(str(path))
            data = body if isinstance(body, bytes | None) else json.dumps(body)
            connection.request(method, route, data, headers or {})
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    return call


def test_a_request_sent_twice_with_one_token_makes_one_job(call):
    body = {"command": ["true"], "cwd": "/", "token": "once"}

    assert [call("POST", "/v1/jobs", body)[1]["id"] for _ in range(2)] == ["1", "1"]
    assert call("POST", "/v1/wait", {"jobs": ["1"], "wait": 60})[1]["tasks"] == {"succeeded": 1}
    assert [job["id"] for job in call("GET", "/v1/jobs?all=true")[1]["jobs"]] == ["1"]


def test_bad_requests_get_a_reason_and_change_nothing(call):
    good = {"command": ["true"], "cwd": "/"}
    call("POST", "/v1/jobs", good)
    for route, body, expected in [
        ("/v1/jobs", b"{", "not valid JSON"),
        ("/v1/jobs", b"[" * 100_000, "not valid JSON"),
        ("/v1/jobs", [], "JSON object"),
        ("/v1/jobs", good | {"command": "true"}, "must be a list"),
        ("/v1/jobs", good | {"command": ["a\0b"]}, "NUL"),
        ("/v1/jobs", good | {"user": "someone"}, "unknown option 'user'"),
        ("/v1/jobs", good | {"options": {"time": float("nan")}}, "--time"),
        ("/v1/jobs", good | {"options": {"gpu": {"a": 1}}}, "--gpu"),
        ("/v1/jobs", good | {"env": {"BIG": "x" * 2**22}}, "the limit is 2 MiB"),
        ("/v1/jobs/1/output", {"cursor": {"index": "x"}}, "cursor"),
        ("/v1/jobs/1/output", {"cursor": {"index": 0, "attempt": 1, "offsets": {"0.0": -5}}}, "cursor"),
        ("/v1/jobs/1/output", {"cursor": {"index": 10**30, "attempt": 1}}, "cursor"),
        ("/v1/jobs/1/stdin", {"data": "not base64!"}, "base64"),
        ("/v1/jobs/1/update", {"array": "0-5"}, "unknown option"),
        ("/v1/wait", {"jobs": 5}, "name the jobs"),
        ("/v1/wait", {"all": True, "since": [2**63, 0]}, "not one that the pool gave"),
        ("/v1/down", {"force": "yes please"}, "true or false"),
    ]:
        status, answer = call("POST", route, body)
        assert status == 400 and expected in answer["error"]["message"], (route, answer)
    assert call("GET", "/v1/nothing")[0] == call("GET", "/v1/jobs/77")[0] == 404
    assert len(call("GET", "/v1/jobs?all=true")[1]["jobs"]) == 1


def test_too_large_a_request_is_refused_before_it_is_sent(call):
    status, answer = call("POST", "/v1/jobs", b"", {"Content-Length": str(2**30)})

    assert status == 413 and "256 MiB" in answer["error"]["message"]


def answers_to(home, data):
    """All that the pool says until it closes the connection: each status, and the last body."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(str(next(home.path.glob("hosts/*/run")).resolve() / "api.sock"))
        connection.sendall(data)
        said = b"".join(iter(lambda: connection.recv(2**16), b""))
    return list(map(int, re.findall(rb"HTTP/1.1 (\d+) ", said))), said.rpartition(b"\r\n\r\n")[2]


def request(line, *headers, body=b""):
    return "\r\n".join((f"{line} HTTP/1.1", "Host: hirsel", *headers, "", "")).encode() + body


def test_one_connection_carries_chunked_expected_and_refused_requests(home):
    home.hirsel("up")
    job = b'{"command": ["true"], "cwd": "/"}'
    requests = [
        request(
            "POST /v1/jobs", "Transfer-Encoding: chunked", body=b"%x\r\n%s\r\n0\r\n\r\n" % (len(job), job)
        ),
        request("GET /v1/nothing"),
        request("POST /v1/jobs", "Expect: 100-continue", f"Content-Length: {len(job)}", body=job),
        request("GET /v1/jobs?all=true", "Connection: close"),
    ]

    statuses, body = answers_to(home, b"".join(requests))

    assert statuses == [200, 404, 100, 200, 200] and len(json.loads(body)["jobs"]) == 2
    assert answers_to(home, request("HEAD /v1/jobs")) == ([405], b"")
    assert answers_to(home, request("PUT /v1/jobs", "Expect: 100-continue", "Content-Length: 9"))[0] == [405]


@pytest.mark.parametrize("text", ["café", "caf%C3%A9"])
def test_a_query_is_utf_8_whether_or_not_it_is_escaped(home, text):
    job = home.submit("--name", "café", "true")

    _, body = answers_to(home, request(f"GET /v1/search?text={text}", "Connection: close"))

    assert [each["id"] for each in json.loads(body)["jobs"]] == [job]
