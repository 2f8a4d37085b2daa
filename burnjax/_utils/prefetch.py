"""Working ahead in threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, wait
from typing import TypeVar

A = TypeVar("A")
T = TypeVar("T")


def prefetch(
    function: Callable[[A], T], arguments: Iterable[A], threads: Executor, ahead: int
) -> Generator[T]:
    """Like `Executor.map`, but with at most `ahead` calls submitted beyond the one being read.

    An exception is raised in its turn. Closing the generator waits for the calls under way.
    """
    pending: deque[Future[T]] = deque()
    try:
        for argument in arguments:
            pending.append(threads.submit(function, argument))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        wait([future for future in pending if not future.cancel()])
