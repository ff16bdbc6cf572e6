"""`python -m hirsel.node.files.user_helper HOME USER` reads and deletes files as that user.

Paths of logs and checkpoints are the user's to choose, so root must never follow them.
"""

from __future__ import annotations

import sys

import msgspec

from hirsel.home.layout import Home
from hirsel.home.users import UserHome, become, owner_of_files
from hirsel.node.files.orders import FileOrder, carry_out
from hirsel.node.launch import protocol


def main() -> None:
    home = UserHome(Home(sys.argv[1]), sys.argv[2])
    become(owner_of_files(home))
    orders, answers = sys.stdin.buffer, sys.stdout.buffer
    while size := int.from_bytes(orders.read(protocol.HEADER), "big"):
        (order,) = msgspec.msgpack.decode(orders.read(size), type=list[FileOrder])
        answers.write(protocol.frame([carry_out(home, order)]))
        answers.flush()


if __name__ == "__main__":
    main()
