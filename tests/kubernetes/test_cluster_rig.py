"""The other tests here prove nothing unless the cluster behaves as a real one does."""

import contextlib
import os
from pathlib import Path

import psutil
import pytest

from rigs.kube_sandbox import NOBODY
from rigs.kubernetes import ApiError, Cluster, descriptors
from rigs.pools import alive, eventually


def test_pods_reach_the_runtime_and_outlast_the_kubelet(cluster):
    cluster.create_pod("lasting", env={"GREETING": "hello"}, restart="Always")
    cluster.create_pods({"pair": [{}, {}], "waiting": {"hirsel/gpu": 1}})
    (container,) = cluster.until_running("lasting")
    assert container.env["GREETING"] == "hello"
    assert [each.name for each in cluster.until_running("pair")] == ["c0", "c1"]

    cluster.kill_kubelet()
    cluster.start_kubelet()
    cluster.finish_pod("pair")
    assert cluster.containers()["lasting"] == [container]

    cluster.reboot()
    assert not cluster.containers()["lasting"][0].running
    cluster.start_kubelet()
    assert [each.attempt for each in cluster.until_running("lasting")] == [1]

    cluster.delete_pod("lasting")
    assert [each.running for each in cluster.containers()["lasting"]] == [False, False]
    assert (
        eventually(lambda: cluster.pod("waiting")["status"].get("conditions"))[0]["reason"] == "Unschedulable"
    )
    assert "Traceback" not in cluster.log("runtime")


def test_manifests_are_checked_strictly(cluster_without_kubelet):
    def submit(context):
        labels = {"app": "plugin"}
        container = {"name": "plugin", "image": "none.invalid/image:1", "securityContext": context}
        template = {"metadata": {"labels": labels}, "spec": {"containers": [container]}}
        spec = {"selector": {"matchLabels": labels}, "template": template}
        manifest = {
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": {"name": "plugin"},
            "spec": spec,
        }
        path = "/apis/apps/v1/namespaces/kube-system/daemonsets?fieldValidation=Strict"
        return cluster_without_kubelet.api("POST", path, manifest)

    with pytest.raises(ApiError, match=r"unknown field.*priviledged"):
        submit({"priviledged": True})
    assert submit({"privileged": True})["metadata"]["uid"]


@pytest.mark.rig
def test_the_kubelet_is_confined_and_nothing_is_left():
    before = set(psutil.Process().children(recursive=True))
    with contextlib.closing(Cluster()) as cluster:
        cluster.start_kubelet()
        started = set(psutil.Process().children(recursive=True)) - before
        (kubelet,) = (process for process in started if process.name() == "kubelet")
        assert set(kubelet.uids()) == {NOBODY}
        for kind in ("user", "mnt", "net", "pid", "uts", "ipc"):
            assert os.readlink(f"/proc/{kubelet.pid}/ns/{kind}") != os.readlink(f"/proc/self/ns/{kind}")
        assert str(cluster.root) not in Path("/proc/self/mountinfo").read_text()
    assert not any(alive(process.pid) for process in started)
    assert not cluster.root.parent.exists()


def test_descriptors_come_from_the_kubelet():
    services = {name: {service.name for service in file.service} for name, file in descriptors().items()}
    assert services == {
        "deviceplugin": {"Registration", "DevicePlugin"},
        "podresources": {"PodResourcesLister"},
    }
