"""The cluster as the engine sees it."""

import contextlib
import itertools
import re
from collections.abc import Iterator

from kbuild import child_process, log
from kbuild.backends.registry import Registry
from kbuild.engine.jobs import Outcome, Task
from kbuild.errors import KbuildError, SettingsError
from kbuild.settings import Settings

_LEAST_ROOM = 256
_ROOM_PER_SLOT = 64  # enough to fill the batches that run and those that wait
_MOST_ROOM = 20_000
_SEND_AT_ONCE = 64
_ADDRESS = re.compile(r"(tcp://|tls://)?([\w.-]+|\[[\w:.%]+\]):(?P<port>\d{1,5})")


def connect(settings: Settings, registry: Registry) -> "Cluster":
    """The scheduler is first called when there is a job for it."""
    address = str(settings.cluster).strip().rstrip("/")
    if not (parts := _ADDRESS.fullmatch(address)) or int(parts["port"]) > 0xFFFF:
        raise SettingsError(
            "--cluster must be the address that `dask scheduler` prints, such as tcp://HOST:8786 or tls://HOST:8786"
        )
    child_process.require("distributed")
    return Cluster(settings._replace(cluster=address, backends=dict(registry.options)))


class Cluster:
    """An `Executor`. When the scheduler cannot be reached no task can end, and `wait` raises `KbuildError`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._client: child_process.ChildProcess | None = None
        # The engine's ids start again with each build, and an outcome of the last one may still be on its way.
        self._serials = itertools.count()
        self._ids: dict[int, int] = {}
        self._unsent: list[Task] = []
        self._room = _LEAST_ROOM
        self._failure = ""

    def has_room(self, task: Task) -> bool:
        return len(self._ids) < self._room

    def submit(self, task: Task) -> None:
        serial = next(self._serials)
        self._ids[serial] = task.id
        self._unsent.append(task._replace(id=serial))
        if len(self._unsent) >= _SEND_AT_ONCE:
            with self._talking() as client:
                self._send(client)

    def wait(self, seconds: float) -> list[tuple[int, Outcome]]:
        ended: list[tuple[int, Outcome]] = []
        with self._talking() as client:
            self._send(client)
            for message in client.receive(seconds):
                match message:
                    case ("ended", outcomes):
                        ended += [(self._ids.pop(n), outcome) for n, outcome in outcomes.items() if n in self._ids]
                    case ("slots", slots):
                        self._room = min(max(_LEAST_ROOM, slots * _ROOM_PER_SLOT), _MOST_ROOM)
                    case ("note", text):
                        log.info(text)
                    case ("failed", why):
                        self._failure = why
            if self._failure and not ended:
                raise KbuildError(self._failure)
        return ended

    def cancel(self) -> None:
        self._ids.clear()
        self._unsent.clear()
        if self._client:
            with self._talking() as client:
                client.send(None)

    def close(self) -> None:
        """The scheduler cancels the tasks of a client that has gone."""
        client, self._client, self._failure = self._client, None, ""
        if client:
            client.kill()
        self.cancel()

    def _send(self, client: child_process.Channel) -> None:
        if self._unsent:
            client.send(self._unsent)
            self._unsent = []

    @contextlib.contextmanager
    def _talking(self) -> Iterator[child_process.Channel]:
        try:
            if self._client is None:
                self._client = child_process.ChildProcess("kbuild.engine.cluster.dask_client")
                self._client.send(self._settings)
            yield self._client
        except BaseException as error:  # an interrupt too, which may have cut a message in two
            self.close()
            if isinstance(error, EOFError | OSError):
                raise KbuildError(f"the process that talks to {self._settings.cluster} has ended") from None
            raise
