"""The examples of docs/trainers.md, each on two ranks, preempted once and killed once."""

import re
from pathlib import Path

import pytest

from rigs.needs import need, slow
from rigs.pools import PYTHON, eventually

RESULT = re.compile(r"after (\d+) steps the weights are (\w+)")
PATIENCE = 400
FETCH = """
from huggingface_hub import snapshot_download
files = ["config.json", "model.safetensors", "tokenizer*.json", "special_tokens_map.json", "vocab.txt"]
print(snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files))
"""


def recovers(home, *command):
    """Returns the folder of the framework's own checkpoints."""
    home.hirsel("up", "--cpus", 2)
    faults = Path(__file__).with_name("with_faults.py")
    options = ("-n", 2, "--preemptible", "--stall-after", "10m", "--grace", "5m")
    job = home.submit(*options, PYTHON, faults, *command, "--every", "1s", "--output", "broken")

    eventually((home.folder / "waiting").exists, PATIENCE)
    assert eventually(lambda: home.show(job)["step"] is not None)
    unbroken = home.submit("-n", 2, "--priority", 10, PYTHON, faults, *command, "--output", "unbroken")
    home.hirsel("wait", unbroken, job, timeout=2 * PATIENCE)

    ((steps, _),) = expected = set(RESULT.findall(home.logs(unbroken)))
    assert RESULT.findall(home.logs(job)) == [*expected] * 2
    view = home.show(job)
    preempted, killed, last = view["attempts"]
    assert "preempted" in preempted["reason"] and "SIGKILL" in killed["reason"], view["attempts"]
    assert 2 <= preempted["checkpoint_step"] == killed["resumed_step"] < killed["checkpoint_step"]
    assert killed["checkpoint_step"] == last["resumed_step"] < int(steps)
    assert view["step"] == view["checkpoint_step"] == int(steps)
    said = home.hirsel("logs", job)
    assert "differ" not in "".join(re.findall("hirsel: .*", said.stdout + said.stderr))
    home.hirsel("checkpoint", "verify", view["checkpoint_dir"])
    return home.folder / "broken"


@pytest.mark.timeout(4 * PATIENCE)
def test_a_fine_tune_with_hugging_faces_trainer(home, example):
    script = example("trainers/finetune.py", "transformers")
    fetched = home.execute(PYTHON, "-c", FETCH, status=None, timeout=PATIENCE)
    need(fetched.returncode == 0, f"needs a model from Hugging Face: {fetched.stderr[-200:]}")

    output = recovers(home, script, "--model", fetched.stdout.strip(), "--samples", 40, "--epochs", 2)

    assert (output / "checkpoint-10/model.safetensors").exists()


@slow
@pytest.mark.timeout(4 * PATIENCE)
def test_a_lightning_script(home, example):
    output = recovers(home, example("trainers/classify.py", "lightning", "sklearn"), "--epochs", 2)

    assert [path.name for path in output.iterdir()] == [path.name for path in home.folder.glob("unbroken/*")]
