"""`python faulty.py FOLDER SEED WORD...` runs kbuild while a third of its calls on files in FOLDER fail."""

import errno
import os
import random
import sys

from kbuild.cli import main

folder, chance = sys.argv.pop(1), random.Random(sys.argv.pop(1))


def fail_at_times(event, arguments):
    is_by_descriptor = event in ("fcntl.lockf", "os.chmod") and isinstance(arguments[0], int)
    path = os.readlink(f"/proc/self/fd/{arguments[0]}") if is_by_descriptor else arguments and arguments[0]
    touches = str(path).startswith(folder)
    if (event == "open" or event.startswith(("os.", "fcntl."))) and touches and chance.random() < 1 / 3:
        number = chance.choice([errno.ESTALE, errno.EIO, errno.ENOLCK, errno.ENOENT])
        raise OSError(number, os.strerror(number))


sys.addaudithook(fail_at_times)
main()
