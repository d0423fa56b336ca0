"""Python runs this as it starts, since `kbuild run` puts this folder first on PYTHONPATH."""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def load_hook():  # type: ignore[no-untyped-def]  # any Python must be able to read this file
    """Loads this folder as a package of its own, since kbuild is not installed in the program's Python."""
    sys.modules.setdefault("_kbuild", type(sys)("_kbuild")).__path__ = [_HERE]
    return __import__("_kbuild.kbuild_hook").kbuild_hook


def _start():  # type: ignore[no-untyped-def]
    if os.path.dirname(getattr(sys, "argv", [""])[0]) == _HERE:
        return  # MindSpore is starting its build server, which is no part of the user's program
    sys.path[:] = [path for path in sys.path if path != _HERE]
    is_wanted = "_KBUILD_SESSION" in os.environ or os.path.exists(os.path.join(_HERE, "frozen.json"))
    if (
        sys.version_info >= (3, 9) and is_wanted and "_kbuild" not in sys.modules
    ):  # `kbuild run` wins over a frozen copy
        load_hook().install()  # type: ignore[no-untyped-call]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the user's own
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _start()  # type: ignore[no-untyped-call]
