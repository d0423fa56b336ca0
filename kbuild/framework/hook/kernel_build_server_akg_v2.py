"""MindSpore starts a file of this name as its build server for dynamic shapes, and for AKG_V2."""

from kbuild_link import serve  # type: ignore[import-not-found]

serve("serve v2")
