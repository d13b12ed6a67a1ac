"""The Ray actor that hosts one member. Ray only places and restarts it: no request passes through Ray."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

import uvloop

from baton.core._errors import StartupError
from baton.core._tasks import Tasks

_log = logging.getLogger(__name__)


class Member(Protocol):
    tasks: Tasks

    async def start(self) -> None: ...

    async def stop(self) -> None: ...


class MemberActor:
    """A restart reruns only `__init__`, so that is what starts the member, on an event loop of its own."""

    def __init__(self, build: Callable[[], Member]) -> None:
        logging.basicConfig(format="%(message)s", level=logging.WARNING)
        self._started: Future[str] = Future()
        threading.Thread(target=lambda: uvloop.run(self._run(build)), name="loop", daemon=True).start()

    def started(self) -> str:
        """Wait for the start to end. Return why it failed, or nothing."""
        return self._started.result()

    def stop(self) -> None:
        if not self.started():
            asyncio.run_coroutine_threadsafe(self._member.stop(), self._loop).result()

    async def _run(self, build: Callable[[], Member]) -> None:
        self._loop = asyncio.get_running_loop()
        try:
            self._member = build()
            await self._member.start()
        except Exception as error:
            self._started.set_result(str(error) if isinstance(error, StartupError) else repr(error))
            return
        self._started.set_result("")
        try:
            await self._member.tasks.crash()
        except Exception:
            # A member that has lost a task may hang its requests. One that exits has them retried, and is restarted.
            _log.exception("A background task died, so this process exits")
            os._exit(1)
