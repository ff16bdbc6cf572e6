"""Each message of the latest release, which its running keepers and agents still send, reads whole."""

import json
from pathlib import Path

import msgspec
import pytest
from released.messages import tagged_classes

FRAMES = json.loads(Path(__file__).with_name("messages.json").read_text())


def assert_holds(now, then):
    if isinstance(then, dict):
        for key in then:
            assert_holds(now[key], then[key])
    elif isinstance(then, list):
        for pair in zip(now, then, strict=True):
            assert_holds(*pair)
    else:
        assert now == then


@pytest.mark.parametrize("tag", FRAMES)
def test_a_released_message_keeps_its_tag_and_every_field(tag):
    released = bytes.fromhex(FRAMES[tag])

    message = msgspec.msgpack.decode(released, type=tagged_classes()[tag])

    assert_holds(msgspec.msgpack.decode(msgspec.msgpack.encode(message)), msgspec.msgpack.decode(released))
