"""A real Kubernetes of one node, whose container runtime is a stand-in.

    start_a_plugin(cluster.plugin_dir)
    eventually(lambda: cluster.allocatable() == {"hirsel/gpu": 2})
    cluster.create_pod("a", {"hirsel/gpu": 1})
    (container,) = cluster.until_running("a")
    container.env["NVIDIA_VISIBLE_DEVICES"]

There is no controller manager, so a DaemonSet is checked and stored, but makes no pods.
"""

import contextlib
import http.client
import json
import os
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from rigs import kube_programs
from rigs.kube_programs import API, NODE, TOKEN
from rigs.kube_sandbox import NOBODY, Sandbox, need_sandbox
from rigs.pools import PATIENCE, PYTHON, alive, eventually

PODS = "/api/v1/namespaces/default/pods"
_LISTED = '"Processed device updates for resource" resourceName="{}"'
_SUFFIXES = {"k": 10**3, "M": 10**6, "G": 10**9}


def descriptors():
    """The kubelet's own FileDescriptorProtos, under "deviceplugin" (v1beta1) and "podresources" (v1)."""
    kube_programs.need_grpc()
    from rigs.kube_protocols import DEVICE_PLUGIN, POD_RESOURCES, read

    kubelet = kube_programs.find("kubelet")
    return {"deviceplugin": read(kubelet, DEVICE_PLUGIN), "podresources": read(kubelet, POD_RESOURCES)}


class ApiError(Exception):
    def __init__(self, status, message):
        super().__init__(f"{status}: {message}")
        self.status = status


@dataclass
class Container:
    """What CreateContainer was given. Devices and mounts are dicts with `host_path` and `container_path`."""

    pod: str
    name: str
    attempt: int
    env: dict
    cdi_devices: list
    devices: list
    mounts: list
    annotations: dict
    running: bool


def _listening(path):
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0


def _count(quantity):
    """The API server writes 8000 as 8k."""
    return int(quantity.rstrip("".join(_SUFFIXES))) * _SUFFIXES.get(quantity[-1], 1)


class Cluster:
    """Starts with no kubelet, and so with no node."""

    def __init__(self):
        need_sandbox([kube_programs.find(name) for name in kube_programs.NAMES])
        kube_programs.need_grpc()
        self._pids = {}
        with contextlib.ExitStack() as cleanup:
            # Not in TMPDIR, since sockets need a short path, and one that uid 65534 can reach.
            self._folder = Path(tempfile.mkdtemp(prefix="kube-", dir="/tmp"))
            cleanup.callback(shutil.rmtree, self._folder)
            os.chown(self._folder, -1, NOBODY)
            self._folder.chmod(0o750)
            self.root = self._folder / "kubelet"
            """What the kubelet sees as /var/lib/kubelet."""
            self.plugin_dir = self.root / "device-plugins"
            self.pod_resources_socket = self.root / "pod-resources/kubelet.sock"
            for folder in (self.root, self.plugin_dir, self.pod_resources_socket.parent):
                folder.mkdir()
                os.chown(folder, NOBODY, NOBODY)
            self.cdi_dirs = [self._folder / "etc-cdi", self._folder / "run-cdi"]
            """Where the runtime looks for CDI files. It makes neither folder."""
            runtime_socket = self._folder / "runtime.sock"
            for name in kube_programs.NAMES:
                (self._folder / f"{name}.log").touch()
            self._commands = kube_programs.configure(self._folder, runtime_socket)
            self._runtime = cleanup.enter_context(self._start_runtime(runtime_socket))
            self._sandbox = cleanup.enter_context(contextlib.closing(Sandbox(self._folder)))
            self._sandbox.share(self.root, "/var/lib/kubelet")
            self._start("etcd")
            self._start("kube-apiserver")
            self._until(self._api_is_ready)
            self._start("kube-scheduler")
            self._ask_runtime("containers")  # it answers once it listens
            self._cleanup = cleanup.pop_all()

    def close(self):
        self._cleanup.close()

    def log(self, name):
        """The output of etcd, kube-apiserver, kube-scheduler, kubelet or runtime."""
        return (self._folder / f"{name}.log").read_text(errors="replace")

    def _start(self, name):
        self._pids[name] = self._sandbox.start(*self._commands[name])

    def _until(self, check):
        def checked():
            for name, pid in self._pids.items():
                assert alive(pid), f"{name} has ended:\n{self.log(name)[-4000:]}"
            return check()

        return eventually(checked)

    # The API server

    def api(self, method, path, body=None, content_type="application/json"):
        """The parsed reply. A body of text or bytes goes as it is, and any other as JSON."""
        if not isinstance(body, str | bytes | None):
            body = json.dumps(body)
        headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": content_type}
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        with self._sandbox.socket() as plain, contextlib.closing(http.client.HTTPConnection(*API)) as client:
            client.auto_open = False  # it would dial on the network outside
            plain.settimeout(PATIENCE)
            plain.connect(API)
            client.sock = tls.wrap_socket(plain)
            client.request(method, path, body.encode() if isinstance(body, str) else body, headers)
            response = client.getresponse()
            reply = response.read().decode()
        is_json = response.getheader("Content-Type", "").startswith("application/json")
        reply = json.loads(reply) if is_json else reply
        if response.status >= 400:
            raise ApiError(response.status, reply["message"] if is_json else reply)
        return reply

    def _get(self, path):
        try:
            return self.api("GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _api_is_ready(self):
        try:
            self.api("GET", "/readyz")
        except (OSError, ApiError):
            return False
        return all(self._get(f"/api/v1/namespaces/{name}") for name in ("default", "kube-system"))

    # The node

    def _node_status(self):
        return (self._get(f"/api/v1/nodes/{NODE}") or {}).get("status", {})

    def _resources(self, field):
        return {name: _count(n) for name, n in self._node_status().get(field, {}).items() if "/" in name}

    def allocatable(self):
        """The node's extended resources, counting healthy ids only."""
        return self._resources("allocatable")

    def capacity(self):
        return self._resources("capacity")

    def _last_ready(self):
        for condition in self._node_status().get("conditions", []):
            if (condition["type"], condition["status"]) == ("Ready", "True"):
                return condition["lastHeartbeatTime"]
        return None

    def start_kubelet(self, awaiting=()):
        """Returns once it listens on both sockets, and has itself reported the node ready.

        A kubelet refuses a pod whose devices it has not heard of, and plugins have about a second's lead.
        To settle that race, the API server is paused until each resource in `awaiting` has been listed.
        """
        assert "kubelet" not in self._pids, "the kubelet is running"
        before = self._last_ready()
        if awaiting:
            self._start_kubelet_ahead(awaiting)
        else:
            self._start("kubelet")
        self._until(lambda: self._last_ready() not in (None, before))
        self._until(
            lambda: all(map(_listening, (self.plugin_dir / "kubelet.sock", self.pod_resources_socket)))
        )

    def _start_kubelet_ahead(self, resources):
        def listed():
            return [self.log("kubelet").count(_LISTED.format(name)) for name in resources]

        before = listed()
        os.kill(self._pids["kube-apiserver"], signal.SIGSTOP)
        try:
            self._start("kubelet")
            self._until(lambda: all(now > then for now, then in zip(listed(), before, strict=True)))
        finally:
            os.kill(self._pids["kube-apiserver"], signal.SIGCONT)

    def kill_kubelet(self):
        self._sandbox.kill(self._pids.pop("kubelet"))

    def reboot(self):
        """Kill the kubelet, and stop every sandbox and container. The test starts the kubelet again."""
        if "kubelet" in self._pids:
            self.kill_kubelet()
        self._ask_runtime("reboot")

    # Pods

    def create_pod(self, name, limits=None, restart="Never", env=None):
        """Does not wait. A list of limits makes a container for each, named c0, c1 and so on."""
        containers = [
            {
                "name": f"c{number}",
                "image": "none.invalid/image:1",
                "env": [{"name": key, "value": value} for key, value in (env or {}).items()],
                "resources": {"limits": {key: str(value) for key, value in own.items()}},
            }
            for number, own in enumerate(limits if isinstance(limits, list) else [limits or {}])
        ]
        spec = {
            "containers": containers,
            "restartPolicy": restart,
            "dnsPolicy": "Default",
            "automountServiceAccountToken": False,
            "enableServiceLinks": False,
        }
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        return self.api("POST", f"{PODS}?fieldValidation=Strict", pod)

    def create_pods(self, pods, **options):
        with ThreadPoolExecutor(len(pods)) as threads:
            return list(threads.map(lambda name: self.create_pod(name, pods[name], **options), pods))

    def pod(self, name):
        return self.api("GET", f"{PODS}/{name}")

    def until_running(self, name):
        """A pod's containers, once all of them run. Fails at once if the kubelet refuses the pod."""

        def running():
            pod = self.pod(name)
            assert pod["status"]["phase"] not in ("Failed", "Succeeded"), f"{name}: {pod['status']}"
            found = self._running(name)
            return (
                pod["status"]["phase"] == "Running" and len(found) == len(pod["spec"]["containers"]) and found
            )

        return self._until(running)

    def exit_containers(self, name, code):
        """End a running pod's containers, as their programs might, and leave the rest to the kubelet."""
        self.until_running(name)
        self._ask_runtime("exit", name, code)

    def finish_pod(self, name):
        self.exit_containers(name, 0)
        self._until(lambda: self.pod(name)["status"]["phase"] == "Succeeded")

    def delete_pod(self, name):
        self.api("DELETE", f"{PODS}/{name}")
        self._until(lambda: not self._get(f"{PODS}/{name}") and not self._running(name))

    # The runtime

    def _start_runtime(self, path):
        with (self._folder / "runtime.log").open("w") as log:
            return subprocess.Popen(
                [PYTHON, "-m", "rigs.cri", kube_programs.find("kubelet"), path, *self.cdi_dirs],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                cwd=Path(__file__).parents[1],
                start_new_session=True,
            )

    def _ask_runtime(self, *words):
        print(json.dumps(words), file=self._runtime.stdin, flush=True)
        reply = self._runtime.stdout.readline()
        assert reply, f"the runtime has ended:\n{self.log('runtime')}"
        return json.loads(reply)

    def containers(self):
        """By pod, every container that was ever created, oldest first."""
        pods = {}
        for fields in self._ask_runtime("containers"):
            pods.setdefault(fields["pod"], []).append(Container(**fields))
        return pods

    def _running(self, name):
        return [container for container in self.containers().get(name, []) if container.running]


@pytest.fixture
def cluster_without_kubelet():
    with contextlib.closing(Cluster()) as cluster:
        yield cluster


@pytest.fixture
def cluster():
    with contextlib.closing(Cluster()) as cluster:
        cluster.start_kubelet()
        yield cluster
