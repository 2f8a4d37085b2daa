"""Showing a run on standard error: a dashboard in a terminal, and plain lines elsewhere."""

import rich.console

from burnjax.train.callbacks import Callback
from burnjax.train.display.dashboard import Dashboard
from burnjax.train.display.text import PlainLines
from burnjax.train.history import Monitor


def choose_display(monitor: Monitor) -> Callback:
    console = rich.console.Console(stderr=True)
    is_live = console.is_interactive and not console.is_jupyter
    return Dashboard(console, monitor) if is_live else PlainLines()
