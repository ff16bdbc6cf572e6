import pytest

from hirsel.model.text import counted, printable, quoted, quoted_path, readable


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("naïve 训练 C:\\data", "naïve 训练 C:\\data"),
        ("\x1b[2Jred", r"\x1b[2Jred"),
        ("a\r\n\tb", r"a\r\n\tb"),
        ("\x9b\x7f", r"\x9b\x7f"),
        ("\N{RIGHT-TO-LEFT OVERRIDE}é", r"\u202eé"),
        ("caf\udce9", r"caf\xe9"),
        ("\ud800", r"\ud800"),
    ],
    ids=ascii,
)
def test_what_a_terminal_would_act_on_is_spelled_out(text, shown):
    assert printable(text) == shown


def test_a_long_value_is_cut_but_a_path_is_not():
    assert quoted("\n" + "x" * 500) == "'\\n" + "x" * 79 + "...'"
    assert quoted_path("/x" * 200 + "\n") == "'" + "/x" * 200 + "\\n'"


def test_stray_bytes_are_spelled_out():
    assert readable(b"caf\xc3\xa9 \xff") == r"café \xff"


def test_counts_agree_with_their_nouns():
    assert [counted(count, "card") for count in (0, 1, 2000)] == ["0 cards", "1 card", "2,000 cards"]
