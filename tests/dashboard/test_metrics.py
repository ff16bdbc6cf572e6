"""Metrics as Prometheus reads them, and the read-only tokens that it reads them with."""

import http.client
import socket
import ssl

from prometheus_client.parser import text_string_to_metric_families

from hirsel.model.units import GIB
from rigs.browser import fetch
from rigs.pools import PYTHON, eventually

SAVES = "from hirsel.checkpoint import Checkpointer as C\nwith C({'x': 1}) as c: c.save(1)"


def samples(text):
    families = text_string_to_metric_families(text)
    return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


def test_metrics_follow_the_pool_and_do_not_grow_with_its_jobs(watched, cards):
    token = watched.json("token", "create", "--read-only")["token"]
    url = watched.json("dashboard")["url"]

    def scrape():
        return samples(fetch(url, "/metrics", signed_in=False, Authorization=f"Bearer {token}")[2])

    before = scrape()
    watched.hirsel("run", "--retries", "1", "false", status=1)
    watched.hirsel("run", PYTHON, "-c", SAVES)
    watched.until(watched.submit("--gpu", "2", "sleep", "600"), "running")
    watched.submit("--gpu", "1", "--array", "1-50", "true")
    cards[0].set(utilization=50, temperature=None)
    now = eventually(
        lambda: (found := scrape())["hirsel_card_utilization_ratio", "0", "gpu-1"] == 0.5 and found
    )

    assert before.keys() - now.keys() == {("hirsel_card_temperature_celsius", "0", "gpu-1")}
    assert now.keys() <= before.keys()
    expected = {
        ("hirsel_card_leased_bytes", "1", "gpu-1"): 16 * GIB,
        ("hirsel_offering_used", "whole", "gpu"): 2,
        ("hirsel_tasks", "queued"): 50,
        ("hirsel_tasks", "running"): 1,
        ("hirsel_jobs_ended_total", "failed"): 1,
        ("hirsel_attempts_ended_total", "failed"): 2,
        ("hirsel_checkpoints_total",): 1,
        ("hirsel_wait_seconds_count",): 3,
    }
    assert {key: now[key] for key in expected} == expected and now["hirsel_longest_wait_seconds",] > 0
    assert fetch(url, "/metrics")[0] == fetch(url, "/metrics", Authorization="Bearer wrong")[0] == 401


def test_a_read_only_token_looks_over_verified_tls_and_changes_nothing(home):
    home.hirsel("up", "--listen", "127.0.0.1:0")
    job, made = home.submit("sleep", "600"), home.json("token", "create", "--read-only")
    bearer = {"HIRSEL_TOKEN": made["token"]}
    context = ssl.create_default_context(cafile=home.path / "authority/authority.crt")

    def scrape():
        connection, (host, port) = http.client.HTTPConnection("hirsel"), made["addresses"][0].split(":")
        with context.wrap_socket(socket.create_connection((host, port)), server_hostname="hirsel") as tls:
            connection.sock = tls
            connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {made['token']}"})
            return connection.getresponse().status

    assert scrape() == 200 and job in home.hirsel("jobs", env=bearer).stdout
    for words in (("submit", "true"), ("cancel", job), ("logs", job), ("token", "create"), ("invite",)):
        assert "read-only" in home.refused(*words, env=bearer), words
    assert "never with a read-only token" in home.refused("audit", env=bearer)
    home.hirsel("token", "revoke", made["id"])
    assert scrape() == 401
