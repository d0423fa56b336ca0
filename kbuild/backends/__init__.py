"""Compilers, behind one protocol."""
