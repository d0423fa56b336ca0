"""Turns an exported model into one kernel and its weights."""
