"""`kbuild cache`."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace

from kbuild.cli.options import add_settings, settings_from
from kbuild.engine.report import show_size
from kbuild.errors import KbuildError, SettingsError
from kbuild.store import bundle
from kbuild.store.cache import MISS, Cache


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=_ACTIONS)
    parser.add_argument("file", nargs="?", metavar="FILE", help="the bundle to export or import")
    parser.add_argument("--json", action="store_true", help="print the statistics as JSON")
    parser.set_defaults(intermixed=True)
    add_settings(parser, "cache_dir", "cache_size", "log_level")


def run(arguments: Namespace) -> int:
    if (arguments.action in ("export", "import")) != (arguments.file is not None):
        raise SettingsError(f"cache {arguments.action} takes {'no' if arguments.file else 'a'} FILE")
    if arguments.json and arguments.action != "stats":
        raise SettingsError("--json is for cache stats")
    settings = settings_from(arguments)
    if settings.cache_dir is None:
        raise SettingsError("there is no home folder to hold a cache; set KBUILD_CACHE_DIR")
    return _ACTIONS[arguments.action](Cache(settings.cache_dir, settings.cache_size), arguments)


def _stats(cache: Cache, arguments: Namespace) -> int:
    sizes, totals = [stored.size for stored in cache.stored()], cache.totals()
    reasons = {event.removeprefix(MISS): count for event, count in totals.most_common() if event.startswith(MISS)}
    counts = {name.replace(" ", "_"): totals[name] for name in ("hits", "shared hits", "damaged", "evicted")}
    stats = {"folder": cache.folder, "entries": len(sizes), "bytes": sum(sizes), "limit": cache.limit, **counts}
    if arguments.json:
        print(json.dumps(stats | {"misses": sum(reasons.values()), "miss_reasons": reasons}))
        return 0
    print(f"folder   {cache.folder}")
    print(f"entries  {len(sizes)}, {show_size(sum(sizes))} of {show_size(cache.limit)}")
    print(f"hits     {totals['hits']}, {totals['shared hits']} of them from the shared cache")
    print(f"misses   {sum(reasons.values())}")
    for reason, count in reasons.items():
        print(f"  {count:>6} {reason}")
    print(f"damaged  {totals['damaged']}\nevicted  {totals['evicted']}")
    return 0


def _verify(cache: Cache, arguments: Namespace) -> int:
    keys = [stored.key for stored in cache.stored()]
    damaged = [key for key in keys if cache.read(key) is None]
    removed = sum(map(cache.discard, damaged))
    for key in damaged:
        print(f"damaged: {key}")
    cache.counts["damaged"] += len(damaged)
    cache.flush()
    fate = "removed" if removed == len(damaged) else f"{removed} removed; {cache.folder} cannot be written"
    print(f"{len(keys) - len(damaged)} entries are sound, {len(damaged)} damaged and {fate}")
    return 1 if damaged else 0


def _collect(cache: Cache, arguments: Namespace) -> int:
    evicted = cache.collect(cache.limit)
    print(f"removed {len(evicted)} entries, {show_size(sum(stored.size for stored in evicted))}")
    if sum(stored.size for stored in cache.stored()) > cache.limit and cache.trouble:
        raise KbuildError(cache.trouble)
    return 0


def _export(cache: Cache, arguments: Namespace) -> int:
    count = bundle.export(cache, arguments.file)
    is_output = os.path.samestat(os.stat(arguments.file), os.fstat(1))
    print(f"exported {count} entries to {arguments.file}", file=sys.stderr if is_output else sys.stdout)
    return 0


def _import(cache: Cache, arguments: Namespace) -> int:
    try:
        added, present, refused = bundle.import_into(cache, arguments.file)
    finally:
        cache.flush()
    for member, cause in refused:
        print(f"kbuild: {arguments.file}: refused {member[:200]!r}, which {cause}", file=sys.stderr)
    print(f"imported {added} entries; {present} were there already, and {len(refused)} were refused")
    return 1 if refused else 0


_ACTIONS = {"stats": _stats, "verify": _verify, "gc": _collect, "export": _export, "import": _import}
