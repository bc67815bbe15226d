"""Running work on several cores, in forked children that share what the parent has loaded."""

import ctypes
import multiprocessing
import os
import signal
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from pachi.errors import JobError, PachiError, disk_error

_FORK = multiprocessing.get_context("fork")
_PR_SET_PDEATHSIG = 1
_KILLED = "A worker was killed, most likely for lack of memory."
_inherited: Callable[[Any], Any]


def usable_cores(threads: int | None = None) -> int:
    """``threads``, or fewer if this process may not run on that many cores."""
    cores = os.process_cpu_count() or 1
    return max(1, min(threads or cores, cores))


def die_with_parent() -> None:
    """A killed job must leave no child that goes on writing."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _inherit(function: Callable[[Any], Any]) -> None:
    global _inherited
    _inherited = function
    die_with_parent()


def _call_inherited(item: Any) -> Any:
    return _inherited(item)


def run_ahead[Item, Result](
    pool: Executor, function: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Iterator[Result]:
    """Like ``pool.map``, but with at most ``ahead`` results waiting, so memory stays flat."""
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        for future in waiting:
            future.cancel()


def forked_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int, fork_one: bool = False
) -> Iterator[Result]:
    """``map`` over long-lived children. ``function`` is inherited, so it need not pickle.

    A single worker is this process itself, unless ``fork_one`` leaves that free to make ``items``.
    """
    if workers == 1 and not fork_one:
        yield from map(function, items)
        return
    try:
        with ProcessPoolExecutor(workers, _FORK, _inherit, (function,)) as pool:
            pool.submit(int).result()  # Fork now, before ``items`` starts any thread.
            yield from run_ahead(pool, _call_inherited, items, 4 * workers)
    except BrokenProcessPool as error:
        raise JobError(_KILLED) from error


@dataclass(frozen=True)
class Crash:
    """A child that ended without an answer."""

    exit_code: int

    @property
    def killed(self) -> bool:
        """Whether it was ended from outside, as by the memory killer, and not by its own fault."""
        return -self.exit_code in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

    def __str__(self) -> str:
        if self.exit_code < 0:
            return signal.Signals(-self.exit_code).name
        return f"exit code {self.exit_code}"


def as_pachi_error(error: BaseException) -> PachiError:
    """What an unforeseen exception comes to. Its traceback goes to the log."""
    if isinstance(error, PachiError):
        return error
    if full := disk_error(error):
        return full
    traceback.print_exception(error)
    return JobError(f"{type(error).__name__}: {error}")


def _answer(function: Callable[[Any], Any], item: Any, parent: Connection) -> None:
    die_with_parent()
    try:
        parent.send(function(item))
    except BaseException as error:  # A reader may raise anything, or even call sys.exit.
        parent.send(as_pachi_error(error))


def isolated_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[tuple[Item, Result | PachiError | Crash]]:
    """Give each item a child of its own, and yield the outcomes as they come."""
    running: dict[Any, tuple[Item, BaseProcess]] = {}

    def finished() -> Iterator[tuple[Item, Any]]:
        for pipe in wait(list(running)):
            item, child = running.pop(pipe)
            assert isinstance(pipe, Connection)
            with pipe:
                try:
                    outcome = pipe.recv()
                    child.join()
                except EOFError:
                    child.join()
                    outcome = Crash(child.exitcode or 0)
            yield item, outcome

    for item in items:
        reader, writer = _FORK.Pipe(duplex=False)
        child = _FORK.Process(target=_answer, args=(function, item, writer), daemon=True)
        child.start()
        writer.close()
        running[reader] = item, child
        if len(running) >= workers:
            yield from finished()
    while running:
        yield from finished()


def _send_all(produce: Callable[[], Iterable[Any]], parent: Connection) -> None:
    die_with_parent()
    try:
        for item in produce():
            parent.send([item])
        parent.send([])
    except BaseException as error:
        parent.send(as_pachi_error(error))


@contextmanager
def in_background[Item](produce: Callable[[], Iterable[Item]]) -> Iterator[Iterator[list[Item]]]:
    """Run ``produce`` in a child. Each list holds all that it has given since the list before."""
    reader, writer = _FORK.Pipe(duplex=False)
    child = _FORK.Process(target=_send_all, args=(produce, writer))
    child.start()
    writer.close()

    def rounds() -> Iterator[list[Item]]:
        ready: list[Item] = []
        while True:
            if ready and not reader.poll():
                yield ready
                ready = []
            try:
                message = reader.recv()
            except EOFError:
                message = JobError(_KILLED)
            if isinstance(message, PachiError) or not message:
                yield from filter(None, [ready])
                if message:
                    raise message
                return
            ready += message

    try:
        yield rounds()
    finally:
        child.kill()
        child.join()
        reader.close()
