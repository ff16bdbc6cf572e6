"""Each message of each release, which its running keepers and agents still send, reads whole."""

import json
from pathlib import Path

import msgspec
import pytest
from released.messages import tagged_classes

from hirsel.model.revisions import KEEPER_REVISION

FRAMES = {path.stem: json.loads(path.read_text()) for path in sorted(Path(__file__).parent.glob("*.json"))}


def assert_holds(now, then):
    if isinstance(then, dict):
        for key in then:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


def test_every_present_message_is_kept():
    kept = FRAMES.get(f"messages-{KEEPER_REVISION}", {})

    assert kept.keys() >= tagged_classes().keys(), "run `python -m released.messages` in tests/"


@pytest.mark.parametrize(("file", "tag"), [(file, tag) for file in FRAMES for tag in FRAMES[file]])
def test_a_released_message_keeps_its_tag_and_every_field(file, tag):
    released = bytes.fromhex(FRAMES[file][tag])

    message = msgspec.msgpack.decode(released, type=tagged_classes()[tag])

    assert_holds(msgspec.msgpack.decode(msgspec.msgpack.encode(message)), msgspec.msgpack.decode(released))
