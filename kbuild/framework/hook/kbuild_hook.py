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

from . import kbuild_link as link  # noqa: E402

_HERE = os.path.dirname(os.path.abspath(__file__))
_FLAGS = "MS_DEV_GRAPH_KERNEL_FLAGS"
# Without this pass, which MindSpore runs only for Ascend, it fails on the first call of any dynamic kernel.
_DYNAMIC_PASS = "postprocess.convert_call_to_prim"


def install() -> None:
    if "mindspore" in sys.modules:
        _adopt(sys.modules["mindspore"])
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
                execute(module)
                if module.__name__ == "mindspore":
                    _adopt(module)

            spec.loader.exec_module = execute_and_adopt
        return spec  # type: ignore[no-any-return]


def _adopt(mindspore: Any) -> None:
    import json

    os.environ.update({link.PYTHON: sys.executable, link.PACKAGE: os.path.dirname(mindspore.__file__)})
    try:
        core = sys.modules["mindspore._c_expression"]
        # Each executor takes the server's folder from this module as it is made, and some are made already.
        sys.modules["mindspore._extends.remote.kernel_build_server"].__file__ = f"{_HERE}/kernel_build_server.py"
        core.GraphExecutor_.get_instance().set_kernel_build_server_dir(_HERE + os.sep)
        context = _Context(core, json.loads(os.environ[link.SESSION])["fuse"])
        for executor in (core.GraphExecutor_, core.JitExecutor_):
            executor.compile = _after(context.before_compile, executor.compile)
    except (KeyError, AttributeError) as error:
        print(f"kbuild: this MindSpore may keep its own build server, since it lacks {error}", file=sys.stderr)
        return
    _note("imported")
    context.prepare()  # a Custom op, and a graph captured from bytecode, reach no executor's `compile`


def _after(prepare: Callable[[], None], method: Callable[..., Any]) -> Callable[..., Any]:
    def prepared(*arguments: Any, **named: Any) -> Any:
        prepare()
        return method(*arguments, **named)

    return prepared


class _Context:
    """MindSpore's settings, without the warnings that `set_context` prints for them."""

    def __init__(self, core: Any, fuse: bool) -> None:
        self._core, self._names, self._fuse = core, core.ms_ctx_param, fuse
        self._variables = {name: os.environ[name] for name in (link.SOCKET, link.SESSION, link.PYTHON, link.PACKAGE)}

    def _get(self, name: str) -> Any:
        return self._core.MSContext.get_instance().get_param(getattr(self._names, name))

    def _set(self, name: str, value: object) -> None:
        self._core.MSContext.get_instance().set_param(getattr(self._names, name), value)

    def _flags(self) -> dict[str, str]:
        words = os.environ.get(_FLAGS, self._get("graph_kernel_flags")).split()
        return dict(word.partition("=")[::2] for word in words)

    def before_compile(self) -> None:
        self.prepare()
        level = self._flags().get("--opt_level", "2" if self._get("enable_graph_kernel") else "0")
        _note("unfused" if level == "0" else "fused")

    def prepare(self) -> None:
        os.environ.update(self._variables)  # the program may have cleared them
        if self._fuse:
            self._set("enable_graph_kernel", True)
        if self._flags().get("--enable_dynamic_shape_fusion") in ("", "true", "True", "on", "1"):
            self._allow_dynamic_kernels()
        self._inspect_folder()

    def _allow_dynamic_kernels(self) -> None:
        if self._get("device_target") != "CPU":
            return
        os.environ.setdefault("MS_DEV_SYMBOL_JIT", "off")  # it would abort, on a file that it has yet to write
        flags = self._flags()
        passes = [*filter(None, flags.get("--enable_pass", "").split(",")), _DYNAMIC_PASS]
        flags["--enable_pass"] = ",".join(dict.fromkeys(passes))
        text = " ".join(f"{flag}={value}" if value else flag for flag, value in flags.items())
        if _FLAGS in os.environ:
            os.environ[_FLAGS] = text
        else:
            self._set("graph_kernel_flags", text)

    def _inspect_folder(self) -> None:
        root = self._get("compile_cache_path") or os.environ.get("MS_COMPILER_CACHE_PATH", "")
        folder = os.path.join(root, "akg_kernel_meta")
        if os.path.isdir(folder):
            _inspect(os.path.realpath(folder))


@functools.cache
def _note(fact: str) -> None:
    link.call(["note", fact])


@functools.cache
def _inspect(folder: str) -> None:
    if not link.call(["inspect", folder]):
        import subprocess

        subprocess.run(link.cold_command(["inspect", folder]), stdin=subprocess.DEVNULL)
