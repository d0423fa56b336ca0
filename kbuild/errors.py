"""What stops a whole build or a call. A kernel that cannot be built is no exception: it is in the report."""

TYPE_CHECKING = False  # importing `typing` for this would slow every start
if TYPE_CHECKING:
    from kbuild.engine.report import Report


class KbuildError(Exception):
    """The build could not run. The message says why."""


class SettingsError(KbuildError):
    """A flag, a variable or a configuration file is wrong."""


class BuildStoppedError(KbuildError):
    """A build could not go on. In its report, the kernels that were left have failed."""

    report: "Report"


class KernelIndexError(KbuildError, IndexError):
    """A loaded kernel was given an index out of range."""


class KernelMemoryError(KbuildError, MemoryError):
    """A loaded kernel was refused its workspace."""
