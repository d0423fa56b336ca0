"""The loops around an inner kernel that make a whole matrix product."""
