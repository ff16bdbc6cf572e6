"""Kubernetes' own programs: where they are, and how each is set up for a cluster of one node."""

import json
import os
import shutil
from importlib.util import find_spec

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from rigs.kube_sandbox import ADDRESS
from rigs.needs import need

NAMES = ("etcd", "kube-apiserver", "kube-scheduler", "kubelet")
NODE = "node"
API = ("127.0.0.1", 6443)
TOKEN = "admin"
_ETCD = "http://127.0.0.1:2379"
_KUBECONFIG = {
    "apiVersion": "v1",
    "kind": "Config",
    "current-context": "test",
    "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    "users": [{"name": "test", "user": {"token": TOKEN}}],
    "clusters": [
        {
            "name": "test",
            "cluster": {"server": f"https://{API[0]}:{API[1]}", "insecure-skip-tls-verify": True},
        }
    ],
}
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "featureGates": {"KubeletInUserNamespace": True, "KubeletCrashLoopBackOffMax": True},
    "cgroupsPerQOS": False,
    "makeIPTablesUtilChains": False,
    "enableServer": False,
    "failSwapOn": False,
    "enforceNodeAllocatable": [],
    "readOnlyPort": 0,
    "healthzPort": 0,
    "authentication": {"webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    # So that nothing depends on the machine's own settings, or on how full it is.
    "volumePluginDir": "/var/lib/volume-plugins",
    "evictionHard": {"memory.available": "0%"},
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "resolvConf": "",
    # So that tests wait little.
    "nodeStatusUpdateFrequency": "1s",
    "nodeStatusReportFrequency": "1s",
    "crashLoopBackOff": {"maxContainerRestartPeriod": "1s"},
}


def find(name):
    folders = (os.environ.get("TEST_KUBERNETES_BIN"), "/opt/hirsel-kubernetes/bin", os.environ.get("PATH"))
    path = shutil.which(name, path=os.pathsep.join(filter(None, folders)))
    need(path, f"needs {name}, from conda-forge's kubernetes-server and etcd, in $TEST_KUBERNETES_BIN")
    return os.path.abspath(path)


def need_grpc():
    found = all(find_spec(module) for module in ("grpc", "google", "google.protobuf"))
    need(found, "needs grpcio and protobuf")


def configure(folder, runtime_socket):
    """Write the programs' files in a folder, and return each one's command by its name."""

    def write(name, text):
        (folder / name).write_text(text)
        (folder / name).chmod(0o644)
        return folder / name

    key = ec.generate_private_key(ec.SECP256R1())
    key = key.private_bytes(Encoding.PEM, PrivateFormat.TraditionalOpenSSL, NoEncryption())
    key = write("accounts.key", key.decode())
    tokens = write("tokens.csv", f"{TOKEN},admin,admin,system:masters\n")
    kubeconfig = write("kubeconfig.json", json.dumps(_KUBECONFIG))
    (static_pods := folder / "static-pods").mkdir()
    static_pods.chmod(0o755)
    paths = {"containerRuntimeEndpoint": f"unix://{runtime_socket}", "staticPodPath": str(static_pods)}
    options = {
        "etcd": {"data-dir": "/var/lib/etcd", "listen-client-urls": _ETCD, "advertise-client-urls": _ETCD},
        "kube-apiserver": {
            "etcd-servers": _ETCD,
            "bind-address": API[0],
            "secure-port": API[1],
            "advertise-address": ADDRESS,
            "cert-dir": "/var/lib/kube-apiserver",
            "token-auth-file": tokens,
            "authorization-mode": "AlwaysAllow",
            "allow-privileged": "true",
            "endpoint-reconciler-type": "none",
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",
            "enable-priority-and-fairness": "false",
            "service-cluster-ip-range": "198.19.0.0/24",
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
        },
        "kube-scheduler": {"kubeconfig": kubeconfig, "leader-elect": "false", "secure-port": 0},
        "kubelet": {
            "config": write("kubelet.json", json.dumps(_KUBELET | paths)),
            "kubeconfig": kubeconfig,
            "hostname-override": NODE,
            "node-ip": ADDRESS,
            "v": 2,
        },
    }
    return {name: [find(name), *(f"--{k}={v}" for k, v in options[name].items())] for name in NAMES}
