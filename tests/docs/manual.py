"""Reads the manual: its pages, their blocks, and the commands in those."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
_FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
_PROMPT = re.compile(r"(\w*)\$ (.*)")


class Command(NamedTuple):
    text: str
    machine: str = ""
    output: tuple[str, ...] = ()


class Block(NamedTuple):
    heading: str
    lead: str
    """The line before it."""
    language: str
    text: str

    def commands(self):
        """One for each line of an `sh` block, or each prompt of a `console` block."""
        lines = self.text.replace("\\\n", " ").splitlines()
        if self.language == "sh":
            return [Command(line) for line in lines if line.strip()]
        found = []
        for line in lines if self.language == "console" else ():
            if prompt := _PROMPT.fullmatch(line):
                found.append(Command(prompt[2], prompt[1]))
            else:
                found[-1] = found[-1]._replace(output=(*found[-1].output, line))
        return found


class Page:
    def __init__(self, path):
        self.path, self.name, self.text = path, str(path.relative_to(ROOT)), path.read_text()
        self.prose = _FENCED.sub("", self.text)
        self.blocks = []
        for found in _FENCED.finditer(self.text):
            before = _FENCED.sub("", self.text[: found.start()])
            self.blocks.append(Block(_headings(before)[-1], before.strip().splitlines()[-1], *found.groups()))

    def __repr__(self):
        return self.name

    def anchors(self):
        """As GitHub makes them."""
        return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in _headings(self.prose)}

    def section(self, heading):
        """Up to the next heading of any level."""
        return re.search(
            rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", self.prose, re.DOTALL | re.MULTILINE
        )[1]


def _headings(text):
    return re.findall(r"^#+ (.*)", text, re.MULTILINE)


PAGES = {
    page.name: page
    for page in map(
        Page, [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *ROOT.glob("examples/*/*.md")]
    )
}
