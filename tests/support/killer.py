"""`python killer.py ROUNDS` changes the descriptions in `src`, starts a build and kills it, again and again.

Half the builds are killed after a random time, and half just before a random one of their calls on files, which
finds the narrow windows that timing would miss. It prints how many were killed before they ended.
"""

import os
import random
import signal
import sys
import time
from pathlib import Path

# Loaded once, so that the kills land in the build and not in its start-up.
import kbuild.cli.build
import kbuild.engine.local.pool
from tests.support.building import assert_whole, description

chance = random.Random(1)
WORDS = ["build", "src", "-o", "out", "--backend=one", "-j2"]


def start(calls=None):
    def count(event, arguments):
        nonlocal calls
        if event in ("open", "os.rename", "os.remove") and os.getcwd() in str(arguments[0]):
            calls -= 1
            if not calls:
                os.kill(builder, signal.SIGKILL)

    if pid := os.fork():
        return pid
    builder = os.getpid()
    if calls:
        sys.addaudithook(count)
    os._exit(kbuild.cli.execute(WORDS))


def change():
    for name in "abcdef":
        Path(f"src/{name}.info").write_bytes(description(name, float(chance.randrange(30))))


def finish():
    assert os.waitpid(start(), 0)[1] == 0
    assert_whole(Path("out"))
    assert len(list(Path("out").glob("*.json"))) == 6


change()
finish()
change()
began = time.monotonic()
finish()
seconds, killed = time.monotonic() - began, 0
while killed < int(sys.argv[1]):
    change()
    if killed % 2:
        pid = start()
        time.sleep(chance.uniform(0, seconds))
        os.kill(pid, signal.SIGKILL)
    else:
        pid = start(calls=chance.randrange(1, 90))
    status = os.waitpid(pid, 0)[1]
    assert status in (0, signal.SIGKILL)
    killed += status != 0
    assert_whole(Path("out"))
    if chance.random() < 0.3:
        finish()
print(killed)
