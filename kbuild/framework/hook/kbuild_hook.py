"""Points MindSpore at kbuild as it is imported, and prepares for each compile."""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False  # every Python that the program starts loads this file, and `typing` is slow to load
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

from . import kbuild_flags as flags  # noqa: E402
from . import kbuild_link as link  # noqa: E402

_HERE = os.path.dirname(os.path.abspath(__file__))
_FLAGS = "MS_DEV_GRAPH_KERNEL_FLAGS"
_EAGER = 1  # MindSpore's PYNATIVE_MODE


def install() -> None:
    if link.is_frozen():
        os.environ.update(_frozen().session_variables())
    if "mindspore" in sys.modules:
        _adopt(sys.modules["mindspore"], _kernel_threads(), was_imported=True)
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
                threads = _kernel_threads()
                # OpenMP reads this as MindSpore loads. Its idle threads would spin, and starve MindSpore's own.
                if "GOMP_SPINCOUNT" not in os.environ and "OMP_WAIT_POLICY" not in os.environ:
                    os.putenv("OMP_WAIT_POLICY", "passive")
                try:
                    execute(module)
                finally:
                    if "OMP_WAIT_POLICY" not in os.environ:
                        os.unsetenv("OMP_WAIT_POLICY")
                if module.__name__ == "mindspore":
                    _adopt(module, threads)

            spec.loader.exec_module = execute_and_adopt
        return spec  # type: ignore[no-any-return]


def _kernel_threads() -> int:
    """How many threads a kernel may use; 0 if the user's settings ask for OpenMP's."""
    from .kbuild_runtime import OPENMP_SETTINGS

    if any(name in os.environ for name in OPENMP_SETTINGS):
        return 0
    chosen = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(chosen) if chosen.isdecimal() and int(chosen) else _cores()


def _cores() -> int:
    """The session knows of a CPU quota; the program may have narrowed its affinity since."""
    import json

    return min(len(os.sched_getaffinity(0)), int(json.loads(os.environ[link.SESSION])["cores"]))


def _adopt(mindspore: Any, threads: int, was_imported: bool = False) -> None:
    import json

    os.environ.update({link.PYTHON: sys.executable, link.PACKAGE: os.path.dirname(mindspore.__file__)})
    options = json.loads(os.environ[link.SESSION])
    if link.is_frozen():
        _frozen().check_cpu()
    try:
        core = sys.modules["mindspore._c_expression"]
        # Each executor takes the server's folder from this module as it is made, and some are made already.
        sys.modules["mindspore._extends.remote.kernel_build_server"].__file__ = f"{_HERE}/kernel_build_server.py"
        core.GraphExecutor_.get_instance().set_kernel_build_server_dir(_HERE + os.sep)
        context = _Context(core, options)
        for executor in (core.GraphExecutor_, core.JitExecutor_):
            executor.compile = context.around(executor.compile)
    except (KeyError, AttributeError) as error:
        print(f"kbuild: this MindSpore may keep its own build server, since it lacks {error}", file=sys.stderr)
        return
    _note("imported")
    if was_imported and _has_own_server():
        _note("late")
        advice = "attach before the first kernel is built, which in a notebook needs a restart"
        print(f"kbuild: warning: MindSpore's own build server is running, and stays; {advice}", file=sys.stderr)
        return
    _load_runtime(threads, options["profile"])
    context.prepare()  # a Custom op, and a graph captured from bytecode, reach no executor's `compile`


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


def _load_runtime(threads: int, profile_folder: str | None) -> None:
    from .kbuild_runtime import Runtime

    try:
        runtime = Runtime(_frozen().runtime_library() if link.is_frozen() else link.fetch(["fetch", "runtime"]))
    except OSError as error:
        print(
            f"kbuild: kernels will run on OpenMP's threads, as kbuild's runtime did not load: {error}", file=sys.stderr
        )
        return
    if threads:
        runtime.use_threads(threads, flushes_subnormals=True)  # as MindSpore's own threads do
    if profile_folder:
        from .kbuild_recorder import Recorder

        Recorder(profile_folder, sys.modules["mindspore._c_expression"], runtime, threads or _cores())


class _Context:
    """MindSpore's settings, without the warnings that `set_context` prints for them."""

    def __init__(self, core: Any, options: dict[str, Any]) -> None:
        self._core, self._names, self._options = core, core.ms_ctx_param, options
        self._variables = {name: os.environ[name] for name in (link.SOCKET, link.SESSION, link.PYTHON, link.PACKAGE)}
        self._users_text: dict[str, str] = {}  # for each text of flags that kbuild wrote, what it replaced
        self._spaces = self._refusals_seen = 0
        self._handed_back: list[str] = []
        self.takes_whole_clusters = self._fuses_unknown_sizes = False

    def _get(self, name: str) -> Any:
        return self._core.MSContext.get_instance().get_param(getattr(self._names, name))

    def _set(self, name: str, value: object) -> None:
        self._core.MSContext.get_instance().set_param(getattr(self._names, name), value)

    def around(self, compile_graph: Callable[..., Any]) -> Callable[..., Any]:
        """The last argument of an executor's `compile` is the graph's `JitConfig`."""

        def prepared(*arguments: Any) -> Any:
            *rest, config = arguments
            if isinstance(config, dict):
                config = dict(config)
            is_fused = self.prepare(config if isinstance(config, dict) else None)
            _note("fused" if is_fused else "unfused")
            if is_fused and self._get("mode") == _EAGER:
                _note("eager")
            if is_fused and not self._fuses_unknown_sizes and _has_unknown_size(rest[2:]):
                _note("unknown sizes")
            phase = next((part for part in rest if isinstance(part, str)), "")
            if not self.takes_whole_clusters or phase.startswith("export"):
                return compile_graph(*rest, config)
            from .kbuild_decompositions import in_place_of_primitives

            try:
                with in_place_of_primitives():
                    compiled = self._handing_back(lambda: compile_graph(*rest, config), config)
                _return_free_memory()
                return compiled
            except Exception as error:
                cause = next((line for line in str(error).splitlines() if line.strip()), type(error).__name__)
            compiled = self._unfused(lambda: compile_graph(*rest, config))  # a fault of the program's is raised here
            print(f"kbuild: warning: a graph runs unfused, because MindSpore cannot fuse it: {cause}", file=sys.stderr)
            return compiled

        return prepared

    def _handing_back(self, compile_graph: Callable[[], Any], config: Any) -> Any:
        """An op that kbuild cannot build would leave its whole cluster unfused, so the graph is compiled without it.

        MindSpore's own way, a `_split.json`, kills the program if two nodes share the kernel.
        """
        compiled = compile_graph()
        try:
            while refused := [name for name in self._newly_refused() if name not in self._handed_back]:
                self._handed_back += refused
                print(f"kbuild: fusing a graph again, with {', '.join(refused)} left to MindSpore", file=sys.stderr)
                self.prepare(config if isinstance(config, dict) else None)
                compiled = compile_graph()
        finally:
            self._handed_back = []
        return compiled

    def _newly_refused(self) -> list[str]:
        names = [] if link.is_frozen() else link.fetch(["refused", str(os.getpid())]).decode().split()
        new, self._refusals_seen = names[self._refusals_seen :], len(names)
        return list(dict.fromkeys(new))

    def _unfused(self, compile_graph: Callable[[], Any]) -> Any:
        before, os.environ[_FLAGS] = os.environ.get(_FLAGS), "--opt_level=0"
        try:
            return compile_graph()
        finally:
            if before is None:
                del os.environ[_FLAGS]
            else:
                os.environ[_FLAGS] = before

    def prepare(self, config: dict[str, Any] | None = None) -> bool:
        """Completes the flags in the place that MindSpore will take them from. Gives whether fusion is on."""
        os.environ.update(self._variables)  # the program may have cleared them
        if self._options["fuse"]:
            self._set("enable_graph_kernel", True)
        in_context = self._get("graph_kernel_flags")
        self._set("graph_kernel_flags", self._users_text.get(in_context, in_context))
        if _FLAGS in os.environ:
            text = os.environ[_FLAGS] = self._completed(os.environ[_FLAGS])
        elif config and "graph_kernel_flags" in config:
            text = config["graph_kernel_flags"] = self._completed(config["graph_kernel_flags"])
        else:
            text = self._completed(in_context)
            self._set("graph_kernel_flags", text)
        self._fuses_unknown_sizes = flags.is_dynamic(flags.parse(text))
        if self._options["check"]:
            self._set("compile_cache_path", self._options["check"][0])
            os.environ["MS_COMPILER_CACHE_PATH"] = self._options["check"][0]
        elif not link.is_frozen():
            self._inspect_folder()
        return self._is_on(flags.parse(text))

    def _is_on(self, given: flags.Flags) -> bool:
        return given.get("opt_level", "2" if self._get("enable_graph_kernel") else "0") != "0"

    def _completed(self, text: str) -> str:
        text = self._users_text.get(text, text)
        given, is_cpu = flags.parse(text), self._get("device_target") == "CPU"
        chooses = is_cpu and self._options["chooses"] and self._is_on(given)
        self.takes_whole_clusters = chooses and flags.takes_whole_clusters(given)
        if self.takes_whole_clusters:
            # MindSpore warns of a pass that is disabled twice, unless the text has changed in between.
            self._spaces = 1 - self._spaces
            completed = flags.text_of(flags.with_whole_clusters(given, self._handed_back)) + " " * self._spaces
        elif is_cpu and flags.is_dynamic(given):
            os.environ.setdefault("MS_DEV_SYMBOL_JIT", "off")  # it would abort, on a file that it has yet to write
            completed = flags.text_of(flags.for_dynamic_kernels(given))
        else:
            return text
        self._users_text[completed] = text
        return completed

    def _inspect_folder(self) -> None:
        root = self._get("compile_cache_path") or os.environ.get("MS_COMPILER_CACHE_PATH", "")
        folder = os.path.join(root, "akg_kernel_meta")
        if not os.access(next(filter(os.path.exists, (folder, root, "."))), os.W_OK):
            _note("read-only")
        if os.path.isdir(folder):
            _inspect(os.path.realpath(folder))


def _return_free_memory() -> None:
    """The passes leave the heap full of holes, and tensors come from a pool of their own."""
    import ctypes

    ctypes.CDLL(None).malloc_trim(0)


def _has_unknown_size(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return any(map(_has_unknown_size, value))
    is_tensor = isinstance(value, sys.modules["mindspore"].Tensor)
    return is_tensor and any(extent is None or extent < 0 for extent in value.shape)


@functools.cache
def _note(fact: str) -> None:
    link.call(["note", fact])


@functools.cache
def _inspect(folder: str) -> None:
    if not link.call(["inspect", folder]):
        import subprocess

        subprocess.run(link.cold_command(["inspect", folder]), stdin=subprocess.DEVNULL)
