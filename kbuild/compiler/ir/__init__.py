"""The values that the compiler's steps hand to one another."""
