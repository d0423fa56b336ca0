"""What runs in the program's own Python, which may be 3.9. It imports only the standard library and MindSpore."""
