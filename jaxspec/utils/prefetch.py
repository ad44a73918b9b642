"""Host work that runs ahead of whoever needs its results."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def prefetched[T, R](function: Callable[[T], R], items: Iterable[T], depth: int) -> Iterator[R]:
    """`map`, with the next `depth` results made meanwhile in threads, which lack JAX's settings."""
    with ThreadPoolExecutor(depth) as pool:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
