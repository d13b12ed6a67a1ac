"""The one thread on which a rank copies KV to, from and within its pool, so that no copy holds up the event loop.

Copies run in the order in which they were queued, so none can overtake an earlier one to the same blocks. Steps run
on another thread, and each first waits for the copies that `take_fences` names. So blocks are not used again until
the last write to them has ended, though their attempt may have been aborted before. A read that outlasts its attempt
does no harm, because what it read is never sent.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from baton.core import KVStore
from kv_transfer._frames import Frame, write_frame

T = TypeVar("T")


class Copier:
    def __init__(self, store: KVStore, first_head: int = 0) -> None:
        """`first_head` is the model's number for the first head in `store`."""
        self.store = store
        self._first_head = first_head
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="kv")
        self._fences: list[Future[None]] = []

    def run(self, job: Callable[[], T]) -> asyncio.Future[T]:
        """Queue a job now. Cancelling the result does not stop one that has begun."""
        return asyncio.get_running_loop().run_in_executor(self._thread, job)

    def write(self, blocks: list[int], frame: Frame) -> asyncio.Future[None]:
        return self.run(lambda: write_frame(self.store, blocks, frame, self._first_head))

    def copy_block(self, source: int, target: int, windowed: bool) -> None:
        self.fence(lambda: self.store.copy_block(source, target, windowed))

    def copy_state(self, source: int, target: int) -> None:
        assert self.store.states
        self.fence(partial(self.store.states.copy, source, target))

    def fence(self, job: Callable[[], None] = lambda: None) -> None:
        """Have the next step wait for `job`, and so for every copy that is queued by now."""
        self._fences = [fence for fence in self._fences if not fence.done() or fence.exception()]
        self._fences.append(self._thread.submit(job))

    def take_fences(self) -> list[Future[None]]:
        fences, self._fences = self._fences, []
        return fences

    def close(self) -> None:
        self._thread.shutdown(wait=False)
