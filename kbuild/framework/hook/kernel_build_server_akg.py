"""MindSpore starts a file of this name as its build server."""

from kbuild_link import serve  # type: ignore[import-not-found]

serve("serve")
