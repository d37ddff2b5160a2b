"""A bounded thread pool map for per-file work, which scales because decompression and NumPy release the GIL."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# Each thread holds one scan, so this also bounds memory.
_THREAD_COUNT = min(os.cpu_count() or 1, 4)


def map_in_parallel(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Generator[_Result, None, None]:
    """Apply a function to each item on up to four threads.

    At most one item more than the thread count is pending, so closing the generator early does not wait for the rest.

    Args:
        function: The function to apply. Its exceptions are raised when the corresponding result is due.
        items: The arguments, which are consumed lazily.

    Yields:
        The results, in the order of `items`.
    """
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        pending: deque[Future[_Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > _THREAD_COUNT:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
