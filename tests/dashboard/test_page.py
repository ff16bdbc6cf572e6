"""The page in real Chromium, against live pools."""

import getpass
import http.server
import os
import re
import threading
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect

from hirsel.model.units import GIB, format_size
from rigs.browser import go
from rigs.pools import PYTHON, kill
from rigs.sysfs import V100

USER = getpass.getuser()
SLEEP = ("sleep", "600")
HOSTILE = "<img src=x onerror=alert(1)></td><script>alert(2)</script>"


def link(home, *options):
    return home.json("dashboard", *options)["url"]


def tile(page, name):
    return page.locator(f'[data-tile="{name}"] .value')


def test_a_vgpu_and_a_job_change_the_open_page_to_the_numbers_of_status(
    new_home, open_page, sysfs, libvirt, nvml, cards
):
    sysfs.add_mdev_card("0000:af:00.0", V100)
    libvirt.define("render1")
    nvml.add_card().enable_mig("a100-40gb")
    home = new_home(env=sysfs.env | libvirt.env | nvml.env | {"CUDA_VISIBLE_DEVICES": None})
    home.hirsel("up", "--cpus", "4")
    page = open_page(link(home))
    expect(page.get_by_text("hirsel run --gpu 1 python train.py")).to_be_visible()
    assert "key=" not in page.url

    home.hirsel("vm", "attach", "render1", "--offering", "nvidia-357")
    expect(page.locator('[data-offering="nvidia-357"] .count')).to_have_text("1 / 8")
    expect(page.locator(".holders").filter(has_text="guest render1")).to_contain_text("vGPU nvidia-357")
    for gpu in ("1", "1g.5gb"):
        home.until(home.submit("--gpu", gpu, "--name", f"train-{gpu}", *SLEEP), "running")
    expect(tile(page, "Running")).to_have_text("2")

    status = home.status()
    gpus = status["nodes"][0]["gpus"]
    assert {each["kind"] for each in status["offerings"] if each["used"]} == {"whole", "mig", "vgpu"}
    listed = sorted(status["offerings"], key=lambda each: not each["max"])
    expect(page.locator(".count")).to_have_text([f"{each['used']} / {each['max']}" for each in listed])
    for name, key in (("Free", "free_bytes"), ("Leased", "leased_bytes")):
        expect(tile(page, name)).to_have_text(format_size(sum(card[key] for card in gpus)))
    for card in gpus:
        assert sum(each["memory_bytes"] for each in card["slices"]) == card["leased_bytes"]
        leased = format_size(card["leased_bytes"]) if card["leased_bytes"] else "0"
        row = page.locator(f'[data-card="{card["uuid"]}"]')
        expect(row.locator(".leased")).to_have_text(f"{leased} / {format_size(card['memory_bytes'])} leased")
    assert all(url.startswith(page.url.partition("#")[0]) for url in page.asked)


def test_real_use_foreign_use_idle_leases_and_sick_cards_are_told_in_words(watched, cards, open_page):
    job = watched.until(watched.submit("--gpu", "8GB", "--name", "fit", *SLEEP), "running")
    rank = job["ranks"][0]
    held, other = sorted(cards, key=lambda card: card.uuid != rank["gpus"][0]["uuid"])
    page = open_page(link(watched))
    row, alerts = page.locator(f'[data-card="{held.uuid}"]'), page.get_by_role("region", name="Needs a look")
    expect(alerts).to_contain_text(f"job 1 (fit, {USER}) has left 8 GiB unused for")

    held.set_processes({rank["pid"]: 2 * GIB, os.getpid(): 4 * GIB})
    held.set(utilization=83)

    expect(row).to_contain_text(f"1 fit · {USER} uses 2 GiB of 8 GiB")
    expect(row).to_contain_text(f"foreign 4 GiB ({USER})")
    expect(alerts).to_have_count(0)
    parts = [
        row.locator(part).bounding_box()["width"] for part in (".bar", ".job", ".used", ".foreign", ".free")
    ]
    assert [round(16 * width / parts[0]) for width in parts[1:]] == [8, 2, 4, 4]
    other.raise_xid(79)
    expect(alerts).to_contain_text("unhealthy")
    expect(tile(page, "Free")).to_have_text("4 GiB")

    row.locator(".which a").click()
    expect(page.get_by_role("img", name=re.compile(r"Utilisation: .* peak 83%"))).to_be_visible()
    expect(page.get_by_role("img", name=re.compile("^(Memory|Temperature|Power): "))).to_have_count(3)
    page.get_by_role("link", name="Last day").click()
    page.reload()
    expect(page.get_by_text("the mean of each 5m")).to_be_visible()
    go(page, "usage")
    expect(page.get_by_role("row").filter(has_text=USER)).to_contain_text("0.5")


def test_jobs_are_filtered_sorted_and_cancelled_by_keyboard(home, open_page):
    home.hirsel("up", "--simulate", "t4", "--cpus", "4")
    home.hirsel("run", "--name", "Beta", "false", status=1)
    home.until(home.submit("--gpu", "1", "--name", "gamma", *SLEEP), "running")
    waiting = home.submit("--gpu", "1", "--name", "alpha", *SLEEP)
    home.hirsel("wait", home.submit("--array", "0-149", "--name", "sweep", "true"))
    page = open_page(link(home))
    expect(page.get_by_role("region", name="Waiting")).to_contain_text(home.show(waiting)["reason"])
    names = page.locator('td[data-name="Name"]')

    page.get_by_role("link", name="Jobs", exact=True).press("Enter")
    expect(names).to_have_text(["sweep", "alpha", "gamma", "Beta"])
    page.get_by_role("link", name="Name", exact=True).press("Enter")
    expect(names).to_have_text(["alpha", "Beta", "gamma", "sweep"])
    page.get_by_role("link", name="Failed").press("Enter")
    page.reload()
    expect(names).to_have_text(["Beta"])
    page.go_back()
    expect(names).to_have_count(4)
    page.keyboard.type("/GAM")
    expect(names).to_have_text(["gamma"])
    expect(page.get_by_role("searchbox", name="Name or id")).to_be_focused()

    names.get_by_role("link").press("Enter")
    page.get_by_role("button", name="Cancel job").press("Enter")
    expect(page.get_by_role("button", name="Keep it")).to_be_focused()
    assert home.show("2")["state"] == "running"
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".why")).to_have_text(f"It was cancelled by {USER}")
    home.until(waiting, "running")

    go(page, "jobs/4")
    expect(page.locator("tbody tr")).to_have_count(100)
    page.get_by_role("link", name="Next →").click()
    expect(page.locator("tbody tr")).to_have_count(50)
    go(page, "jobs/99")
    expect(page.locator("main")).to_contain_text("There is no job 99")


def test_a_job_shows_its_attempts_its_checkpoints_and_each_ranks_live_log(home, open_page, gate):
    program = f"""
import os, time
from hirsel.checkpoint import Checkpointer
with Checkpointer({{"x": 1}}, every=2) as checkpoints:
    for step in checkpoints.steps(5):
        if step == 3 and os.environ["HIRSEL_ATTEMPT"] == "1":
            checkpoints.wait()
            os._exit(3)
        while step == 3 and not os.path.exists({str(gate.path)!r}):
            time.sleep(0.05)
        print("step", step, flush=True)
"""
    home.hirsel("up", "--cpus", "4")
    job = home.until(home.submit("--time", "1h", PYTHON, "-c", program), "running", attempt=2)["id"]
    gang = home.submit("-n", "2", "sh", "-c", "echo rank $RANK here")
    page = open_page(link(home))
    go(page, f"jobs/{job}")

    lanes = page.locator(".timeline li")
    expect(lanes.nth(1)).to_contain_text(re.compile("saved step 2 at .*exited with status 3"))
    expect(lanes.nth(1).locator(".mark")).to_have_count(1)
    expect(lanes.nth(2)).to_contain_text("resumed from step 2")
    expect(page.locator('[data-tile="Run time"]')).to_contain_text("of 1h")
    expect(page.get_by_role("log")).to_have_text("— attempt 2 — step 2")
    gate.open()
    expect(page.get_by_role("log")).to_have_text("— attempt 2 — step 2 step 3 step 4")

    go(page, f"jobs/{gang}")
    expect(page.get_by_role("log")).to_have_text("rank 0 here")
    page.get_by_label("Rank", exact=True).select_option("1")
    expect(page.get_by_role("log")).to_have_text("rank 1 here")


def test_users_text_stays_text_and_a_huge_log_opens_at_its_end(home, open_page):
    said = HOSTILE.encode() + b"\x1b[31mred\x1b[0m\x1b]0;title\x07\xff\n10%\r90%\r\n"
    script = f"import os; os.write(1, {said!r})"
    home.hirsel(
        "run", "--name", HOSTILE + "\x1b\u202e", PYTHON, "-c", script, HOSTILE, b"\xff", errors="replace"
    )
    sparse = "import os; os.truncate('huge', 5 << 30); print('.' * 2**20 + 'the end', end='')"
    home.hirsel("wait", home.submit("--output", "huge", PYTHON, "-c", sparse))
    page = open_page(link(home))

    go(page, "jobs")
    expect(page.locator('td[data-name="Name"]').last).to_have_text(HOSTILE + r"\x1b\u202e")
    go(page, "jobs/1")
    expect(page.get_by_role("log")).to_have_text(HOSTILE + "red\ufffd 90%")
    expect(page.locator("dl")).to_contain_text(f"'{HOSTILE}' '\\xff'")
    assert page.locator("main img, main script").count() == 0

    go(page, "jobs/2")
    expect(page.get_by_role("log")).to_contain_text("...the end")
    assert sum(url.endswith("jobs/2/output") for url in page.asked) <= 2


def test_it_says_when_the_connection_is_lost_and_recovers(home, open_page):
    home.hirsel("up")
    page = open_page(link(home))
    expect(tile(page, "Running")).to_have_text("0")

    kill(home.controller_pid())
    expect(page.get_by_role("alert")).to_contain_text("Connection lost")
    home.submit(*SLEEP)
    expect(tile(page, "Running")).to_have_text("1")
    expect(page.get_by_role("alert")).to_be_empty()

    home.hirsel("dashboard", "--stop")
    expect(page.get_by_role("alert")).to_contain_text("the dashboard cannot be reached")
    again = link(home)
    expect(page.get_by_role("alert")).to_contain_text("You are not signed in")
    page.goto(again)
    expect(page.locator("header")).to_contain_text(re.compile(r"●.? live"))


def test_a_lost_node_stands_out(home, new_home, open_page):
    home.hirsel("up", "--listen", "127.0.0.1:0", "--name", "first")
    new_home().hirsel("join", home.hirsel("invite").stdout.strip(), "--name", "second", "--simulate", "t4")
    page = open_page(link(home))
    expect(page.locator("[data-node]")).to_have_count(2)

    kill(home.node("second")["agent_pid"])

    expect(page.get_by_role("region", name="Needs a look")).to_contain_text("lost second: it does not answer")
    expect(tile(page, "Free")).to_have_text("0")
    page.get_by_role("searchbox").fill("t4")
    expect(page.locator("[data-node] h3")).to_have_text(["second"])


def test_every_view_fits_a_phone_in_light_and_dark(home, open_page):
    home.hirsel("up", "--simulate", "a100-80gb,a100-40gb+mig", "--name", "n" * 60)
    for _ in range(2):
        home.submit("--gpu", "1", "--name", "w" * 250, "sh", "-c", f"echo {'x' * 500}; sleep 600")
    colours = set()
    for scheme in ("light", "dark"):
        page = open_page(link(home), viewport={"width": 360, "height": 700}, color_scheme=scheme)
        views = {
            "": ".card",
            "jobs": "tbody",
            "jobs/1": ".timeline",
            f"nodes/{'n' * 60}": ".chart",
            "usage": ".slim",
        }
        for view, part in views.items():
            go(page, view)
            page.locator(part).first.wait_for()
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, view
        colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(colours) == 2


@pytest.fixture
def serve():
    servers = []

    def serve(answer):
        handler = type(
            "Handler", (http.server.BaseHTTPRequestHandler,), {"do_GET": answer, "do_POST": answer}
        )
        handler.log_message = lambda *_: None
        servers.append(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        return f"http://localhost:{servers[-1].server_port}"

    yield serve
    for server in servers:
        server.shutdown()
        server.server_close()


def reply(handler, status, headers, body):
    handler.send_response_only(status)
    for name, value in headers.items():
        handler.send_header(name, value)
    handler.end_headers()
    handler.wfile.write(body)


def test_it_works_under_a_proxys_prefix_whether_stripped_or_not(home, open_page, serve):
    home.hirsel("up", "--cpus", "2")
    address, _, key = link(home).partition("/#")

    def forward(self):
        path = self.path.removeprefix("/stripped/lab")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
        headers = {name: value for name, value in self.headers.items() if name != "Host"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            answer = opener.open(urllib.request.Request(address + path, body, headers))
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            reply(self, answer.status, answer.headers, answer.read())

    proxy = serve(forward)
    for prefix in ("stripped/lab", "kept/v1/lab"):
        job = home.submit(*SLEEP)
        page = open_page(f"{proxy}/{prefix}/#{key}")
        go(page, f"jobs/{job}")
        page.get_by_role("button", name="Cancel job").click()
        page.get_by_role("button", name=f"Yes, cancel {job}").click()
        home.until(job, "cancelled")
        assert all(url.startswith(f"{proxy}/{prefix}/") for url in page.asked)


def test_another_sites_page_can_neither_read_nor_cancel(home, open_page, serve):
    job = home.until(home.submit(*SLEEP), "running")["id"]
    address, _, key = link(home).partition("#key=")
    page = open_page(f"{address}#key={key}")
    expect(tile(page, "Running")).to_have_text("1")
    other = page.context.new_page()
    other.goto(serve(lambda self: reply(self, 200, {"Content-Type": "text/html"}, b"<p>elsewhere")))

    outcomes = other.evaluate(
        """([address, key]) => Promise.all([
            ["v1/status", {credentials: "include"}],
            ["v1/status", {headers: {"X-Hirsel-Key": key}}],
            ["v1/jobs/1/cancel", {method: "POST", mode: "no-cors", credentials: "include"}],
            ["v1/jobs/1/cancel", {method: "POST", headers: {"X-Hirsel-Key": key}}],
        ].map(([path, how]) => fetch(address + path, how).then((answer) => answer.text(), () => "")))""",
        [address, key],
    )

    assert outcomes == [""] * 4 and home.show(job)["state"] == "running"
    assert page.context.cookies() == []
