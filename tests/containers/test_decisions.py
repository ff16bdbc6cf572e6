"""What is decided about images without running one: names, mounts, placement, pinning and cards."""

import base64
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from msgspec.structs import replace

from hirsel.model.errors import BadRequest, HirselError
from hirsel.model.images import parse_reference
from hirsel.model.jobs.containers import parse_container
from hirsel.model.jobs.spec import Mount
from hirsel.model.messages import Pin, Pulling, Resolved, Start
from hirsel.node.images import cache, logins
from hirsel.node.images.registry import Registry
from hirsel.node.images.sif import squashfs_offset
from hirsel.scheduling.dispatch.explain import attempt_status
from rigs.containers import auth_file
from rigs.core import node, pool_of, sent, submitted

ONE, TWO = (f"sha256:{digit * 64}" for digit in "12")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("python", "docker.io/library/python:latest"),
        ("docker://lab/train:v1.2", "docker.io/lab/train:v1.2"),
        ("localhost/built", "localhost/built:latest"),
        (f"Reg.test:5000/a/b@{ONE}", f"reg.test:5000/a/b@{ONE}"),
        ("[::1]:5000/a:1", "[::1]:5000/a:1"),
        ("env.sif", "/work/env.sif"),
        ("../rootfs/", "/rootfs"),
    ],
)
def test_an_image_is_stored_by_its_full_name(typed, meant):
    assert parse_container({"image": typed}, b"/work").image == meant.encode()


@pytest.mark.parametrize(
    "image", ["", "--privileged", "Upper", "a b", "a:1\n", "a@sha256:12", "oras://a/b", 5]
)
def test_what_is_no_image_is_refused(image):
    with pytest.raises(BadRequest, match="--image"):
        parse_container({"image": image}, b"/work")


def test_mounts_are_read_from_the_jobs_folder():
    mounts = parse_container({"image": "a", "mount": ["data:/data:ro", "/x", "/y:ro"]}, b"/work").mounts
    assert mounts == (Mount(b"/work/data", b"/data", True), Mount(b"/x", b"/x"), Mount(b"/y", b"/y", True))


@pytest.mark.parametrize("mount", ["/a:b", ":/b", "/a:/b:rx", "/a:/", ["/a:/c", "/b:/c"], ["/a"] * 101, [1]])
def test_a_bad_mount_is_refused(mount):
    with pytest.raises(BadRequest, match="--mount"):
        parse_container({"image": "a", "mount": mount}, b"/work")


def test_a_mount_needs_an_image():
    with pytest.raises(BadRequest, match="--mount needs --image"):
        parse_container({"mount": "/a"}, b"/work")


def with_runtime(name):
    hello = node(name, revision=1)
    return replace(hello, reading=replace(hello.reading, container_runtime="podman"))


def test_a_job_goes_only_to_nodes_with_a_runtime():
    pool = pool_of(node("bare", revision=1), with_runtime("able"))
    pool.handle(submitted(1, image="a", cpus=64))
    pool.handle(submitted(2, image="a", cpus=64))
    assert pool.nodes_of(1) == ["able"] and pool.why_waiting(2)
    for options in ({"on": "bare"}, {"nodes": 2}, {"each_node": True}):
        with pytest.raises(BadRequest, match="needs a container runtime, which is missing on bare"):
            pool.handle(submitted(3, image="a", **options))


def test_the_first_digest_holds_for_every_node_and_attempt():
    pool = pool_of(with_runtime("a"), with_runtime("b"))
    pool.handle(submitted(1, image="a", nodes=2, retries=1))
    ticket = pool.ticket(1)
    assert sent(pool.report("b", Resolved(ticket, ONE)), Pin) == [("b", Pin(ticket, ONE))]
    assert sent(pool.report("a", Resolved(ticket, TWO)), Pin) == [("a", Pin(ticket, ONE))]
    pool.report("a", Pulling(ticket, "is pulling a: 5% of 1 GiB"))
    assert attempt_status(pool.core.state, pool.task(1)) == "node a is pulling a: 5% of 1 GiB"
    pool.run(1)
    again = sent(pool.end(1, code=1), Start)
    assert [start.image_digest for _, start in again] == [ONE, ONE]


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR", "DOCKER_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path))
    return tmp_path


def test_a_registry_with_tokens_and_several_platforms(own_home):
    """Docker Hub and GitHub answer like this. Debian's registry would need a signing server for it."""
    (own_home / "config.json").write_text("{}")
    platforms = [{"os": "linux", "architecture": name} for name in ("amd64", "arm64")]
    index = {
        "manifests": [{"digest": ONE, "platform": {}}, *({"digest": TWO, "platform": x} for x in platforms)]
    }

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            given, status, body = self.headers["Authorization"], 200, {"layers": [{"size": 5}, {"size": 7}]}
            if self.path == "/token?service=s&scope=repository%3Alab%2Ftrain%3Apull":
                right = given == "Basic " + base64.b64encode(b"ada:a:b").decode()
                body = {"token": "hers" if right else "anyone's"}
            elif given != "Bearer hers":
                status = 401
            elif self.path.endswith(ONE):
                body = index
            self.send_response(status)
            self.send_header("WWW-Authenticate", f'Bearer realm="http://{address}/token",service="s"')
            self.send_header("Docker-Content-Digest", ONE)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode() * (self.command == "GET"))

        do_HEAD = do_GET

        def handle(self):
            if self.connection.recv(1, 2) == b"\x16":  # a peek at the start of TLS
                self.connection.recv(2**16)
                self.connection.sendall(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            reference = parse_reference(f"{(address := f'127.0.0.1:{server.server_port}')}/lab/train:1")
            with pytest.raises(HirselError, match="wants a login"):
                Registry(reference).digest()
            (own_home / "config.json").write_text(
                "\ufeff" + auth_file(f"https://{address}/v1/", "ada", "a:b")
            )
            registry = Registry(reference)
            assert (registry.digest(), registry.size(ONE)) == (ONE, 12)
        finally:
            server.shutdown()


def test_only_loopback_and_listed_registries_do_without_tls(own_home):
    (own_home / "containers").mkdir()
    (own_home / "containers/registries.conf").write_text(
        '[[registry]]\nlocation = "lab:5000"\ninsecure = true'
    )
    assert all(
        map(logins.is_insecure, ("127.0.0.1:5000", "localhost:5000", "[::1]:5000", "[::1]", "lab:5000"))
    )
    assert not any(map(logins.is_insecure, ("lab:5001", "127.0.0.1.test", "docker.io")))


@pytest.mark.parametrize("content", [b"", b"text" * 100, b"\0" * 32 + b"SIF_MAGIC" + b"\xff" * 200])
def test_a_file_that_is_no_sif_is_refused(tmp_path, content):
    (tmp_path / "x.sif").write_bytes(content)
    with pytest.raises(HirselError, match="is not a SIF file"):
        squashfs_offset(str(tmp_path / "x.sif"))


def test_old_images_and_partial_ones_are_pruned(tmp_path):
    for name in ("old", "running", "recent"):
        for suffix in ("", ".lock", ".partial"):
            (tmp_path / (name + suffix)).touch()
        os.utime(tmp_path / f"{name}.lock", (0, time.time() - cache.KEPT_FOR - 60))
    images = cache.Cache(str(tmp_path), pause=None)
    assert images.has("recent")
    images.prune([images.path("running")])
    left = {path.name for path in tmp_path.iterdir() if path.suffix != ".lock"}
    assert left == {"recent", "running", "running.partial"}
