"""`python faulty.py FOLDER SEED WORD...` runs kbuild while a third of its calls on files in FOLDER fail."""

import errno
import os
import random
import sys

from kbuild.cli import main

folder, chance = sys.argv.pop(1), random.Random(sys.argv.pop(1))


def fail_at_times(event, arguments):
    touches = event in ("fcntl.lockf", "os.chmod") or (arguments and str(arguments[0]).startswith(folder))
    if (event == "open" or event.startswith(("os.", "fcntl."))) and touches and chance.random() < 1 / 3:
        number = chance.choice([errno.ESTALE, errno.EIO, errno.ENOLCK, errno.ENOENT])
        raise OSError(number, os.strerror(number))


sys.addaudithook(fail_at_times)
main()
