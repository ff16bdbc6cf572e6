"""How a pod's devices are named for NVIDIA's runtime and for CDI, and the manifests that go with that."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from hirsel.config.kubernetes import KubernetesSettings, parse_kubernetes
from hirsel.kubernetes.allocation import check_usable
from hirsel.kubernetes.cdi import CdiFiles
from hirsel.kubernetes.inventory import Inventory, Saved
from hirsel.kubernetes.slots import Slice, Slot
from hirsel.model.errors import BadRequest, Conflict
from rigs.needs import need

DEPLOY = Path(__file__).parents[2] / "deploy"
OPERATORS = "k8s.device-plugin.nvidia.com/gpu"
INSTANCE = Slice(uuid="MIG-1", card_uuid="GPU-1", kind="mig", memory_bytes=1)
SLOT = Slot(lease="L1", resource="hirsel/mig-1g.5gb", key="1g.5gb/0", number=0, slices=(INSTANCE,))
TOOLKIT = """#!/bin/sh
for word; do output=${word#--output=}; done
echo '{"kind": "hirsel/mig", "devices": [{"name": "MIG-1"}]}' > "$output"
"""


@pytest.mark.parametrize("cdi", [[], ["--cdi"]])
def test_no_device_is_named_by_a_bare_uuid_once_a_kind_is_given(home, folder, new_plugin, cdi):
    home.configure('[kubernetes]\ncdi_kind = "outranked.example/gpu"\n')
    plugin = new_plugin(home, folder, "--simulate", "t4:2", "--offer", "gpu=2", "--cdi-kind", OPERATORS, *cdi)

    variables, devices = plugin.allocate("hirsel/gpu", list(plugin.devices("hirsel/gpu")))

    uuids = variables["HIRSEL_GPU_UUIDS"].split(",")
    names = [f"{OPERATORS}={uuid}" for uuid in uuids]
    assert set(uuids) == {card["uuid"] for card in home.node()["gpus"]}
    assert variables["NVIDIA_VISIBLE_DEVICES"].split(",") == names
    assert devices == (names if cdi else [])


@pytest.mark.parametrize(
    "kind", ["", "nvidia.com", "nvidia.com/gpu=all", "a/b/c", "a/b,c", "a/b\n", "1a/b", True]
)
def test_a_malformed_kind_is_refused(kind):
    with pytest.raises(BadRequest, match="must be a vendor and a class"):
        parse_kubernetes({"cdi_kind": kind}, KubernetesSettings())


def test_the_kind_that_only_nvidias_runtime_knows_is_not_sent_to_another():
    configured = parse_kubernetes({"cdi_kind": "runtime.nvidia.com/gpu"}, KubernetesSettings())

    with pytest.raises(BadRequest, match="turn cdi off"):
        parse_kubernetes({"cdi": True}, configured)


@pytest.mark.parametrize("privileged", [True, False])
def test_the_api_server_takes_the_patches(cluster_without_kubelet, privileged):
    api, path = cluster_without_kubelet.api, "/apis/apps/v1/namespaces/kube-system/daemonsets"
    name = api("POST", path, (DEPLOY / "daemonset.yaml").read_text(), "application/yaml")["metadata"]["name"]
    text = (DEPLOY / "mig-patch.yaml").read_text()
    patch = yaml.safe_load(text if privileged else text.replace("privileged: true", ""))

    patched = api(
        "PATCH", f"{path}/{name}?fieldValidation=Strict", patch, "application/strategic-merge-patch+json"
    )

    pod = patched["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    context, env = container["securityContext"], {each["name"]: each["value"] for each in container["env"]}
    assert pod["runtimeClassName"] == "nvidia" and context.get("privileged", False) == privileged
    assert {"SYS_ADMIN", "SYS_PTRACE", "DAC_READ_SEARCH"} == set(context["capabilities"]["add"])
    assert env["NVIDIA_MIG_CONFIG_DEVICES"] == env["NVIDIA_VISIBLE_DEVICES"] == "all"

    patch = yaml.safe_load((DEPLOY / "cdi-patch.yaml").read_text())
    patched = api(
        "PATCH", f"{path}/{name}?fieldValidation=Strict", patch, "application/strategic-merge-patch+json"
    )

    pod = patched["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert {*context["capabilities"]["add"], "SYS_CHROOT"} == set(
        container["securityContext"]["capabilities"]["add"]
    )
    root = next(each["value"] for each in container["env"] if each["name"] == "NODE_ROOT")
    sources = {each["name"]: each.get("hostPath", {}).get("path") for each in pod["volumes"]}
    mounts = {x["mountPath"]: (sources[x["name"]], x.get("readOnly")) for x in container["volumeMounts"]}
    assert (mounts[root], mounts[f"{root}/run/cdi"]) == (("/", True), ("/var/run/cdi", None))


@pytest.mark.parametrize("place", ["usr/bin", "usr/local/nvidia/toolkit"])
def test_the_images_nvidia_ctk_runs_the_nodes_own(tmp_path, monkeypatch, place):
    need(os.geteuid() == 0, "needs root, for chroot")
    node, folder = tmp_path / "node", tmp_path / "cdi"
    for file in ["/bin/sh", *re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/sh"], text=True))]:
        (node / file[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, node / file[1:])
    (node / place).mkdir(parents=True, exist_ok=True)
    (node / place / "nvidia-ctk").write_text(TOOLKIT)
    (node / place / "nvidia-ctk").chmod(0o755)
    (inside := node / folder.relative_to("/")).mkdir(parents=True)
    folder.symlink_to(inside)
    monkeypatch.setenv("PATH", f"{DEPLOY}:/usr/sbin:/usr/bin")
    settings = KubernetesSettings(cdi=True, cdi_dirs=(str(folder),))
    assert "apply deploy/cdi-patch.yaml" in CdiFiles(settings).described([SLOT])[0].unlisted
    monkeypatch.setenv("NODE_ROOT", str(node))

    (slot,) = CdiFiles(settings).described([SLOT])

    assert (slot.unlisted, slot.slices[0].cdi_kind) == (None, "hirsel/mig")


def test_a_container_restarts_though_the_plugin_cannot_see_the_file_that_lists_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    slots = CdiFiles(KubernetesSettings(cdi=True, cdi_dirs=(str(tmp_path),))).described([SLOT])
    inventory = Inventory([], Saved(slots=slots, given={SLOT.name}))

    check_usable(inventory, slots, replied=True)
    with pytest.raises(Conflict, match="no CDI file"):
        check_usable(inventory, slots)
