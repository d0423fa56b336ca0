"""`kbuild run`."""

import json
import os
import sys
from argparse import REMAINDER, SUPPRESS, ArgumentParser, Namespace

from kbuild import log
from kbuild.cli.hook_calls import answer
from kbuild.cli.options import add_settings, setting_words, settings_from
from kbuild.cli.user_program import run_program
from kbuild.engine.trace import Trace
from kbuild.errors import SettingsError
from kbuild.framework.recording import Recording
from kbuild.framework.session import HOOK_FOLDER, OWN_COMMAND, Session
from kbuild.framework.tally import Tally
from kbuild.settings import Settings
from kbuild.store.outputs import OutputFile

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
        answer(command, Tally())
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
        code = _wait_for_caller(variables) if arguments.attached else run_program(command, variables)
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
        answer,
    )


def _wait_for_caller(variables: dict[str, str]) -> int:
    print(json.dumps(variables), flush=True)
    sys.stdin.readline()
    return 0
