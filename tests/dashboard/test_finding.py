"""Finding things on the page: lists that are cut, searches, sorting, paging and the browser's history."""

import getpass
import re
import time

from playwright.sync_api import expect

import hirsel
from hirsel.model.units import format_duration
from rigs.browser import go
from rigs.pools import eventually

USER = getpass.getuser()
SLEEP = ["sleep", "600"]


def column(page, name):
    return page.locator(f'td[data-name="{name}"]')


def test_idle_alerts_are_grouped_cut_lists_lead_to_the_rest_and_ids_are_found(watched, open_page):
    with hirsel.connect(watched.path) as pool:
        watched.hirsel("offering", "add", "small", "--gpu", "1GB")
        lease = pool.request("POST", "/v1/leases", {"offering": "small"})["id"]
        pool.submit(SLEEP, name="Sweep", array="0-19", gpu="1GB", cpus=0.1)
        for _ in range(7):
            pool.submit(SLEEP, name="one", gpu="1GB", cpus=0.1)
        eventually(lambda: pool.status()["tasks"]["running"] == 27)
        for _ in range(11):
            pool.submit(SLEEP, name="large", gpu=1)
    page = open_page(watched.json("dashboard")["url"])
    alerts, waiting = (page.get_by_role("region", name=name) for name in ("Needs a look", "Waiting"))

    expect(alerts.get_by_role("listitem")).to_have_count(6)
    alerts.get_by_role("link", name="And 3 more alerts").click()
    expect(alerts.get_by_role("listitem")).to_have_count(9)
    expect(alerts).to_contain_text(f"20 tasks of job 1 (Sweep, {USER}) have left 20 GiB unused for at least")

    looks = "parts => parts.map(getComputedStyle).map(style => style.border + style.background)"
    swatches = page.locator(".legend .part").evaluate_all(looks)
    assert len(set(swatches)) == len(swatches) and page.locator(".legend .guest").count() == 1

    find = page.get_by_role("searchbox")
    for text in (f" {lease.lower()} ", "1.19", f"SWEEP  {USER[1:].upper()}"):
        find.fill("1.20")
        expect(page.get_by_text("No node matches")).to_be_visible()
        find.fill(text)
        expect(page.locator("[data-node]")).to_have_count(1)

    expect(waiting.locator("tbody tr")).to_have_count(8)
    waiting.get_by_role("link", name="And 3 more jobs").click()
    expect(column(page, "Note")).to_have_text([re.compile(r"\w+")] * 11)

    go(page, "jobs")
    text, user = (page.get_by_role("searchbox", name=name) for name in ("Name or id", "User"))
    for typed, found in ((" sWEEp ", "1"), ("1.19 ", "1.19"), (" 12", "12")):
        text.fill(typed)
        expect(column(page, "Id")).to_have_text([found])
    user.fill("nobody")
    expect(page.get_by_text("No job matches")).to_be_visible()
    user.fill(f" {USER[1:].upper()}")
    expect(column(page, "Id")).to_have_text(["12"])
    text.fill(lease)
    page.get_by_role("link", name=f"Find lease {lease}").click()
    expect(page.locator("[data-node]")).to_have_count(1)


def test_the_time_column_is_in_order_with_retried_jobs_and_the_box_follows_back(home, open_page):
    home.hirsel("up", "--cpus", "2")
    with hirsel.connect(home.path) as pool:
        ended, running = (
            pool.submit(["sh", "-c", f"test -e again && {rest}"], cwd=home.folder)
            for rest in ("true", "sleep 600")
        )
        pool.wait([ended, running])
        pool.submit(["sleep", "1.1"]).wait()
        pool.submit(SLEEP)
        home.until("4", "running")
        (home.folder / "again").touch()
        ended.retry()
        ended.wait()
        page = open_page(home.json("dashboard")["url"])
        running.retry()
        home.until(running.id, "running")
        for _ in range(2):
            pool.submit(SLEEP, cpus=2)

        def seconds(job, now):
            return (job["ended_at"] or now) - job["started_at"] if job["started_at"] else -1

        def longest_first():
            found = pool.request("GET", "/v1/search", {"sort": "time", "descending": True})
            return {job["id"]: seconds(job, found["now"]) for job in found["jobs"]}

        eventually(lambda: (times := longest_first())["2"] > max(times["1"], times["3"]))
        times = longest_first()
        assert list(times.values()) == sorted(times.values(), reverse=True)

    go(page, "jobs")
    page.get_by_role("link", name="Time").click()
    expect(column(page, "Id")).to_have_text(list(times))

    box = page.get_by_role("searchbox", name="User")
    box.fill("nobody")
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.go_back()
    expect(column(page, "Id")).to_have_count(6)
    expect(box).to_have_value("")
    page.go_forward()
    expect(box).to_have_value("nobody")


def test_the_wait_before_a_cancel_is_not_part_of_the_time(home, open_page):
    home.hirsel("up", "--cpus", "1")
    with hirsel.connect(home.path) as pool:
        (failed := pool.submit(["false"])).wait()
        home.until((other := pool.submit(SLEEP)).id, "running")
        failed.retry()
        (attempt,) = failed.show()["attempts"]
        ran = attempt["ended_at"] - attempt["started_at"]
        page = open_page(home.json("dashboard")["url"])
        eventually(lambda: time.time() > other.show()["started_at"] + ran + 1.5)
        failed.cancel()
        other.cancel()
        other.wait()

    go(page, "jobs?sort=time")
    expect(column(page, "Id")).to_have_text(["1", "2"])
    expect(column(page, "Time").first).to_have_text(f"{round(ran)}s")
    assert re.search(rf"run time +{format_duration(ran)}\n", home.hirsel("show", "1").stdout)


def test_paging_is_near_for_the_keyboard_and_back_returns_to_the_place(home, open_page):
    home.hirsel("up", "--cpus", "1")
    with hirsel.connect(home.path) as pool:
        home.until(pool.submit(SLEEP).id, "running")
        pool.submit(SLEEP, array="0-199")
        for _ in range(98):
            pool.submit(SLEEP)
    page = open_page(home.json("dashboard")["url"])
    pager = page.get_by_role("navigation", name="Pages")

    for view, first, last in (
        ("jobs", "1 to 50", "51 to 100 of 100"),
        ("jobs/2", "1 to 100", "101 to 200 of 200"),
    ):
        go(page, view)
        expect(pager).to_contain_text(first)
        for _ in range(12):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.text") == "Next →":
                break
        expect(page.locator(":focus")).to_have_text("Next →")
        page.keyboard.press("Enter")
        expect(pager).to_have_text(f"← Previous{last}")
        expect(pager).to_be_focused()

        link = page.locator("tbody tr").nth(40).get_by_role("link").first
        link.focus()
        id, top = link.text_content(), page.evaluate("scrollY")
        expect(pager).to_be_in_viewport()
        page.keyboard.press("Enter")
        expect(page.locator("h1")).to_contain_text(f"{id} sleep")
        page.go_back()
        expect(link).to_be_focused()
        assert page.evaluate("scrollY") == top > 0

        pager.get_by_role("link", name="Previous").click()
        expect(pager).to_contain_text(first)
        expect(page.locator("tbody tr").first).to_be_in_viewport()
