"""The MindSpore that asked for a folder's kernels. The folder keeps it, so that a later build has the same backends."""

import contextlib
import json
import os
from typing import NamedTuple

from kbuild.settings import Settings
from kbuild.store import files
from kbuild.store.folder import OWN_FOLDER, Folder

_VERSION = 1
# AKG takes minutes and gigabytes over a whole cluster. It still gets `ops.Custom`, which is a kernel of its own.
_WHOLE_CLUSTER_ROUTES = (("Fused_Custom_*", ()), ("*", ("native",)))


class Origin(NamedTuple):
    python: str
    mindspore: str  # the package's folder
    has_whole_clusters: bool

    def applied_to(self, settings: Settings) -> Settings:
        """What the settings name themselves stays."""
        backends = dict(settings.backends)
        for name in ("akg", "tbe"):
            if not {"python", "command"} & backends.get(name, {}).keys():
                backends[name] = {"python": self.python, "mindspore": self.mindspore, **backends.get(name, {})}
        routes = _WHOLE_CLUSTER_ROUTES if self.has_whole_clusters and not settings.backend else ()
        return settings._replace(backends=backends, kernels=(*settings.kernels, *routes))

    def remember(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            if read(folder) != self:
                Folder(folder).create()
                files.replace(_path(folder), json.dumps({"version": _VERSION, **self._asdict()}).encode())


def recall(folder: str, settings: Settings) -> Settings:
    origin = read(folder)
    return origin.applied_to(settings) if origin and os.path.isdir(origin.mindspore) else settings


def _path(folder: str) -> str:
    return f"{folder}/{OWN_FOLDER}/origin.json"


def read(folder: str) -> Origin | None:
    """Another user's file is passed over, since it names a program to run."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if os.stat(_path(folder)).st_uid == os.geteuid():
            stored = json.loads(files.read(_path(folder)))
            return Origin(str(stored["python"]), str(stored["mindspore"]), bool(stored["has_whole_clusters"]))
    return None
