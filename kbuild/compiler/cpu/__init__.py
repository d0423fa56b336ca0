"""The CPU target: its cost model, schedules, loops and ELF files."""
