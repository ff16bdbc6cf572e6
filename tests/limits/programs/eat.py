"""Takes MIB mebibytes of RAM, ten at a time, and holds them.

Usage: eat.py MIB [fork] [cache] [shared] [stubborn]
"""

import mmap
import os
import signal
import sys
import time

MIB = 2**20
size, *ways = sys.argv[1:]
if "stubborn" in ways:
    signal.signal(signal.SIGTERM, lambda *_: print("asked to stop", flush=True))
held = []
for _ in range(int(size) // 10):
    held.append(mmap.mmap(-1, 10 * MIB, flags=mmap.MAP_SHARED if "shared" in ways else mmap.MAP_PRIVATE))
    held[-1][::4096] = b"x" * (10 * MIB // 4096)
    time.sleep(0.02)
if "cache" in ways:
    with open("cached", "w+b") as file:
        file.truncate(100 * MIB)
        held.append(mmap.mmap(file.fileno(), 0))
for _ in range(4 * ("fork" in ways)):
    if os.fork() == 0:
        break
for each in held:
    each[::4096]
print("ready", flush=True)
time.sleep(600)
