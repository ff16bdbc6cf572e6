"""What the page keeps, and what it drops, while the pool changes under it."""

import re

from playwright.sync_api import expect

from hirsel.client.pool import Pool
from hirsel.model.units import GIB
from rigs.pools import PYTHON


def view(home, open_page, path):
    page = open_page(home.json("dashboard")["url"])
    expect(page.locator("header")).to_contain_text("live")
    page.goto(f"{page.url.partition('#')[0]}#/{path}")
    return page


def lines(*texts):
    return re.compile("^" + r"\n".join(texts) + "$")


def test_a_log_keeps_streams_and_attempts_apart_from_before_the_job_starts(home, open_page, new_gate):
    before, first, second = new_gate(), new_gate(), new_gate()
    script = f"""
if [ $HIRSEL_ATTEMPT = 1 ]; then
    printf loss; printf '\\r10%%' >&2; {first.shell}; printf '\\r90%%' >&2; exit 3
fi
{second.shell}; printf done"""
    home.hirsel("up", "--cpus", "2")
    job = home.submit("--after", home.submit(*before.command), "--retries", "1", "sh", "-c", script)
    page = view(home, open_page, f"jobs/{job}")
    log = page.get_by_role("log")
    expect(page.locator("main")).to_contain_text("It has printed nothing yet")

    before.open()
    expect(log).to_have_text(lines("loss", "10%"))
    first.open()
    expect(log).to_have_text(lines("loss", "90%", "— attempt 2 —"))
    page.reload()
    for _ in range(3):
        page.wait_for_event("response", lambda answer: answer.url.endswith("/output"))
    second.open()
    expect(log).to_have_text(lines("— attempt 2 —", "done"))


def test_a_log_skips_a_flood_and_one_stream_does_not_crowd_out_the_other(home, open_page, gate):
    program = f"""
import os, sys
print("ready", flush=True)
os.system({gate.shell!r})
print("warning\\n" * 5000, end="", file=sys.stderr, flush=True)
print("step\\n" * 10**7 + "result")
"""
    job = home.submit(PYTHON, "-c", program)
    page = view(home, open_page, f"jobs/{job}")
    log = page.get_by_role("log")
    expect(log).to_have_text("ready")

    gate.open()

    expect(log).to_contain_text("result")
    home.ended(job)
    page.reload()
    expect(log).to_contain_text("result")
    assert log.text_content().split() == ["warning"] * 1000 + ["step"] * 999 + ["result"]


def test_the_focus_stays_with_its_job_and_filters_add_up_while_the_pool_is_slow(home, open_page):
    home.hirsel("run", "--name", "first", "true")
    page = view(home, open_page, "jobs")
    page.get_by_role("link", name="first").focus()

    home.submit("--name", "second", "true")

    expect(page.locator('td[data-name="Name"]')).to_have_text(["second", "first"])
    expect(page.locator(":focus")).to_have_text("first")
    page.route("**/v1/search?*", lambda route: route.abort())
    page.get_by_role("searchbox", name="Name or id").fill("sec")
    page.get_by_role("searchbox", name="User").fill("nobody")
    expect(page).to_have_url(re.compile(r"#/jobs\?text=sec&user=nobody$"))


def test_pods_are_slices_of_what_kubernetes_holds(watched, cards, open_page):
    watched.hirsel("offering", "add", "half", "--gpu", "8GB")
    pool = Pool(watched.path)
    lease = pool.request("POST", "/v1/leases", {"offering": "half", "kind": "kubernetes"})
    uuid = lease["gpus"][0]["card_uuid"]

    def tell(**pods):
        """As the device plugin does, with each pod's share and use in GiB."""
        common = {"namespace": "ml", "container": "main", "resource": "hirsel/gpu-memory", "card_uuid": uuid}
        uses = [
            common
            | {"name": name, "leases": [lease["id"]], "memory_bytes": share * GIB, "used_bytes": used * GIB}
            for name, (share, used) in pods.items()
        ]
        pool.request("POST", "/v1/nodes/gpu-1/pods", {"pods": uses})

    holders = view(watched, open_page, "").locator(f'[data-card="{uuid}"] .holders li')
    tell(fit=(3, 1), greedy=(1, 2))

    expect(holders).to_contain_text(
        [
            "pod ml/fit uses 1 GiB of 3 GiB",
            re.compile("pod ml/greedy uses 2 GiB of 1 GiB.*over its share"),
            "Kubernetes, with no pod holds 4 GiB",
            "8 GiB free",
        ]
    )
    assert "pod ml/greedy uses 2 GiB of 1 GiB, L1" in watched.hirsel("status").stdout
    tell(leaving=(6, 0), coming=(6, 0))
    (card,) = (each for each in watched.node()["gpus"] if each["uuid"] == uuid)
    assert sum(each["memory_bytes"] for each in card["slices"]) == card["leased_bytes"] == 8 * GIB
    tell()
    expect(holders).to_have_text([re.compile("^Kubernetes, with no pod holds 8 GiB"), "8 GiB free"])


def test_what_kubernetes_holds_for_no_pod_is_named_by_a_lease_that_no_pod_has(home):
    home.hirsel("up", "--simulate", "a100-40gb+mig", "--name", "gpu-1")
    with Pool(home.path) as pool:
        spare, taken = (
            pool.request("POST", "/v1/leases", {"offering": name, "kind": "kubernetes"})
            for name in ("1g.5gb", "3g.20gb")
        )
        pod = {
            "namespace": "ml",
            "name": "fit",
            "container": "main",
            "resource": "hirsel/mig",
            "leases": [taken["id"]],
        }
        pod |= {key: taken["gpus"][0][key] for key in ("card_uuid", "memory_bytes")}
        pool.request("POST", "/v1/nodes/gpu-1/pods", {"pods": [pod]})

    slices = [(each["holder"], each["profile"], each["lease"]) for each in home.node()["gpus"][0]["slices"]]

    assert sorted(slices) == [("kubernetes", "1g.5gb", spare["id"]), ("pod", "3g.20gb", taken["id"])]
    held = {each["user"]: each["gpus_now"] for each in home.json("usage")["users"]}
    assert held.keys() == {"pod:ml/fit", f"kubernetes:{spare['holder']}"} and 0.45 < held["pod:ml/fit"] <= 0.5
