"""The engine, which every entrance goes through."""

import importlib
import os
from types import TracebackType
from typing import Any, Self

from kbuild.backends.registry import Registry
from kbuild.engine import models
from kbuild.engine.build import Build, OnKernel
from kbuild.engine.caches import Caches
from kbuild.engine.jobs import Executor, SharedCache
from kbuild.engine.report import Report
from kbuild.engine.request import Request
from kbuild.errors import SettingsError
from kbuild.settings import Settings, as_flag
from kbuild.store.cache import Cache
from kbuild.store.folder import Folder
from kbuild.store.outputs import check_replaceable

# The settings that bring in the extra `cluster`. Each names a function of the settings and the registry.
_EXTRAS = {
    "cluster": "kbuild.engine.cluster.executor:connect",  # gives an `Executor`
    "remote_cache": "kbuild.store.shared:connect",  # gives a `SharedCache`
}


class Engine:
    """Builds any number of requests on one pool, which starts with the first job.

    It forks, so its process must have no other threads. `kbuild.build` is for programs that may have some.
    """

    def __init__(self, settings: Settings) -> None:
        """Raises `SettingsError`."""
        self.settings = settings
        self.registry = Registry.checked(settings)
        self._pool: Executor | None = None
        self._folder: Folder | None = None
        self._cluster: Executor | None = self._extra("cluster")
        shared: SharedCache | None = self._extra("remote_cache")
        local = Cache(settings.local_cache, settings.cache_size) if settings.local_cache else None
        self._caches = Caches(local, shared)

    def build(self, request: Request, on_kernel: OnKernel | None = None) -> Report:
        """`on_kernel` is called as each kernel ends, once its files are in place. Raises `KbuildError`."""
        if not request.output:  # as a shell's unset variable gives
            raise SettingsError("the output folder's name is empty; the working folder is `.`")
        check_replaceable(request.trace, "a trace")

        def run(one: Request) -> Report:
            return Build(one, self.settings, self.registry, self._caches, self._executor, self._open, on_kernel).run()

        has_models = any(map(models.is_model, request.sources))
        return models.build_with_models(request, self.settings, run) if has_models else run(request)

    def rest(self) -> None:
        """Lets the workers go. The next job starts new ones."""
        self._folder = None
        for part in (self._pool, self._cluster, self._caches.shared):
            if part:
                part.close()

    def close(self) -> None:
        self.rest()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _open(self, path: str) -> Folder:
        """A series of requests for one folder reads its manifest once."""
        if self._folder and self._folder.path == os.path.abspath(path):
            self._folder.manifest.refresh()
        else:
            self._folder = Folder(path)
        return self._folder

    def _executor(self, local: bool) -> Executor:
        if self._cluster and not local:
            return self._cluster
        if self._pool is None:
            from kbuild.engine.local.pool import Pool

            self._pool = Pool(self.registry, self.settings.jobs, self.settings.memory)
        return self._pool

    def _extra(self, setting: str) -> Any:
        if not getattr(self.settings, setting):
            return None
        module, _, function = _EXTRAS[setting].partition(":")
        try:
            return getattr(importlib.import_module(module), function)(self.settings, self.registry)
        except ImportError as error:
            raise SettingsError(f"{as_flag(setting)} needs `pip install 'kbuild[cluster]'`: {error}") from None
