"""This release's number. Reading it from the package's metadata would slow every build."""

VERSION = "0.2.0"
