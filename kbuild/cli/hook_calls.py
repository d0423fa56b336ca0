"""Answers what the hook asks of kbuild while a program runs."""

import json
import os
import time
from argparse import ArgumentParser

from kbuild import log
from kbuild.cli.options import add_settings, settings_from
from kbuild.engine.origin import Origin
from kbuild.errors import KbuildError
from kbuild.framework.hook import kbuild_link as link
from kbuild.framework.recording import Recording
from kbuild.framework.session import HOOK_FOLDER, runtime_library
from kbuild.framework.tally import Tally
from kbuild.settings import Settings


def answer(words: list[str], tally: Tally) -> None:
    """One call of the hook, in the environment of the process that made it."""
    what, subject, *descriptors = words
    if what == "note":
        tally.add("note", subject)
        return
    if what in ("fetch", "refused"):
        with open(int(descriptors[0]), "wb") as hook:
            hook.write(
                runtime_library() if what == "fetch" else " ".join(tally.events()[f"refused {subject}"]).encode()
            )
        return
    session = json.loads(os.environ[link.SESSION])
    try:
        origin = Origin(os.environ[link.PYTHON], os.environ[link.PACKAGE], session["chooses"])
        settings = origin.applied_to(_settings_of(session["folder"], session["settings"]))
        if what == "serve v2":  # its caller would fail on a kernel of AKG's, but can split one that is missing
            settings = settings._replace(backend=settings.backend or ("native",))
        if what.startswith("serve") or what == "plan":
            from kbuild.cli.serve import show_failure
            from kbuild.framework.server import Server

            server = Server(settings, int(subject), True, tally, lambda one: show_failure(one, session["settings"]))
            server.origin = origin
            if session["check"]:  # a recorder has only the first convention's entry point
                server.recording = Recording(session["check"][0], session["check"][1] * (what != "serve v2"))
            (server.answer_request if what == "plan" else server.serve)(*map(int, descriptors))
        else:
            from kbuild.framework.inspection import inspect

            started = time.monotonic()
            for name, is_verified in inspect(subject, settings).items():
                for kind in ("in place", *["verified"] * is_verified):
                    tally.add(kind, f"{subject}/{name}")
            tally.add("seconds", time.monotonic() - started)
    except KbuildError as error:
        log.error(str(error))
    except OSError as error:
        log.error(f"{error}; stale or damaged kernels may be left in {subject}" if what == "inspect" else str(error))


def _settings_of(folder: str, words: list[str]) -> Settings:
    """As `kbuild run` read them."""
    os.chdir(folder)
    search = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(path for path in search if path != HOOK_FOLDER)
    parser = ArgumentParser()
    add_settings(parser)
    return settings_from(parser.parse_args(words), warns=False)
