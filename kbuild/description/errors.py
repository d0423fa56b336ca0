"""What can be wrong with a description."""

_LONGEST_CAUSE, _MOST_LINES = 400, 100


def _shortened(line: str) -> str:
    """It quotes a name or a list, which can be of any length."""
    half = _LONGEST_CAUSE // 2
    return f"{line[:half]}...{line[-half:]}" if len(line) > _LONGEST_CAUSE else line


class DescriptionError(Exception):
    """A description that no backend can build. `place` is such as `op_desc[3].input_desc[0]`, or empty."""

    def __init__(self, place: str, cause: str, kernel: str | None = None, op: str = "") -> None:
        cause = "\n".join(map(_shortened, cause.split("\n", _MOST_LINES)))
        super().__init__(f"{place}: {cause}" if place else cause)
        self.place = place
        self.cause = cause
        self.kernel = kernel  # the kernel's name, if it was read and is usable
        self.op = op  # the name of the op that contradicts itself, if that is the cause


class MalformedError(Exception):
    """The document breaks the schema somewhere. The schema then says where."""


class InvalidOpError(Exception):
    """An op contradicts itself. Whoever knows its place turns this into a `DescriptionError`."""


class UnsupportedOpError(Exception):
    """An op may be right, but has no form in primitives. A vendor's backend can still build it."""
