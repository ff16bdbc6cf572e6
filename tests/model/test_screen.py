"""What a terminal would be left showing of a job's last lines."""

import pytest

from hirsel.model.screen import last_error, screen_lines
from rigs.screens import SCREENS

RAISED = 'Traceback (most recent call last):\n  File "a.py", line 4, in <module>\n    f()\n    ~^^\n'


@pytest.mark.parametrize(("output", "shown"), SCREENS)
def test_the_lines_are_those_of_a_terminal(output, shown):
    assert screen_lines(output) == shown


@pytest.mark.parametrize(
    ("output", "line"),
    [
        ("Traceback:\n  x = 1\n\x1b[1;35mKeyError\x1b[0m: 'lr'\n", "KeyError: 'lr'"),
        ("RuntimeError: CUDA error: assert\nFor debugging, pass X=1\n", "RuntimeError: CUDA error: assert"),
        ("loading\nno such data set\n=====\n\n", "no such data set"),
        (" 10%|# |\r 20%|##|\nValueError: nan\n\r 20%|##|\n", "ValueError: nan"),
        ("", None),
        (f"val error: 0.3\n{RAISED}AssertionError\n", "AssertionError"),
        ("val error: 0.3, failed: 0\nno such data set\n", "no such data set"),
        (f"download failed: retrying\n{RAISED}__main__.Diverged: nan\nBye\n", "__main__.Diverged: nan"),
        (f"{RAISED}KeyError: 0\nBye\n", "KeyError: 0"),
        (
            f"{RAISED}RuntimeError: Errors for Net:\n\tMissing key\n",
            "RuntimeError: Errors for Net: Missing key",
        ),
        (
            f"KeyError: 'lr'\nException ignored in: <function __del__>\n{RAISED}OSError: shut\n",
            "KeyError: 'lr'",
        ),
        ("no data\n/a/b.py:3: UserWarning: clean-up failed: busy\n  warn(text)\n", "no data"),
        ("/a/b.py:3: UserWarning: slow\n", "/a/b.py:3: UserWarning: slow"),
        (
            '[rank1]:   File "a.py", line 1, in f\n[rank1]: StopIteration\n[rank1]:[W101 x.cpp:1] leak\n',
            "StopIteration",
        ),
    ],
)
def test_the_last_error_is_not_the_advice_or_the_bar_after_it(output, line):
    assert last_error(output) == line


def test_a_few_bytes_cannot_make_a_long_text():
    assert len("".join(screen_lines("\x1b[99999999999Cx\x1b[99999999999By"))) < 1000
