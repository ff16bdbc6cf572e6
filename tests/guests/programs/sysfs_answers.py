"""Print how a sysfs answers what an administrator might do with one mdev type, as JSON.

python sysfs_answers.py ROOT PARENT TYPE
"""

import errno
import json
import os
import stat
import sys
import uuid
from pathlib import Path

UUID = "4b20d080-1b54-4048-85b3-a6a62d165c01"


def write(path, text):
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_TRUNC)
        try:
            os.write(descriptor, text.encode())
        finally:
            os.close(descriptor)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "ok"


def read(path):
    try:
        return path.read_text()
    except OSError as error:
        return errno.errorcode[error.errno]


def answers(root, parent, name):
    kind, devices = (
        root / "class/mdev_bus" / parent / "mdev_supported_types" / name,
        root / "bus/mdev/devices",
    )
    create, remove, available = kind / "create", devices / UUID / "remove", kind / "available_instances"
    room = int(read(available))
    yield "files", sorted(os.listdir(kind))
    yield "read create", read(create)
    yield "write a count", write(available, "1\n")
    yield "bad UUID", write(create, "x" * 36)
    yield "short UUID", write(create, UUID[:-1])
    yield "UUID and CRLF", write(create, UUID + "\r\n")
    yield "capitals and any last byte", write(create, UUID.upper() + "!")
    yield "listed", [os.listdir(devices), os.listdir(kind / "devices")]
    yield "its type", (devices / UUID / "mdev_type").resolve().name == name
    yield "modes", [stat.filemode(each.stat().st_mode) for each in (create, remove, available)]
    yield "room taken", room - int(read(available))
    yield "repeated UUID", write(create, UUID)
    yield "fill", sorted({write(create, str(uuid.uuid4())) for _ in range(room - 1)})
    yield "full", [read(available), write(create, str(uuid.uuid4()))]
    yield "repeated UUID when full", write(create, UUID)
    yield "remove with a word", write(remove, "yes\n")
    yield "remove with 0", [write(remove, "0\n"), remove.exists()]
    yield "remove with 0x2", [write(remove, "0x2\n"), remove.exists()]
    yield "remove the rest", sorted({write(each / "remove", "1") for each in devices.iterdir()})
    yield "remove again", write(remove, "1\n")
    yield "room is back", int(read(available)) == room


print(json.dumps(dict(answers(Path(sys.argv[1]), *sys.argv[2:]))))
