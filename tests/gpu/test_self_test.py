"""This test runs `hirsel doctor --run` on the machine's real cards. It needs no PyTorch."""

import json
import os
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.gpu


def listed_devices():
    """Return the cards and MIG instances as NVIDIA's own tool lists them."""
    if not shutil.which("nvidia-smi"):
        return ""
    return subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout


@pytest.mark.timeout(600)
def test_the_self_test_passes_and_changes_no_instance(new_home):
    if "UUID: GPU-" not in (before := listed_devices()):
        pytest.skip("needs a real NVIDIA card")
    home = new_home(env={"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")})

    done = home.hirsel("doctor", "--run", "--json", status=None, timeout=540)

    assert done.returncode == 0, done.stdout + done.stderr
    assert listed_devices() == before
    report = json.loads(done.stdout)
    assert report["cards"] and all(card["uuid"] in before for card in report["cards"])
    passed = {check["name"] for check in report["checks"] if check["result"] == "passed"}
    assert passed >= {"card", "monitor"}, f"no card was free:\n{done.stdout}"
    assert passed >= {"context", "overrun"} or any(card["mig_mode"] for card in report["cards"]), done.stdout
