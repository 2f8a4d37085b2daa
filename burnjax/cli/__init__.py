"""The `burnjax` command. It only parses and prints."""

from burnjax.cli.commands import main

__all__ = ["main"]
