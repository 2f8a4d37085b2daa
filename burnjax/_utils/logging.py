"""Messages for the user, through the standard logger named `burnjax`.

They go to standard error as plain lines, until the program gives that logger a handler or a level.
"""

import logging
import sys

logger = logging.getLogger("burnjax")


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since the dashboard and notebooks replace the stream.
        if logger.handlers == [self]:
            print(self.format(record), file=sys.stderr, flush=True)


logger.addHandler(_StandardError())
logger.propagate = False  # Or a handler on the root logger would show each line again.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
