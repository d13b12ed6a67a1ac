"""Background tasks that cannot fail in silence."""

import asyncio
from collections.abc import Coroutine
from typing import Any, NoReturn


class Tasks:
    """Unlike a TaskGroup, this outlives the call that made it. Its owner awaits `crash`."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._errors: asyncio.Queue[BaseException] = asyncio.Queue()

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    async def crash(self) -> NoReturn:
        """Raise the first error of any task."""
        raise await self._errors.get()

    async def cancel(self) -> None:
        running = list(self._running)
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._errors.put_nowait(error)
