import re

import numpy
import pytest

from rigs.pools import PYTHON


@pytest.fixture
def folder(example):
    return example("federated", "torch", "PIL")


@pytest.fixture
def north(new_home, folder):
    """The home of the node with GPUs, in a pool made from the example's two config files."""
    north, south = new_home("north"), new_home("south")
    north.hirsel(
        "up", "--config", folder / "gpu-node.toml", "--listen", "127.0.0.1:0", "--simulate", "a100-40gb:2"
    )
    south.hirsel("join", north.hirsel("invite").stdout.strip(), "--config", folder / "cpu-node.toml")
    return north


def write_kvasir(root, count):
    """Red boxes on a grey ground, in JPEGs that differ in size as Kvasir-SEG's do."""
    from PIL import Image

    random = numpy.random.default_rng(0)
    for number in range(count):
        mask = numpy.zeros((50 + number, 70 - number, 3), "uint8")
        top, left = random.integers(0, 25, 2)
        mask[top : top + 22, left : left + 22] = 255
        image = numpy.where(mask, [200, 80, 70], 110) + random.integers(-20, 20, mask.shape)
        for kind, pixels in (("images", image), ("masks", mask)):
            (root / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.astype("uint8")).save(root / kind / f"cju{number:04}.jpg")
    return root


def assert_learned_together(text):
    rounds = re.findall(r"^round \d+: held-out loss (\S+), Dice (\S+)$", text, re.MULTILINE)
    (first_loss, _), *_, (last_loss, last_dice) = rounds
    assert float(last_loss) < float(first_loss) / 2 and float(last_dice) > 0.7, text
    weights = re.findall(r"ends with weights that sum to (\S+)", text)
    assert len(weights) == 2 and weights[0] == weights[1]


@pytest.mark.parametrize(
    ("policy", "given"), [("cuda-preferred", "4.0 GiB of card 0"), ("cpu-only", "no GPU")]
)
def test_two_unlike_nodes_train_one_model(north, folder, policy, given):
    text = north.execute(PYTHON, folder / "submit.py", "--device-policy", policy).stdout

    listing = text.partition("is submitted")[0]
    assert "cpu-node (up): no GPU" in listing and listing.count("simulated A100-40GB") == 2
    assert f"ran on gpu-node with {given}\n" in text
    assert "ran on cpu-node with no GPU\n" in text
    assert_learned_together(text)


def test_requiring_a_gpu_is_refused_by_the_name_of_the_node_without_one(north, folder):
    done = north.execute(PYTHON, folder / "submit.py", "--device-policy", "cuda-required", status=1)

    assert "cpu-node can never hold" in done.stderr and "Traceback" not in done.stderr


def test_nodes_split_a_folder_in_the_layout_of_kvasir_seg(north, folder, tmp_path):
    data, model = write_kvasir(tmp_path / "Kvasir SEG", 21), tmp_path / "model.pt"
    options = ["--data", data, "--split", "--rounds", 12, "--save", model]

    text = north.execute(PYTHON, folder / "submit.py", *options).stdout

    assert "rank 0 trains on 9 images and holds out 2" in text
    assert "rank 1 trains on 8 images and holds out 2" in text
    assert_learned_together(text)
    assert model.stat().st_size > 0


def test_a_missing_mask_is_named(home, folder, tmp_path):
    data = write_kvasir(tmp_path / "data", 3)
    mask = data / "masks/cju0001.jpg"
    mask.unlink()

    done = home.execute(PYTHON, folder / "train.py", "--data", data, status=1)

    assert done.stderr == f"cannot read {mask}: No such file or directory\n"


def test_a_model_that_could_not_be_saved_is_not_trained(home, folder):
    done = home.execute(PYTHON, folder / "train.py", "--save", "absent/model.pt", status=2)

    assert "there is no folder absent" in done.stderr and done.stdout == ""
