"""What the page says of cards, nodes and checkpoints, now and in the past."""

import re
import signal
import time

from playwright.sync_api import expect

from rigs.browser import go
from rigs.pools import PYTHON, eventually, kill

SLEEP = ("sleep", "600")
CLOCK = r"\d\d:\d\d:\d\d"


def test_charts_keep_their_peaks_over_a_restart_and_can_be_pointed_at(watched, cards, open_page):
    page = open_page(watched.json("dashboard")["url"], has_touch=True)
    go(page, "nodes/gpu-1?card=0")
    chart = page.locator(".chart").filter(has_text="Temperature")
    plot, tip = chart.locator(".plot"), page.get_by_role("tooltip")

    def last_point(pattern):
        """A tooltip stays on its time while newer points come, so the key is pressed until one matches."""
        return eventually(lambda: plot.press("End") or re.search(pattern, tip.text_content()))[0]

    cards[0].set(temperature=91)
    expect(chart.locator("figcaption")).to_contain_text("91 °C, peak 91 °C")
    plot.focus()
    expect(tip).to_contain_text("°C")
    last_point("peak 91 °C")  # the caption knows of the present reading before the history does
    cards[0].set(temperature=40)
    expect(chart.locator("figcaption")).to_contain_text("40 °C, peak 91 °C")
    kill(watched.controller_pid(), signal.SIGTERM)
    stopped = time.time()
    eventually(lambda: time.time() // 10 > stopped // 10)  # so that there is a point on each side
    watched.hirsel("up")

    expect(chart.locator(".break")).to_have_count(1)
    assert chart.locator(".means").get_attribute("d").count("M") >= 2
    expect(chart.locator("figcaption")).to_contain_text("40 °C, peak 91 °C")
    expect(chart.locator(".axis span").first).to_have_text(re.compile(r"^\d\d:(00|15|30|45)$"))

    last = last_point(f"{CLOCK}: 40 °C, peak 40 °C")
    plot.press("Home")
    expect(tip).not_to_contain_text(last)
    first = tip.text_content()
    cards[0].set(temperature=41)
    expect(chart.locator("figcaption")).to_contain_text("41 °C")
    expect(tip).to_contain_text(first)  # at midnight it gains a date
    plot.press("Escape")
    expect(tip).to_have_count(0)
    plot.tap(position={"x": plot.bounding_box()["width"] - 2, "y": 50})
    expect(tip).to_contain_text("°C")
    plot.hover(position={"x": 20, "y": 50})
    expect(tip).to_contain_text("no reading")
    page.get_by_role("link", name="Last day").click()
    expect(tip).to_have_count(0)
    expect(chart.locator(".axis span").first).to_have_text(re.compile(r"^(00|06|12|18):00$"))
    expect(chart.locator("figcaption")).to_contain_text("41 °C, peak 91 °C")


def test_a_kept_card_a_range_of_sizes_and_a_lost_node_are_told_in_full(home, new_home, open_page):
    home.hirsel(
        "up", "--listen", "127.0.0.1:0", "--name", "first", "--cpus", "4", "--simulate", "a100-80gb:2"
    )
    home.until(home.submit("--gpu", "1", *SLEEP), "running")
    waiting = home.submit("--gpu", "2", "--name", "wide", *SLEEP)
    new_home().hirsel("join", home.hirsel("invite").stdout.strip(), "--name", "second", "--simulate", "t4")
    page = open_page(home.json("dashboard")["url"])
    node = page.locator('[data-node="first"]')

    expect(page.get_by_role("region", name="Waiting")).to_contain_text("the end of job 1 would make room")
    expect(node.locator(".part.kept")).to_have_text("79.2 GiB kept for job 2")
    expect(node.locator(".holders").filter(has_text=re.compile("kept for 2 wide.*waits"))).to_have_count(2)
    expect(node.locator(".part.free")).to_have_count(0)
    expect(page.locator('[data-offering="gpu"]')).to_contain_text("14.6 GiB to 79.2 GiB")
    assert "14.6 GiB to 79.2 GiB" in home.hirsel("offerings").stdout
    assert "the end of job 1 would make room" in home.hirsel("show", waiting).stdout

    before = time.time()
    kill(home.node("second")["agent_pid"])
    expect(page.locator('[data-node="second"] .badge')).to_have_text(re.compile(f"lost since .*{CLOCK}"))
    assert before - 20 < home.node("second")["left_at"] < time.time()
    status = home.hirsel("status").stdout
    assert "second  lost since 2" in status and "kept for job 2 wide" in status
    assert "79.2 GiB of what is free is kept for waiting jobs" in status


def test_the_timeline_dates_a_checkpoint_that_it_heard_of_late_and_counts_those_it_missed(
    home, open_page, gate
):
    program = f"""
import os, time
from hirsel.checkpoint import Checkpointer
while not os.path.exists({str(gate.path)!r}):
    time.sleep(0.05)
with Checkpointer({{"x": 1}}, every=1) as checkpoints:
    for step in checkpoints.steps(6):
        checkpoints.wait()
open("saved", "w").close()
time.sleep(600)
"""
    job = home.until(home.submit(PYTHON, "-c", program), "running")["id"]
    kill(home.controller_pid())
    gate.open()
    eventually((home.folder / "saved").exists)
    saved_by = time.time()
    home.hirsel("up")
    page = open_page(home.json("dashboard")["url"])
    go(page, f"jobs/{job}")

    expect(page.get_by_role("region", name="Timeline")).to_contain_text(re.compile(r"partial: \d of 6 are"))
    assert home.show(job)["attempts"][0]["checkpoints"][-1]["at"] <= saved_by
