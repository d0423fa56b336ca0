"""What stops a whole build. A kernel's failure is not an exception: it is in the report."""


class KbuildError(Exception):
    """The build could not run. The message says why."""


class SettingsError(KbuildError):
    """A flag, a variable or a configuration file is wrong."""
