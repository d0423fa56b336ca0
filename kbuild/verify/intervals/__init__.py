"""Interval arithmetic on a graph: for each element, the values that a right kernel may give."""
