"""Loading and calling a built kernel."""
