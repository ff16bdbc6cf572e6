"""A job's output on its page: where it opens, how it reads, and whose it is."""

import re

from playwright.sync_api import expect

from rigs.browser import go
from rigs.pools import PYTHON
from rigs.screens import SCREENS

AT_ITS_END = "log => log.scrollHeight - log.scrollTop - log.clientHeight < 2"


def opener(home, open_page, **options):
    page = open_page(home.json("dashboard")["url"], **options)
    return page, lambda job: go(page, f"jobs/{job}")


def exactly(*lines):
    return re.compile("^" + "\\n".join(map(re.escape, lines)) + "$")


def test_the_log_shows_what_a_terminal_would_and_opens_at_its_true_end(home, open_page, gate):
    bars = """
from tqdm import tqdm
for epoch in tqdm(range(3), "outer", mininterval=0, bar_format="{desc} {n}"):
    for _ in tqdm(range(500), "inner", mininterval=0, miniters=1, leave=False, bar_format="{desc} {n}"):
        pass
    tqdm.write(f"epoch {epoch}")
"""
    home.hirsel("up", "--cpus", "4")
    nested = home.submit(PYTHON, "-c", bars)
    # The warning has no newline. The results wait until it has been read, so that their order is certain.
    script = f"printf 'warning: %s' $1 >&2; {gate.shell}; seq $1; echo result"
    files = ("--output", "{job}.out", "--error", "{job}.err")
    cases = [((), 3), (files, 3), ((), 50000)]
    jobs = [home.submit(*options, "sh", "-c", script, "sh", count) for options, count in cases]
    page, show = opener(home, open_page)
    log = page.get_by_role("log")
    for job, (_, count) in zip(jobs, cases, strict=True):
        show(job)
        expect(page.locator("h1")).to_contain_text(f"{job} sh")
        expect(log).to_have_text(f"warning: {count}")
    gate.open()
    home.hirsel("wait", nested, *jobs)

    show(nested)
    expect(log).to_have_text(
        re.compile(r"^((epoch \d|outer 3)\n?){4}$")
    )  # the streams may be read out of turn
    for job in jobs[:2]:
        show(job)
        expect(page.locator("h1")).to_contain_text(f"{job} sh")
        expect(log).to_have_text(exactly("warning: 3", "1", "2", "3", "result"))
    show(jobs[2])
    expect(log).to_have_text(exactly("warning: 50000", *map(str, range(49002, 50001)), "result"))
    assert log.evaluate(AT_ITS_END)

    # However the bytes are divided between answers.
    screens = [*SCREENS, ("gone\n\x1b[H\x1b[2Jfresh\n", ["fresh"]), ("a\x1b7\nb\x1b8c", ["ac", "b"])]
    screens.append(("🚀🚀 up\rabc", ["abc  up"]))
    shown = page.evaluate(
        """async (outputs) => {
            const { Screen } = await import("./screen.js");
            const lines = (pieces) => pieces.reduce((screen, each) => screen.write(each), new Screen())
                .shown().map((row) => row.text.trimEnd());
            return outputs.map((output) => [lines([output]), lines([...output])]);
        }""",
        [output for output, _ in screens],
    )
    assert shown == [[lines, lines] for _, lines in screens]


def test_turning_a_phone_does_not_stop_the_live_log_and_scrolling_up_does(home, open_page, new_gate):
    first, second = new_gate(), new_gate()
    script = f"seq -f '%0100g' 200; {first.shell}; echo turned; {second.shell}; echo scrolled"
    job = home.submit("sh", "-c", script)
    page, show = opener(home, open_page, viewport={"width": 740, "height": 360})
    show(job)
    log = page.get_by_role("log")
    expect(log).to_contain_text("0200")

    page.set_viewport_size({"width": 360, "height": 740})
    first.open()
    expect(log).to_contain_text("turned")
    assert log.evaluate(AT_ITS_END)

    log.evaluate("log => log.scrollTop = 0")
    second.open()
    expect(page.get_by_text("There is more. Scroll to the end")).to_be_visible()
    log.evaluate("log => log.scrollTop = log.scrollHeight")
    expect(log).to_contain_text("scrolled")


def test_a_failure_is_told_by_the_attempt_the_rank_and_the_task_that_had_it(home, open_page):
    home.hirsel("up", "--cpus", "4", "--name", "here")
    ranks = r"""
        if [ $RANK = 0 ]; then
            trap 'echo connection closed; exit 1' TERM; touch ready$HIRSEL_ATTEMPT
            while :; do sleep 1 & wait; done
        fi
        until [ -e ready$HIRSEL_ATTEMPT ]; do sleep 0.05; done
        printf '10%%\r20%%\n\033[31mKeyError\033(B\033[m: try %s\n' $HIRSEL_ATTEMPT >&2; exit 3"""
    gang = home.submit("-n", "2", "--retries", "1", "sh", "-c", ranks)
    task = 'echo "ValueError: bad $2" >&2; echo Goodbye >&2; exit 1'
    sweep = home.submit("--array", "1-5", "sh", "-c", task, "sh", "--seed", "s{index}")
    home.hirsel("wait", gang, sweep, status=1)
    page, show = opener(home, open_page)
    log = page.get_by_role("log")

    show(gang)
    culprit = page.get_by_role("region", name="Last lines of rank 1 on here, which failed first")
    expect(culprit.locator("pre")).to_have_text(exactly("20%", "KeyError: try 2"))
    expect(log).to_have_text("— attempt 2 — 20% KeyError: try 2")
    page.get_by_label("Attempt", exact=True).select_option("1")
    expect(log).to_have_text("20% KeyError: try 1")
    page.get_by_label("Rank", exact=True).select_option("0")
    page.reload()
    expect(log).to_have_text("connection closed")
    expect(page.get_by_label("Attempt", exact=True)).to_have_value("1")
    assert re.search(r"last lines +\| 20%\n +\| KeyError: try 2\n$", home.hirsel("show", gang).stdout)

    show(sweep)
    errors = [f"ValueError: bad s{index}" for index in range(1, 6)]
    expect(page.locator('td[data-name="Arguments"]')).to_have_text([f"--seed s{n}" for n in range(1, 6)])
    expect(page.locator("td code.error")).to_have_text(errors)
    assert re.findall("ValueError.*", home.hirsel("jobs", sweep).stdout) == errors
