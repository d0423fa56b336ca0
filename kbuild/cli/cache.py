"""`kbuild cache`."""

import json
import os
import sys
from argparse import ArgumentParser, Namespace

from kbuild.cli.options import add_settings, settings_from
from kbuild.cli.tables import print_kernels
from kbuild.commands import listing
from kbuild.engine.report import show_size
from kbuild.engine.sources import kernel_folder
from kbuild.errors import KbuildError, SettingsError
from kbuild.store import bundle
from kbuild.store.cache import MISS, Cache


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=_ACTIONS)
    parser.add_argument("file", nargs="?", metavar="FILE", help="a bundle; to list, also a folder of kernels")
    parser.add_argument("--from", dest="folder", metavar="DIR", help="export only the kernels of this folder")
    parser.add_argument("--json", action="store_true", help="print the statistics or the list as JSON")
    parser.set_defaults(intermixed=True)
    add_settings(parser, "cache_dir", "cache_size", "log_level")


def run(arguments: Namespace) -> int:
    if arguments.action != "list" and (arguments.action in ("export", "import")) != (arguments.file is not None):
        raise SettingsError(f"cache {arguments.action} takes {'no' if arguments.file else 'a'} FILE")
    if arguments.json and arguments.action not in ("stats", "list"):
        raise SettingsError("--json is for cache stats and cache list")
    if arguments.folder is not None and arguments.action != "export":
        raise SettingsError("--from is for cache export")
    if arguments.action == "list" and arguments.file is not None:
        return _list_file(arguments.file, arguments.json)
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


def _list(cache: Cache, arguments: Namespace) -> int:
    print_kernels(listing.of_entries(listing.entries_of(cache)), False, arguments.json)
    return 0


def _list_file(path: str, as_json: bool) -> int:
    if os.path.isdir(path):
        print_kernels(listing.of_folder(kernel_folder(path)), True, as_json)
    else:
        print_kernels(listing.of_entries(bundle.entries_in(path)), False, as_json)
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
    if arguments.folder is None:
        count = bundle.export(arguments.file, [stored.key for stored in sorted(cache.stored())], cache.read)
    else:
        chosen = listing.FolderEntries(kernel_folder(arguments.folder), cache)
        count = bundle.export(arguments.file, chosen.keys, chosen.read)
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


_ACTIONS = {"stats": _stats, "list": _list, "verify": _verify, "gc": _collect, "export": _export, "import": _import}
