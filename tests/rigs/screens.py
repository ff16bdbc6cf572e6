"""Output as programs write it, each with the lines that a terminal is left showing."""

SCREENS = [
    (
        "\router 0%\n\rinner 0%\x1b[A\n\rinner 50%\x1b[A\n\r         \x1b[A\router 50%\n\rinner 9%\x1b[A\n\n",
        ["outer 50%", "inner 9%"],
    ),
    ("\x1b[1mbold\x1b(B\x1b[m plain\n", ["bold plain"]),
    ("see \x1b]8;;http://localhost/run\x1b\\the run\x1b]8;;\x1b\\.\x1b]0;title\x07\n", ["see the run."]),
    ("working |\b/\b-\b\\\bdone\n", ["working done"]),
    ("a long line\rshort\n", ["shortg line"]),
    ("a long line\r\x1b[Kshort\r\n", ["short"]),
    ("\x1b[?25lone 1\ntwo 1\r\x1b[2K\x1b[1A\x1b[2Kone 2\ntwo 2\n\x1b[?25h", ["one 2", "two 2"]),
    ("keep\nold\nolder\n\x1b[2F\x1b[Jnew\n", ["keep", "new"]),
    ("a\tb\x07\x1b[3Gc\x1b[2Cd\n", ["a c  d  b"]),
]
