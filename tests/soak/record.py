"""One file to which every rank and every lease's holder appends. Its order is the truth, with no clock."""

import json
import os
from dataclasses import dataclass, field


@dataclass
class Life:
    """A rank, a command within one, a lease or a reservation. `first` and `last` are line numbers."""

    job: str
    attempt: str
    first: int
    last: int
    rank: int = 0
    ranks: int = 1
    slices: dict = field(default_factory=dict)
    """Bytes, by device."""
    intents: dict = field(default_factory=dict)
    """Its last line of each kind."""


class Record:
    def __init__(self, path):
        self.path = path
        path.touch()
        path.chmod(0o666)

    def say(self, who, did, **facts):
        file = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        os.write(file, json.dumps({"who": who, "did": did, **facts}).encode() + b"\n")
        os.close(file)

    def length(self):
        with self.path.open("rb") as lines:
            return sum(1 for _ in lines)

    def lives(self):
        with self.path.open() as lines:
            return lives_in(json.loads(line) for line in lines if line.endswith("\n"))


def lives_in(lines):
    lives = {}
    for number, line in enumerate(lines):
        if line["did"] == "began":
            place = {key: line[key] for key in ("rank", "ranks", "slices") if key in line}
            lives[line["who"]] = Life(line["job"], line["attempt"], number, number, **place)
        life = lives[line["who"]]
        life.intents[line["did"]] = line
        if line["did"] != "heard":  # which a command's caller says, some time after its end
            life.last = number
    return list(lives.values())
