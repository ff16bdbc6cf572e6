"""The dashboard's process: whom it answers, and when it starts and ends."""

import asyncio
import hashlib
import json
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlsplit

import psutil

from hirsel.dashboard.relay import Relay
from hirsel.home.layout import Home
from rigs.browser import fetch
from rigs.pools import PYTHON, alive, eventually


def test_only_the_key_from_its_own_origin_and_name_is_answered(home):
    job = home.submit("sleep", "600")
    link = home.json("dashboard", "--url", "https://lab.example/hirsel")
    assert link["url"].startswith("https://lab.example/hirsel/#key=")
    url, cancel = (
        f"http://127.0.0.1:{link['port']}/#{urlsplit(link['url']).fragment}",
        f"/v1/jobs/{job}/cancel",
    )

    assert (
        fetch(url, "/v1/status", signed_in=False)[0] == fetch(url, cancel, "POST", X_Hirsel_Key="é")[0] == 401
    )
    for wrong in (
        {"Host": "evil.example"},
        {"Host": "localhost.evil.example:80"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec_Fetch_Site": "same-site"},
    ):
        assert fetch(url, "/v1/status", **wrong)[0] == fetch(url, cancel, "POST", **wrong)[0] == 403, wrong
    for right in (
        {"Host": "localhost:9"},
        {"Host": "[::1]:9"},
        {"Host": "lab.example"},
        {"Origin": "https://lab.example"},
    ):
        assert fetch(url, "/v1/status", **right)[0] == 200, right
    for method, path in (
        ("POST", "/v1/jobs"),
        ("POST", "/v1/tokens"),
        ("POST", "/v1/down"),
        ("GET", "/v1/tokens"),
    ):
        assert fetch(url, path, method)[0] == 403, path
    assert fetch(url, "/../__init__.py", signed_in=False)[0] == 404 and fetch(url, "/", "PUT")[0] == 405
    policy = fetch(url, "/", signed_in=False)[1]["Content-Security-Policy"]
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert home.show(job)["state"] != "cancelled"


def test_racing_starts_share_one_process_which_ends_with_the_pool(home):
    assert "no pool is running" in home.refused("dashboard", status=125)
    home.hirsel("up")
    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(lambda _: home.json("dashboard"), range(3))
    assert others == [first, first]
    assert {each.laddr.ip for each in psutil.Process(first["pid"]).net_connections("tcp")} == {"127.0.0.1"}
    assert "ssh -NL" in home.hirsel("dashboard").stderr
    assert "other options" in home.refused("dashboard", "--listen", "127.0.0.1:1")

    home.hirsel("down", "--keep-jobs")
    assert fetch(first["url"], "/v1/me")[0] == 503
    home.hirsel("up")
    eventually(lambda: fetch(first["url"], "/v1/me")[0] == 200)
    home.hirsel("down")
    eventually(lambda: not alive(first["pid"]))


def test_bad_options_are_named_and_tls_has_the_fingerprint_that_was_printed(home):
    home.hirsel("up")
    (home.folder / "junk.pem").write_text("junk")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in home.refused("dashboard", "--listen", taken.getsockname()[1])
    assert "must be like" in home.refused("dashboard", "--url", "lab.example")
    assert "in PEM" in home.refused("dashboard", "--cert", "junk.pem")
    assert "No such file" in home.refused("dashboard", "--cert", "none.pem")

    link = home.json("dashboard", "--tls")

    shown = ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(("127.0.0.1", link["port"])))
    assert hashlib.sha256(shown).hexdigest() == link["fingerprint"] and fetch(link["url"], "/v1/me")[0] == 200


def test_in_the_foreground_it_prints_its_link_and_ends_on_a_signal(home):
    home.hirsel("up")
    with home.start("dashboard", "--foreground") as process:
        assert fetch(process.stdout.readline().strip(), "/v1/me")[0] == 200
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == ""


def test_a_browser_that_reads_nothing_holds_up_nobody(home):
    home.hirsel("run", "sh", "-c", "head -c 3000000 /dev/zero")
    link = home.json("dashboard")
    key = urlsplit(link["url"]).fragment.removeprefix("key=")
    request = f"POST /v1/jobs/1/output HTTP/1.1\r\nHost: localhost\r\nX-Hirsel-Key: {key}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", link["port"])) as stuck:
        stuck.sendall(request.encode() * 50)
        assert stuck.recv(12) == b"HTTP/1.1 200"

        assert home.hirsel("run", "echo", "hi").stdout == "hi\n"
        assert json.loads(fetch(link["url"], "/v1/search")[2])["total"] == 2


def test_many_browsers_cost_the_pool_one_request(monkeypatch):
    relay, asked = Relay(Mock(token=None)), []
    monkeypatch.setattr(relay, "_ask", lambda method, path, *_: asked.append(path) or path)
    monkeypatch.setattr("hirsel.dashboard.relay.FRESH_FOR", 3600)

    async def browse():
        answers = await asyncio.gather(*(relay.look(path) for path in ("/a", "/b") * 20))
        relay.forget()
        await relay.look("/a")
        return [answer for answer, _ in answers]

    with ThreadPoolExecutor(1) as apart:  # Playwright may have a loop on this thread
        assert apart.submit(asyncio.run, browse()).result() == ["/a", "/b"] * 20
    assert sorted(asked) == ["/a", "/a", "/b"]


def test_in_a_shared_pool_it_has_tls_and_only_its_users_rights_and_ends_with_the_pool(team):
    root = team.start("--simulate", "t4")
    team.join("b")
    alice, bob = team.user("alice"), team.user("bob", on="b")
    alice.until(alice.submit("--gpu", "1", "sh", "-c", "sleep 600 # secret"), "running")
    alice.submit("--gpu", "1", "echo", "secret")
    own = bob.submit("sleep", "600")
    dashboards = [bob.json("dashboard"), alice.json("dashboard")]
    url = dashboards[0]["url"]

    def call(path, method="GET"):
        program = (
            "import http.client, ssl, sys; host, key, method, path = sys.argv[1:]\n"
            "c = http.client.HTTPSConnection(host, context=ssl._create_unverified_context())\n"
            "c.request(method, path, None, {'X-Hirsel-Key': key})\n"
            "r = c.getresponse(); print(r.status, r.read().decode())"
        )
        link = urlsplit(url)
        return alice.execute(PYTHON, "-c", program, link.netloc, link.fragment[4:], method, path).stdout

    assert url.startswith("https://") and '"user":"bob"' in call("/v1/me")
    for path in ("/v1/overview", "/v1/search", "/v1/jobs/1"):
        assert '"user":"alice"' in (answer := call(path)) and "secret" not in answer, path
    assert call("/v1/jobs/1/cancel", "POST")[:3] == call("/v1/jobs/1/output", "POST")[:3] == "403"
    for verb in ("exec", "forward", "steps", "steps/start", "channel/read"):
        assert call(f"/v1/jobs/{own}/{verb}", "POST")[:3] in ("403", "404", "405"), verb
    assert call(f"/v1/jobs/{own}/cancel", "POST")[:3] == "200"

    assert all(alive(each["pid"]) for each in dashboards)
    root.hirsel("down", "--force")
    eventually(lambda: not any(alive(each["pid"]) for each in dashboards))


def test_between_allocations_it_shows_and_cancels_jobs_and_gives_no_metrics(home):
    home.hirsel("run", "echo", "hi")
    home.hirsel("down")
    record = Path(Home(str(home.path)).controller_record)
    record.write_text(json.dumps(json.loads(record.read_text()) | {"slurm": {"job": "7"}}))
    job = home.submit("true")
    url = home.json("dashboard")["url"]

    pool = json.loads(fetch(url, "/v1/overview")[2])

    assert "no allocation" in pool["paused"] and [each["id"] for each in pool["waiting"]] == [job]
    assert fetch(url, "/metrics", signed_in=False, Authorization="Bearer wrong")[0] == 503
    assert json.loads(fetch(url, f"/v1/jobs/{job}/cancel", "POST")[2])["state"] == "cancelled"
    assert json.loads(fetch(url, "/v1/search")[2])["total"] == 2
