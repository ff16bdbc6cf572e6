"""What the page shows of a sweep's results, of a job's code and image, and of disks."""

import re
import shutil
import subprocess

import pytest
from playwright.sync_api import expect

from rigs.browser import go
from rigs.containers import need_runtimes
from rigs.needs import need_root
from rigs.pools import end_tagged

MISSING = "\N{EN DASH}"
REPORT = """case {lr} in
    0.1) loss=10;; 1e-2) loss=2;; 0.001) loss=6;; 1e-4) loss='"NaN"';; *) exit 1;;
esac
echo '{"loss": '$loss', "constructor": "<b>'{lr}'</b>"}' >> "$HIRSEL_RESULTS"
echo '{"lr": 0.9000{index}, "seed": 1844674407370955161{index}}' >> "$HIRSEL_RESULTS"
"""


def test_a_sweeps_results_are_sorted_and_plotted(home, open_page):
    home.hirsel("up", "--cpus", "4")
    home.ended(job := home.submit("--grid", "lr=0.1,1e-2,0.001,1e-4,5", "sh", "-c", REPORT))
    page = open_page(home.json("dashboard")["url"])
    go(page, f"jobs/{job}")
    page.get_by_role("link", name="Table and plot of results").click()
    losses, rates = (page.locator(f'td[data-name="{name}"]') for name in ("loss", "lr"))

    expect(losses).to_have_text(["10", "2", "6", "NaN", MISSING])
    expect(page.locator('td[data-name="constructor"]').last).to_have_text(MISSING)
    expect(page.locator('td[data-name="constructor"]').first).to_have_text("<b>0.1</b>")
    expect(page.locator('td[data-name="seed"]').nth(1)).to_have_text("18446744073709551611")
    for name, cells, order in (
        ("loss", losses, ["2", "6", "10", "NaN", MISSING]),
        ("loss", losses, ["10", "6", "2", "NaN", MISSING]),
        ("lr", rates, ["1e-4", "0.001", "1e-2", "0.1", "5"]),
    ):
        page.get_by_role("link", name=name, exact=True).click()
        expect(cells).to_have_text(order)

    dots = page.get_by_role("img", name="loss against lr, for 3 tasks").locator(".dot")
    places = dots.evaluate_all("dots => dots.map(dot => [dot.style.left, dot.style.bottom])")
    assert places == [["100%", "100%"], ["50%", "0%"], ["0%", "50%"]]
    expect(page.locator(".plotted")).to_contain_text("The axis of lr is logarithmic. Not drawn")
    page.get_by_label("Value", exact=True).select_option(label="values.lr")
    expect(page.locator(".scatter .bottom")).to_have_text(["0.9", "0.90001", "0.90002", "0.90003"])
    page.get_by_label("Value", exact=True).select_option(label="Time")
    expect(page.get_by_role("img", name="Time against lr, for 5 tasks").locator(".hollow")).to_have_count(1)
    assert sum("/results" in url for url in page.asked if "/v1/" in url) == 1
    page.set_viewport_size({"width": 360, "height": 700})
    page.get_by_label("Parameter", exact=True).select_option(label="constructor")
    expect(page.get_by_role("img", name="Time against constructor")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.locator(f'.dot[href$="{job}.1"]').click()
    expect(page.locator("dl")).to_contain_text("Parameterslr=1e-2")
    expect(page.locator("dl")).to_contain_text("loss=2")


def test_a_jobs_port_is_shown_and_a_lone_backtick_stays(home, open_page):
    home.hirsel("up", "--cpus", "1", "--name", "gpu-1")
    running = home.until(home.submit("--port", "sleep", "600"), "running")
    waiting = home.submit("--port", "8000", "sleep", "600")
    home.hirsel("node", "drain", "gpu-1", "--reason", "Ada`s <b>fan</b>")
    page = open_page(home.json("dashboard")["url"])

    expect(page.get_by_role("region", name="Needs a look")).to_contain_text("Ada`s <b>fan</b>")
    go(page, f"jobs/{running['id']}")
    expect(page.locator("dl")).to_contain_text(
        f"Port{running['server']['address']} on gpu-1; hirsel forward 1"
    )
    go(page, f"jobs/{waiting}")
    expect(page.locator("dl")).to_contain_text("Port8000, while it runs")


@pytest.fixture
def disk(tmp_path, tag):
    need_root("to mount a small disk")
    (path := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", path], check=True)
    yield path
    end_tagged(tag)
    subprocess.run(["umount", "--lazy", path], check=True)


def test_a_jobs_commit_and_image_and_a_short_disk_are_shown(disk, new_home, open_page):
    need_runtimes()
    home = new_home(path=disk / "home")
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@localhost")
    home.execute(*git, "init")
    home.execute(*git, "commit", "--allow-empty", "-m", "first")
    commit = home.execute(*git, "rev-parse", "HEAD").stdout
    job = home.submit("--begin", "+1h", "--image", "localhost/train:1", "--mount", f"{disk}:/data:ro", "true")
    page = open_page(home.json("dashboard")["url"])
    go(page, f"jobs/{job}")

    for fact in (f"Commit{commit[:12]}", "localhost/train:1", f"{disk} is at /data, read-only"):
        expect(page.locator("dl")).to_contain_text(fact)

    (disk / "filling").write_bytes(bytes(shutil.disk_usage(disk).free - 10 * 2**20))
    go(page, "")
    alert = page.get_by_role("region", name="Needs a look")
    expect(alert).to_contain_text(re.compile(f"disk .*the disk of {disk}.* is short of room: .* MiB free"))
