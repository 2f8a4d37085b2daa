"""Messages for the user, through the standard logger named `burnjax`.

They go to standard error as plain lines. A program may change that logger's level or handlers.
"""

import logging

import jax

from burnjax._utils.terminal import print_error

logger = logging.getLogger("burnjax")


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_error(self.format(record))


def is_first_process() -> bool:
    return not jax.distributed.is_initialized() or jax.process_index() == 0


logger.addFilter(lambda record: is_first_process())  # The others would say the same.
logger.addHandler(_StandardError())
logger.propagate = False  # Or a handler on the root logger would show each line again.
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
