"""`kbuild run`."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace

from kbuild import log
from kbuild.cli.options import add_settings, setting_words, settings_from
from kbuild.engine.trace import Trace
from kbuild.errors import KbuildError, SettingsError
from kbuild.framework.hook import kbuild_link as link
from kbuild.framework.origin import Origin
from kbuild.framework.recording import Recording
from kbuild.framework.session import HOOK_FOLDER, OWN_COMMAND, Session, runtime_library
from kbuild.framework.tally import Tally
from kbuild.settings import Settings
from kbuild.store.outputs import OutputFile

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_FROM_KERNEL = 0x80  # a signal's si_code
_PR_SET_PDEATHSIG = 1
_WHERE_LISTED = "`kbuild explain` lists the kernels of a folder, and the layers of a kernel's .info"
_CHECKED_CALLS, _MOST_CHECKED_CALLS = 2, 1000


def configure(parser: ArgumentParser) -> None:
    parser.usage = "kbuild run [options] -- COMMAND..."
    parser.add_argument("command", nargs=REMAINDER, metavar="COMMAND", help="such as: python train.py")
    parser.add_argument("--fuse", action="store_true", help="turn MindSpore's graph-kernel fusion on")
    parser.add_argument("--profile", action="store_true", help="end with where the time of a step went")
    parser.add_argument("--profile-json", metavar="FILE", help="profile, and write the figures to this file")
    parser.add_argument("--profile-trace", metavar="FILE", help="profile, and write a trace that Perfetto opens")
    parser.add_argument(
        "--check", action="store_true", help="compare the first steps with unfused ones, and find a NaN"
    )
    parser.add_argument("--check-calls", type=int, metavar="N", help=f"check so many (default: {_CHECKED_CALLS})")
    parser.add_argument("--attach", action="store_true", help="run nothing; print Python code that attaches kbuild")
    parser.add_argument("--attached", action="store_true", help=SUPPRESS)  # the session of a process that attached
    parser.add_argument("--called", action="store_true", help=SUPPRESS)  # by a hook that outlived its session
    add_settings(parser)


def run(arguments: Namespace) -> int:
    if os.environ.get("PYTHONPATH") and not sys.flags.ignore_environment:
        os.execv(OWN_COMMAND[0], [*OWN_COMMAND, *sys.argv[1:]])
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if arguments.called:
        _answer(command, Tally())
        return 0
    if bool(command) == (arguments.attach or arguments.attached):
        raise SettingsError("give either a command, as in `kbuild run -- python train.py`, or --attach")
    if arguments.check_calls is not None and not 0 < arguments.check_calls <= _MOST_CHECKED_CALLS:
        raise SettingsError(f"--check-calls must be from 1 to {_MOST_CHECKED_CALLS}")
    profiles = bool(arguments.profile or arguments.profile_json or arguments.profile_trace)
    calls = arguments.check_calls or _CHECKED_CALLS * arguments.check
    if calls and profiles:
        raise SettingsError("--check slows every kernel, so it cannot go with a profile")
    if arguments.attach:
        words = [*OWN_COMMAND, "run", "--attached", *_own_words(arguments), *setting_words(arguments)]
        print(f"__import__('runpy').run_path({HOOK_FOLDER + '/sitecustomize.py'!a})['load_hook']().attach({words!a})")
        return 0
    if not (profiles or calls):
        return _run_session(arguments, command, None, None)
    import tempfile

    with tempfile.TemporaryDirectory(prefix="kbuild-profile-" if profiles else "kbuild-check-") as folder:
        return _run_session(
            arguments, command, folder if profiles else None, Recording(folder, calls) if calls else None
        )


def _own_words(arguments: Namespace) -> list[str]:
    files = {"--profile-json": arguments.profile_json, "--profile-trace": arguments.profile_trace}
    files["--check-calls"] = arguments.check_calls
    switches = ["--fuse"] * arguments.fuse + ["--profile"] * arguments.profile + ["--check"] * arguments.check
    return switches + [f"{flag}={path}" for flag, path in files.items() if path]


def _run_session(
    arguments: Namespace, command: list[str], profile_folder: str | None, recording: Recording | None
) -> int:
    trace = Trace(keep_events=bool(arguments.profile_trace))
    try:
        settings, profile_files = settings_from(arguments), _profile_files(arguments)
        session = _start_session(arguments, settings, profile_folder, recording)
    except SettingsError as error:
        if arguments.attached:
            print(json.dumps({"error": str(error)}))
        raise
    search = os.pathsep.join(filter(None, (HOOK_FOLDER, os.environ.get("PYTHONPATH"))))
    variables = session.variables | {"PYTHONPATH": search}
    try:
        code = _wait_for_caller(variables) if arguments.attached else _run_program(command, variables)
    except OSError as error:
        print(f"kbuild: error: {command[0]} cannot be run: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    finally:
        session.close()
    if profile_folder:
        from kbuild.cli.profile import report

        try:
            report(profile_folder, trace, *profile_files)
        except OSError as error:
            log.error(f"the profile could not be written: {error}")
            code = code or 1
    if recording:
        from kbuild.cli.check_report import report_check

        is_right = report_check(recording, settings, setting_words(arguments))
        code = code or int(not is_right)
    for glob in (glob for glob in settings.unfused if glob not in session.tally.events()["matched"]):
        log.warning(f"unfused has {glob!r}, which matches no kernel or layer; {_WHERE_LISTED}")
    print(session.tally.summary(), file=sys.stderr, flush=True)
    return code


def _profile_files(arguments: Namespace) -> list[OutputFile | None]:
    """Raises `SettingsError`."""
    figures, trace = arguments.profile_json, arguments.profile_trace
    if figures and trace and os.path.realpath(figures) == os.path.realpath(trace):
        raise SettingsError(f"--profile-json and --profile-trace both name {trace}; each needs a file of its own")
    return [OutputFile(path, kind) if path else None for path, kind in ((figures, "a profile"), (trace, "a trace"))]


def _start_session(
    arguments: Namespace, settings: Settings, profile_folder: str | None, recording: Recording | None
) -> Session:
    from kbuild.engine.engine import Engine

    with Engine(settings) as engine:  # a mistake in the settings shows now, not in the middle of the program
        if "native" in settings.backends and (lack := getattr(engine.registry["native"], "host_lacks", str)()):
            raise SettingsError(f"this host cannot run the kernels: {lack}")
    chooses = settings.fusion == "kbuild" and settings.backend[:1] in ((), ("native",))
    options = {"fuse": arguments.fuse, "chooses": chooses and (arguments.fuse or arguments.attached)}
    return Session(
        settings,
        options | {"profile": profile_folder, "check": recording, "settings": setting_words(arguments)},
        _answer,
    )


def _wait_for_caller(variables: dict[str, str]) -> int:
    print(json.dumps(variables), flush=True)
    sys.stdin.readline()
    return 0


def _run_program(command: list[str], variables: dict[str, str]) -> int:
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask, library = signal.pthread_sigmask(signal.SIG_BLOCK, awaited), ctypes.CDLL(None)

    def in_program() -> None:
        library.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)  # the one signal that cannot be passed on
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    program = subprocess.Popen(command, env=os.environ | variables, close_fds=False, preexec_fn=in_program)
    while (code := program.poll()) is None:
        received = signal.sigwaitinfo(awaited)
        # A terminal sends its keys' signals to the program too.
        typed = received.si_code == _FROM_KERNEL and received.si_signo in (signal.SIGINT, signal.SIGQUIT)
        if received.si_signo != signal.SIGCHLD and not typed:
            program.send_signal(received.si_signo)
    if code < 0:
        name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
        print(f"kbuild: the program was ended by {name} ({signal.strsignal(-code)})", file=sys.stderr)
    return code if code >= 0 else 128 - code


def _answer(words: list[str], tally: Tally) -> None:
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
