"""`kbuild.attach`."""

import os

from kbuild.errors import KbuildError
from kbuild.framework.hook import kbuild_hook
from kbuild.framework.session import OWN_COMMAND


def attach(*flags: str | os.PathLike[str]) -> None:
    """Makes kbuild the build server of this process and its children. `flags` are those of `kbuild run`.

    Call it before MindSpore builds its first kernel, whether or not MindSpore is imported yet.
    """
    try:
        kbuild_hook.attach([*OWN_COMMAND, "run", "--attached", *(os.fspath(flag) for flag in flags)])
    except RuntimeError as error:
        raise KbuildError(str(error)) from None
