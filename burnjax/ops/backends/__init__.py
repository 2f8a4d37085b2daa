"""The backends besides the reference."""
