"""The local cache and the shared one behind it, as one. Either may be absent."""

from collections.abc import Sequence

from kbuild.engine.jobs import SharedCache
from kbuild.store import entry as entries
from kbuild.store.cache import Cache
from kbuild.store.entry import Entry


class Caches:
    def __init__(self, local: Cache | None, shared: SharedCache | None) -> None:
        self.local, self.shared = local, shared

    def get(self, key: str) -> Entry | None:
        """From the local cache only."""
        return self.local.get(key) if self.local else None

    def fetch(self, keys: Sequence[str]) -> dict[str, Entry]:
        """From the shared cache only. What is found is kept locally."""
        found = {}
        for key, blob in (self.shared.fetch(keys) if self.shared and keys else {}).items():
            if entry := entries.decode(key, blob):
                found[key] = entry
                self.count("shared hits")
                if self.local:
                    self.local.put(key, blob, entry.label)
            else:
                self.count("damaged")
        return found

    def put(self, key: str, entry: Entry) -> None:
        if self.local or self.shared:
            blob = entries.encode(key, entry)
            if self.local:
                self.local.put(key, blob, entry.label)
            if self.shared:
                self.shared.store(key, blob)

    def discard(self, key: str) -> None:
        if self.local:
            self.local.discard(key)

    def claim(self, key: str) -> bool:
        return self.local.claim(key) if self.local else True

    def release(self, key: str) -> None:
        if self.local:
            self.local.release(key)

    def count(self, event: str) -> None:
        if self.local:
            self.local.counts[event] += 1

    def flush(self, in_haste: bool) -> list[str]:
        """Ends a build, and returns warnings."""
        warnings = list(self.shared.flush()) if self.shared and not in_haste else []
        if self.local:
            trouble, self.local.trouble = self.local.trouble, ""
            self.local.flush()
            self.local.trouble = ""
            warnings += [trouble] if trouble else []
        return warnings
