"""How a pod's devices are named for NVIDIA's runtime and for CDI, and the manifests that go with that."""

from pathlib import Path

import pytest
import yaml

from hirsel.config.kubernetes import KubernetesSettings, parse_kubernetes
from hirsel.model.errors import BadRequest

DEPLOY = Path(__file__).parents[2] / "deploy"
OPERATORS = "k8s.device-plugin.nvidia.com/gpu"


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
def test_the_api_server_takes_the_mig_patch(cluster_without_kubelet, privileged):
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
