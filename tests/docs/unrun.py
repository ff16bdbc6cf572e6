"""The manual's commands that are parsed and not run, each with the reason."""

import re

UNRUN = {
    r"^make (quick|test|bench|soak)|pytest |benchmarks/|-m soak": "they are tests or benchmarks",
    r"^make demo": "tests/examples/test_digits.py runs its script",
    r"^python3 -m venv|^pip install": "tests/packaging installs, in environments of its own",
    r"^hirsel doctor --run": "tests/selftest runs it; here its jobs would count among the manual's own",
    r"^hirsel kube-plugin": "it runs until stopped, beside a kubelet, as in tests/kubernetes",
    r"^(loginctl|systemctl) ": "they would change this machine's systemd",
    r"examples/(ddp|lightning|accelerate)/train.py": (
        "with --gpu they would find a machine's real cards; tests/examples runs them without"
    ),
    r"examples/trainers/": "they are slow, and tests/examples/test_trainers.py runs both without --gpu",
    r"^python submit.py": "they are slow, and tests/examples/test_federated.py runs both",
    r"--image ": "they would pull from public registries; tests/containers runs images from its own",
    r"hirsel forward |\{port\}|HIRSEL_PORT": "they run until stopped; tests/servers runs servers of its own",
    r"vllm serve": "it needs vLLM and a real card",
    r"accelerate launch --multi_gpu": "it needs real cards",
    r"--launcher .* (mpiexec -f|srun) ": "they need MPICH's launcher as `mpiexec`, or an allocation",
}


def is_run(command):
    return not any(re.search(pattern, command.text) for pattern in UNRUN)
