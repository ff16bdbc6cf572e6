"""The page of an ordinary user of a shared pool, in a Chromium on one of its test hosts."""

import re

from playwright.sync_api import expect

from rigs.browser import go

SCRIPT = "echo rank $RANK of $(id -un); exec sleep 600"


def test_a_user_follows_a_gang_on_two_nodes_of_which_one_is_lost(team, open_page):
    root = team.start("--simulate", "t4:3")
    other = team.join("b", "--simulate", "t4")
    alice, bob = team.user("alice"), team.user("bob")
    asked = ("--nodes", "2", "-n", "2", "--gpu", "1", "--mem", "1GB", "--port", "7788")
    gang = alice.submit(*asked, "--name", "gang", "sh", "-c", SCRIPT)
    alice.until(gang, "running")
    theirs = bob.submit("--gpu", "1", "--name", "fit", "sh", "-c", "echo secret; sleep 600")
    root.hirsel(
        "reserve",
        "--gpu",
        "1",
        "--on",
        "a",
        "--user",
        "bob",
        "--from",
        "+24h",
        "--until",
        "+48h",
        "--reason",
        "<b>paper</b>",
    )
    root.hirsel("node", "drain", "b", "--at", "+84h", "--until", "+126h", "--reason", "new driver")
    page = open_page(alice.json("dashboard")["url"], host=root.host, ignore_https_errors=True)
    expect(page.locator("header")).to_contain_text("alice")

    expect(page.locator('[data-node="a"]')).to_contain_text("reservation R1 for bob")
    page.get_by_role("link", name="reservation R1").click()
    rows = page.locator(".calendar").get_by_role("listitem")
    expect(rows).to_have_text(
        [re.compile("R1 for bob.*1 card of a · <b>paper</b>"), re.compile("Maintenance of b.*new driver")]
    )
    lane, bar = (rows.last.locator(part).bounding_box() for part in (".lane", ".part"))
    assert [round(size / lane["width"], 2) for size in (bar["x"] - lane["x"], bar["width"])] == [0.5, 0.25]
    page.get_by_role("link", name="24 hours").click()
    expect(rows.last).to_contain_text("after this period")

    go(page, f"jobs/{theirs}")
    expect(page.locator("main")).to_contain_text("You may not read its output")
    expect(page.get_by_role("button")).to_have_count(0)
    assert "secret" not in page.content()

    go(page, f"jobs/{gang}")
    expect(page.locator('td[data-name="Node"]')).to_have_count(2)
    assert sorted(page.locator('td[data-name="Node"]').all_text_contents()) == ["a", "b"]
    expect(page.locator('[data-tile="RAM now"]')).to_contain_text(
        re.compile(r"[\d.]+ [KM]iB.*of 2 GiB for 2 ranks")
    )
    expect(page.locator('[data-tile="CPUs now"] .value')).to_have_text(re.compile(r"\d\.\d\d"))
    expect(page.locator("dl")).to_contain_text(re.compile(f":7788 on [ab]; hirsel forward {gang}"))
    page.get_by_label("Rank", exact=True).select_option("1")
    expect(page.get_by_role("log")).to_have_text("rank 1 of alice")

    other.host.kill_everything()

    expect(page.locator(".why")).to_contain_text(re.compile(r"\bb\b"))
    go(page, "")
    expect(page.get_by_role("region", name="Needs a look")).to_contain_text(
        "lost b: it does not answer, and has not since 2"
    )
    expect(page.locator('[data-tile="Running"]')).to_contain_text("2 nodes, 1 lost")
    page.set_viewport_size({"width": 360, "height": 700})
    for view, part in (
        ("", ".card"),
        ("calendar", ".calendar"),
        ("jobs", "tbody"),
        ("nodes/b", ".chart"),
        (f"jobs/{gang}", ".timeline"),
    ):
        go(page, view)
        page.locator(part).first.wait_for()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, view

    page.get_by_role("button", name="Cancel job").click()
    page.get_by_role("button", name=f"Yes, cancel {gang}").click()
    expect(page.locator(".outcome")).to_have_text("The pool has cancelled it.")
