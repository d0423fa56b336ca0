"""What stops a whole build or a call. A kernel that cannot be built is no exception: it is in the report."""


class KbuildError(Exception):
    """The build could not run. The message says why."""


class SettingsError(KbuildError):
    """A flag, a variable or a configuration file is wrong."""


class KernelIndexError(KbuildError, IndexError):
    """A loaded kernel was given an index out of range."""


class KernelMemoryError(KbuildError, MemoryError):
    """A loaded kernel was refused its workspace."""
