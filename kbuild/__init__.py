"""kbuild: the kernel build system for MindSpore's graph-kernel pass."""

TYPE_CHECKING = False  # importing `typing` for this would slow every start
if TYPE_CHECKING:
    from kbuild.api import build, rebuild
    from kbuild.backends.base import Backend, CompileError, Job, OptionError, Product
    from kbuild.engine.report import Candidate, KernelResult, Report
    from kbuild.errors import KbuildError, SettingsError
    from kbuild.framework.attachment import attach
    from kbuild.runtime.libraries import load

__all__ = [
    "Backend",
    "Candidate",
    "CompileError",
    "Job",
    "KbuildError",
    "KernelResult",
    "OptionError",
    "Product",
    "Report",
    "SettingsError",
    "attach",
    "build",
    "load",
    "rebuild",
]
_MODULES = (
    "kbuild.errors",
    "kbuild.runtime.libraries",
    "kbuild.engine.report",
    "kbuild.api",
    "kbuild.backends.base",
    "kbuild.framework.attachment",
)

if not TYPE_CHECKING:

    def __getattr__(name):
        """Loads a public name when it is first used."""
        import importlib

        if name in __all__:
            for module in map(importlib.import_module, _MODULES):
                if hasattr(module, name):
                    return getattr(module, name)
        raise AttributeError(f"module 'kbuild' has no attribute {name!r}")
