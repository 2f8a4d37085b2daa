"""Turns a config file into a run. The command line is its public face."""

__all__: list[str] = []
