"""The client against a stand-in for a controller that is handing the pool over."""

import contextlib
import errno
import itertools
import json
import socketserver
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

import hirsel
from hirsel.client import down_watch, http, line

MOVED = 503, {"error": {"code": "moved", "message": "the pool is starting in allocation 7"}}


@pytest.fixture
def pool_that_answers(tmp_path, monkeypatch):
    monkeypatch.delenv("HIRSEL_TOKEN", raising=False)
    monkeypatch.chdir(tmp_path)  # a socket's path must be short

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            status, answer = next(server.answers)
            body = json.dumps(answer).encode()
            self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body))

    with socketserver.UnixStreamServer("api.sock", Handler) as server, hirsel.Pool("./api.sock") as pool:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

        def answering(answers):
            server.answers = iter(answers)
            return pool

        yield answering
        server.shutdown()


def test_a_call_is_made_again_once_the_pool_has_moved(pool_that_answers):
    assert pool_that_answers([MOVED, MOVED, (200, {"nodes": []})]).status() == {"nodes": []}


def test_a_pool_that_never_finishes_moving_is_unavailable(pool_that_answers, monkeypatch):
    monkeypatch.setattr(line, "REQUEST_TIMEOUT", 0.2)

    with pytest.raises(hirsel.Unavailable, match="starting in allocation 7"):
        pool_that_answers(itertools.repeat(MOVED)).status()


def test_a_watch_that_was_refused_hears_of_down_once_the_controller_is_upgraded(
    pool_that_answers, monkeypatch
):
    monkeypatch.setattr(down_watch, "_PAUSE_AFTER_REFUSAL", 0)
    refused = 404, {"error": {"code": hirsel.NotFound.code, "message": "there is no route GET /v1/down"}}
    pool = pool_that_answers(itertools.chain([refused], itertools.repeat((200, {"down": True}))))
    heard = threading.Event()

    with contextlib.closing(down_watch.DownWatch(pool._line, heard.set)):
        assert heard.wait(30) and pool._line.told_of_down


@pytest.mark.parametrize(
    ("error", "timeout", "words"),
    [
        (TimeoutError("timed out"), 5, "gave no answer within 5 s"),
        (TimeoutError(errno.ETIMEDOUT, "Connection timed out"), None, "broke.*Connection timed out"),
    ],
    ids=["the request's timeout", "TCP's keepalive"],
)
def test_a_silent_controller_is_unavailable_whoever_gives_up_on_it(error, timeout, words):
    endpoint = Mock(token=None)
    endpoint.open().recv.side_effect = error

    with pytest.raises(hirsel.Unavailable, match=words):
        http.ask(endpoint, "GET", "/v1/status", timeout=timeout)


def test_threads_that_lose_the_controller_together_start_it_one_at_a_time(tmp_path, monkeypatch):
    inside, seen = [], []

    def launch(*_):
        inside.append(1)
        time.sleep(0.01)
        seen.append(len(inside))
        inside.pop()

    monkeypatch.delenv("HIRSEL_TOKEN", raising=False)
    monkeypatch.setattr(line, "launch", launch)
    shared = line.Line(tmp_path)
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: shared._launch(), range(8)))

    assert seen == [1] * 8
