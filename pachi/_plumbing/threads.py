"""Running a slide's reads and writes on dask's threads."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask.threaded


def in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> list[Result]:
    """One dask task an item. They start in the order given, which keeps reads in file order."""
    # Of tasks that are ready together, dask starts the one whose name sorts last.
    graph = {f"task-{10**10 - 1 - n}": (partial(function, item),) for n, item in enumerate(items)}
    # A pool of our own: dask's shared one does not survive a fork, nor wait for tasks on an error.
    with ThreadPoolExecutor(threads) as pool:
        return list(dask.threaded.get(graph, list(graph), pool=pool))
