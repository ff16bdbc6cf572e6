import json
import textwrap

import pytest

from hirsel.model.errors import BadRequest
from hirsel.trust.invitation import Invitation, parse_invitation

INVITATION = Invitation(["10.0.0.1:7711", "[fd00::1]:7711"], "ab" * 32, "cd" * 20)
WORD = INVITATION.word()
LINES = textwrap.wrap(WORD, 30)


@pytest.mark.parametrize(
    "text",
    [
        WORD,
        WORD.upper(),
        f"\ufeff {WORD}\r\n\r\n",
        f"\u201c{WORD}\u201d.",
        "\r\n".join(LINES),
        "\n".join(f"> {line}" for line in LINES),
        "\u200b".join(LINES),
        " \\\n".join(LINES),
        "=\n".join(LINES),
        f"On hirsel1.example.org, run\n```\nhirsel join {WORD} --name gpu2\n```\nAgain: {WORD}",
        json.dumps({"invitation": WORD, "expires_at": 1.5}),
    ],
)
def test_it_is_found_however_it_was_passed_on(text):
    assert parse_invitation(text) == INVITATION


def test_no_cut_and_no_slip_of_one_letter_gives_an_invitation():
    for at in range(len("hirsel1"), len(WORD)):
        for wrong in (WORD[:at], WORD[:at] + "ab"[WORD[at] == "a"] + WORD[at + 1 :]):
            with pytest.raises(BadRequest, match="cut off or mistyped"):
                parse_invitation(wrong)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not an invitation"),
        (WORD[3:], "not an invitation"),
        (WORD.replace("hirsel1", "hirsel2"), "newer release"),
        (WORD + "\n" + INVITATION._replace(secret="ef" * 20).word(), "2 different invitations"),
        ("hirsel1 a " * 6000, "cut off or mistyped"),
    ],
    ids=range(5),
)
def test_anything_else_is_refused_with_its_cause(text, message):
    with pytest.raises(BadRequest, match=message):
        parse_invitation(text)
