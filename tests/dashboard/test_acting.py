"""Signing in and cancelling, which are all that the page changes."""

import os
import signal

from playwright.sync_api import expect

from rigs.browser import fetch, go


def test_cancelling_waits_for_an_answer_from_the_user_and_then_from_the_pool(home, open_page):
    home.hirsel("up", "--cpus", "2")
    job, other = (home.until(home.submit("sleep", "600"), "running")["id"] for _ in range(2))
    page = open_page(home.json("dashboard")["url"])
    go(page, f"jobs/{job}")
    button, dialog = page.get_by_role("button", name="Cancel job"), page.locator("dialog:modal")
    yes, status = page.get_by_role("button", name="Yes, cancel"), page.locator(".outcome")

    button.dblclick()
    box = yes.bounding_box()
    page.mouse.move(box["x"] + 5, box["y"] + 5)  # as if it had appeared under the second click
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    for _ in range(2):
        page.wait_for_event("response", lambda answer: answer.url.endswith(f"/jobs/{job}"))
    expect(dialog).to_be_visible()
    page.keyboard.press("Escape")
    expect(dialog).to_have_count(0)
    expect(button).to_be_focused()
    assert not any(url.endswith("/cancel") for url in page.asked)

    button.click()
    controller = home.controller_pid()
    os.kill(controller, signal.SIGSTOP)
    try:
        yes.click()
        expect(status).to_contain_text("No answer yet")
    finally:
        os.kill(controller, signal.SIGCONT)
    expect(status).to_have_text("The pool has cancelled it.")
    expect(page.locator(".head .badge")).to_contain_text("cancelled")
    expect(status).to_be_focused()
    home.hirsel("retry", job)
    expect(status).to_be_empty()

    go(page, f"jobs/{other}")
    button.click()
    page.go_back()
    expect(dialog).to_have_count(0)

    def lose_the_answer(route):
        route.fetch()
        route.abort()

    page.go_forward()
    page.route("**/cancel", lose_the_answer)
    button.click()
    yes.click()
    expect(status).to_have_text("The pool has cancelled it.")


def test_a_shared_url_outlasts_signing_in_and_an_old_link_signs_nobody_out(home, open_page):
    home.hirsel("run", "--name", "shared", "false", status=1)
    link = home.json("dashboard")["url"]
    address = link.partition("#")[0]
    first = open_page(f"{address}#/jobs/1", viewport={"width": 360, "height": 700})
    expect(first.get_by_role("alert")).to_contain_text("You are not signed in")
    assert first.evaluate("document.documentElement.scrollWidth") <= 360
    first.goto(f"{address}#key=old")
    expect(first.get_by_role("alert")).to_contain_text("That link is out of date. You are not signed in")

    second = first.context.new_page()
    second.goto(link)
    for page in (first, second):
        expect(page.locator("h1")).to_have_text("1 shared")
        expect(page).to_have_url(f"{address}#/jobs/1")
    expect(second.locator("dl")).to_contain_text("hirsel retry 1")
    assert fetch(link, "/v1/jobs/1/retry", "POST")[0] == 403

    second.goto("about:blank")
    second.goto(f"{address}#key=old")
    expect(second.get_by_role("alert")).to_contain_text("That link is out of date. You are still signed in")
    first.reload()
    expect(first.locator("h1")).to_have_text("1 shared")
    expect(first.get_by_role("alert")).to_be_empty()
