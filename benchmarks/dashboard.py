"""The dashboard in real Chromium, and what its viewers cost the pool.

`many_machines.py nodes` has the rows for a large pool.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import multiprocessing
import random
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

from bench import CannotRun, at_least, compare, interleave, limit, main, milliseconds, size, within
from pools import client, fresh_home, hirsel, rate_by_ends

JOBS = size(10_000, 100)
VIEWS = (
    ["overview?offset=0&limit=10"] * 14
    + ["search?sort=id&descending=true&offset=0&limit=50"] * 4
    + ["jobs/1"] * 2
)


@contextlib.contextmanager
def chromium() -> Iterator:
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium")):
        raise CannotRun("it needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu"])


def link_of(folder: Path) -> str:
    return json.loads(hirsel("dashboard", "--json", folder=folder))["url"]


def view(link: str, path: str, stop: multiprocessing.synchronize.Event) -> None:
    """Ask as the page does: as soon as there is a newer answer, and on a job's page, for its log too."""
    url = urlsplit(link)
    connection, headers = http.client.HTTPConnection(url.netloc), {"X-Hirsel-Key": url.fragment[4:]}

    def ask(method: str, path: str, body: str | None = None) -> float:
        connection.request(method, f"/v1/{path}", body, headers)
        answer = connection.getresponse()
        assert answer.read() and answer.status == 200
        return float(answer.getheader("X-Fresh-For", 0))

    while not stop.wait(max(0.1, ask("GET", path) + 0.01)):
        if path.startswith("jobs/"):
            ask("POST", f"{path}/output", '{"rank": 0, "follow": true, "tail": 1000}')


def _view_all(link: str, stop: multiprocessing.synchronize.Event) -> None:
    failures: list[object] = []
    threading.excepthook = failures.append
    viewers = [threading.Thread(target=view, args=(link, path, stop)) for path in VIEWS]
    for viewer in viewers:
        viewer.start()
    for viewer in viewers:
        viewer.join()
    sys.exit(f"a viewer failed: {failures[0]}" if failures else 0)


def cost_of_viewers(folder: Path, where: str, rounds: int, tasks: int) -> None:
    link = link_of(folder)

    def rate() -> float:
        with client(folder) as pool:
            began = time.time()
            job = pool.submit(["true"], array=range(size(tasks, 100)), on="head")
            assert job.wait().state == "succeeded"
        return rate_by_ends(began, [job.show()], size(tasks, 100))

    def watched_rate() -> float:
        stop = multiprocessing.Event()
        (viewers := multiprocessing.Process(target=_view_all, args=(link, stop))).start()
        try:
            time.sleep(0.5)
            return rate()
        finally:
            stop.set()
            viewers.join()
            assert viewers.exitcode == 0

    watched, alone = interleave(rounds, watched_rate, rate)
    compare(
        f"An array's rate with {len(VIEWS)} dashboard clients, {where}",
        watched,
        "With none",
        alone,
        " a second",
        at_least(0.9),
    )


def viewers() -> None:
    with fresh_home() as folder:
        hirsel("up", "--name", "head", "--cpus", "2", "--simulate", "a100-80gb:8")
        hirsel("run", "true")
        cost_of_viewers(folder, "on one node", 5, 3000)


def at_scale(folder: Path, nodes: int) -> None:
    """Fill a pool of `joined_nodes` with jobs, of which one runs on each node."""
    with client(folder) as pool:
        for _ in range(JOBS):
            pool.submit(["sleep", "3600"], gpu=8)
        while pool.request("GET", "/v1/overview")["tasks"]["running"] < nodes:
            time.sleep(0.5)
    with fresh_home() as small, chromium() as browser:
        hirsel("up", "--simulate", "a100-80gb:8")

        def appear(link: str) -> float:
            with browser.new_context() as context:
                page = context.new_page()
                time.sleep(1.1)  # so that the dashboard has no answer at hand
                page.goto(link, wait_until="commit")
                script = """() => new Promise(function look(done) {
                    requestAnimationFrame(() => document.querySelector(".card")
                        ? setTimeout(() => done(performance.now())) : look(done));
                })"""
                return page.evaluate(script)

        links = link_of(folder), link_of(small)
        large, one = interleave(5, lambda: appear(links[0]), lambda: appear(links[1]))
    compare(
        f"The overview's first paint, with {nodes} nodes and {JOBS:,} jobs",
        large,
        "One node",
        one,
        " ms",
        within(3),
    )
    cost_of_viewers(folder, f"with {nodes} nodes", 3, 2000)


def liveness() -> None:
    """From the return of each command. The vGPU goes to a guest of a real libvirtd."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from rigs.libvirt import Libvirt

    if not shutil.which("virsh"):
        raise CannotRun("it needs libvirt")
    libvirt, delays, chance = Libvirt("bench"), [], random.Random(0)
    with (
        contextlib.closing(libvirt),
        mock.patch.dict("os.environ", libvirt.env),
        fresh_home() as folder,
        chromium() as browser,
    ):
        libvirt.resume()
        hirsel("up", "--cpus", "8", "--simulate", "a100-80gb:5,v100-32gb+vgpu")
        (page := browser.new_page()).goto(link_of(folder))
        for count in range(1, 6):
            libvirt.define(guest := f"guest{count}")
            for words, selector, text in (
                (
                    ("vm", "attach", guest, "--offering", "nvidia-357"),
                    '[data-offering="nvidia-357"] .count',
                    f"{count} / 8",
                ),
                (("submit", "--gpu", "1", "sleep", "600"), '[data-tile="Running"] .value', str(count)),
            ):
                time.sleep(chance.random())
                hirsel(*words)
                shown = f"document.querySelector({selector!r})?.textContent === {text!r}"
                delays.append(milliseconds(lambda shown=shown: page.wait_for_function(f"() => {shown}")))
    limit("The slowest of 10 changes to an open page, by a vGPU or a job", [max(delays)], " ms", 2000)


def history() -> None:
    """The controller's own sampling and storing, with the day's points already there and time sped up."""
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from hirsel.controller.telemetry.card_history import History
    from hirsel.controller.telemetry.history_points import SPANS
    from hirsel.scheduling.core import SchedulerCore
    from hirsel.scheduling.state.events import Joined
    from rigs.core import card, gib, node

    nodes, core = size(200, 3), SchedulerCore()
    busy = card(gib(80), used_bytes=gib(30), utilization=90, temperature_celsius=70, power_watts=301.5)
    for number in range(nodes):
        core.handle(Joined(node(f"{number:032x}", [busy] * 8), 300.0), 0.0)

    def run(seconds: int, every: int) -> float:
        """Return the share of a core that this takes, in all threads."""
        used = 0.0
        for _ in range(seconds // every):
            core.state.now += every
            for each in core.state.members() if core.state.now % 2 == 0 else ():
                each.read(each.record.cards)  # a node sends a reading every 2 s
            began = time.process_time()
            kept.sample(core.state)
            wait_for_disk()
            used += time.process_time() - began
        return 100 * used / seconds

    def wait_for_disk() -> None:
        if kept._storing:
            kept._storing.result()

    def day() -> float:
        for step, length in reversed(SPANS.values()):
            run(step * length, step)
        return sum(path.stat().st_size for path in Path(folder).iterdir())

    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(History(f"{folder}/readings.db")) as kept,
    ):
        first, second = day(), day()
        shares = [run(size(300, 30), 1) for _ in range(3)]
    limit(f"Keeping the readings of {nodes} nodes of 8 cards", shares, "% of a core", 5)
    measure = f"The file of {nodes} nodes' readings, after two days"
    compare(measure, [second / 2**20], "After one", [first / 2**20], " MiB", within(1.1))


if __name__ == "__main__":
    main(viewers, liveness, history)
