"""Points MindSpore at kbuild as it is imported."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # every Python that the program starts loads this file, and `typing` is slow to load
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

    from .kbuild_compiling import Compiler
    from .kbuild_tracer import Tracer

from . import kbuild_link as link  # noqa: E402

_HERE = os.path.dirname(os.path.abspath(__file__))


def install() -> None:
    if link.is_frozen() and not _frozen().start_session():
        return
    if "mindspore" in sys.modules:
        _adopt(sys.modules["mindspore"], was_imported=True)
    else:
        sys.meta_path.insert(0, _Watcher())


def attach(command: list[str]) -> None:
    """Starts a session that lasts as long as this process. Raises `RuntimeError`."""
    import atexit
    import json
    import subprocess

    if link.SESSION in os.environ:
        return
    # Its last line is printed when its input closes. Ctrl-C is for this process alone.
    session = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
    assert session.stdout
    answer = json.loads(session.stdout.readline() or '{"error": "kbuild could not start; see standard error"}')
    if "error" in answer:
        session.communicate()
        raise RuntimeError(answer["error"])
    os.environ.update(answer)
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and session.communicate(b"\n"))
    install()


class _Watcher:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "mindspore":
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adopt(module: ModuleType) -> None:
                # OpenMP reads this as MindSpore loads. Its idle threads would spin, and starve MindSpore's own.
                if "GOMP_SPINCOUNT" not in os.environ and "OMP_WAIT_POLICY" not in os.environ:
                    os.putenv("OMP_WAIT_POLICY", "passive")
                try:
                    execute(module)
                finally:
                    if "OMP_WAIT_POLICY" not in os.environ:
                        os.unsetenv("OMP_WAIT_POLICY")
                if module.__name__ == "mindspore":
                    _adopt(module)

            spec.loader.exec_module = execute_and_adopt
        return spec  # type: ignore[no-any-return]


def _adopt(mindspore: Any, was_imported: bool = False) -> None:
    import json

    from . import kbuild_cores
    from .kbuild_compiling import Compiler
    from .kbuild_mindspore import Core

    os.environ.update({link.PYTHON: sys.executable, link.PACKAGE: os.path.dirname(mindspore.__file__)})
    kbuild_cores.tell_children()
    options = json.loads(os.environ[link.SESSION])
    if link.is_frozen():
        _frozen().check_cpu()
        _frozen().open_refusals()
    try:
        core = Core()
        core.use_server_in(_HERE)
        compiler = Compiler(core, options)
    except (KeyError, AttributeError) as error:
        print(f"kbuild: this MindSpore may keep its own build server, since it lacks {error}", file=sys.stderr)
        return
    link.note("imported")
    if was_imported and _has_own_server():
        link.note("late")
        advice = "attach before the first kernel is built, which in a notebook needs a restart"
        print(f"kbuild: warning: MindSpore's own build server is running, and stays; {advice}", file=sys.stderr)
        return
    _watch_program(compiler, options, kbuild_cores.kernel_threads(options["cores"]))
    compiler.prepare()  # a Custom op, and a graph captured from bytecode, reach no executor's `compile`


def _has_own_server() -> bool:
    import contextlib
    import glob

    for path in glob.glob("/proc/[0-9]*/cmdline"):
        with contextlib.suppress(OSError), open(path, "rb") as words:
            if b"_extends/remote/kernel_build_server" in words.read():
                with open(path.replace("cmdline", "stat"), "rb") as status:
                    if int(status.read().rpartition(b")")[2].split()[1]) == os.getpid():
                        return True
    return False


def _frozen() -> ModuleType:
    from . import kbuild_frozen

    return kbuild_frozen


def _watch_program(compiler: Compiler, options: dict[str, Any], threads: int) -> None:
    """Loads the runtime library, and starts what the options ask for."""
    import atexit

    from .kbuild_runtime import Runtime

    if not link.is_frozen():
        from .kbuild_eager import note_eager_time_at_exit

        note_eager_time_at_exit(compiler)
    try:
        runtime = Runtime(_frozen().runtime_library() if link.is_frozen() else link.fetch(["fetch", "runtime"]))
        runtime.raise_failures()
    except (OSError, AttributeError) as error:
        print(
            f"kbuild: kernels will run on OpenMP's threads, as kbuild's runtime did not load: {error}", file=sys.stderr
        )
        return
    if threads:
        runtime.use_threads(threads, flushes_subnormals=True)  # as MindSpore's own threads do
    if threads and options["chooses"] and (not link.is_frozen() or _frozen().has_plans()):
        compiler.take_whole_graphs(runtime)
    tracer = _tracer(compiler)
    if options["profile"]:
        from .kbuild_recorder import Recorder

        recorder = Recorder(options["profile"], compiler, runtime, threads or options["cores"])
        if tracer:
            tracer.around_runs = recorder.timed_trace
            atexit.register(tracer.print_causes)
    if options["check"]:
        from .kbuild_steps import StepChecker

        folder, steps = options["check"]
        checker = StepChecker(folder, steps, compiler)
        if tracer:
            tracer.checks, tracer.report = steps, checker.report


def _tracer(compiler: Compiler) -> Tracer | None:
    from .kbuild_tracer import Tracer

    try:
        return Tracer(compiler, compiler.plans) if compiler.plans else None
    except (AttributeError, KeyError, ValueError) as error:
        print(f"kbuild: eager code will not be traced, since this MindSpore lacks {error}", file=sys.stderr)
        return None
