"""The Ray actor that hosts one member. Ray only starts it: neither requests nor its liveness pass through Ray."""

import asyncio
import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Protocol, cast

import uvloop

from baton.core import BatonError
from baton.launch.logs import start_member_log
from baton.launch.output import spooled
from baton.launch.supervision._lifeline import Order, Ticket, report_to_host
from baton.launch.supervision._liveness import Liveness
from baton.tasks import Tasks

if TYPE_CHECKING:
    from baton.api import ApiServer
    from baton.node.server import Node

_LOOP_TIMEOUT_S = 20
_REPORT_S = 0.5
_EAGER_REPORT_S = 0.1  # While its host waits for it to start or to stop.
_ORPHAN_S = 5  # Ray, if it is well, ends the process sooner.

_log = logging.getLogger(__name__)


class Member(Protocol):
    tasks: Tasks

    @property
    def is_draining(self) -> bool: ...

    async def start(self) -> None: ...

    async def drain(self) -> None: ...

    async def stop(self) -> None: ...


Build = Callable[..., Member]  # A controller's is given the socket to listen on.


class MemberRunner:
    """A member's course, from its start to its stop."""

    def __init__(self, build: Callable[[], Member]) -> None:
        self.liveness = Liveness("starting", os.getpid())
        self.leave = asyncio.Event()
        self.member: Member | None = None
        self._build = build

    async def run(self) -> None:
        try:
            member = self.member = self._build()
            await member.start()
            self.liveness = self.liveness._replace(phase="running")
            try:
                await member.tasks.unless_crashed(self._drain_when_told(member))
            finally:
                await member.stop()  # This breaks its streams, so that its requests are retried at once.
            self.liveness = self.liveness._replace(phase="drained")
        except Exception as error:
            if not isinstance(error, BatonError):
                _log.exception("This member has a fault")
            reason = str(error) if isinstance(error, BatonError) else repr(error)
            self.liveness = self.liveness._replace(phase="failed", reason=reason)

    async def _drain_when_told(self, member: Member) -> None:
        await self.leave.wait()
        self.liveness = self.liveness._replace(is_leaving=True, reason="it was told to stop")
        await member.drain()


class MemberActor:
    """Runs a member on an event loop of its own. Once the member has drained or failed, the actor awaits its end.

    It has no async method, or Ray would make it off the main thread, where no signal handler can be set.
    """

    def __init__(self, ticket: Ticket, build: Build, sees_all_gpus: bool) -> None:
        if sees_all_gpus:  # As its host's plan does, whatever a Ray of the user's was started with.
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        host, log, listening = report_to_host(ticket)
        for printed in 1, 2:  # A private Ray has no reader of its workers' output.
            os.dup2(log, printed)
        start_member_log(spooled(log))
        self._loop = uvloop.new_event_loop()
        self._runner = MemberRunner(partial(build, listening) if listening else build)
        signal.signal(signal.SIGTERM, lambda *_: self._obey(Order.LEAVE))
        # A loop holds its tasks only weakly.
        self._course = asyncio.run_coroutine_threadsafe(self._runner.run(), self._loop)
        threading.Thread(target=self._report, args=[host], name="lifeline", daemon=True).start()
        threading.Thread(target=self._loop.run_forever, name="loop", daemon=True).start()

    def run(self) -> None:
        """Never return, which keeps Ray from waking the main thread, and taking the GIL, a hundred times a second."""
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        signal.set_wakeup_fd(wakeup)  # Any thread may get a signal, but only this one runs its handler.
        while True:
            os.read(signals, 1)

    def _report(self, host: Connection) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                host.send(now := self._check())
                if host.poll(_REPORT_S if now.phase == "running" and not now.is_leaving else _EAGER_REPORT_S):
                    order, _, argument = host.recv_bytes().partition(b":")
                    self._obey(Order(order), argument)
        time.sleep(_ORPHAN_S)
        os._exit(0)

    def _check(self) -> Liveness:
        if self._runner.liveness.phase == "running":
            try:
                asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result(_LOOP_TIMEOUT_S)
            except TimeoutError:
                return self._runner.liveness._replace(phase="failed", reason="its event loop hung")
        member = self._runner.member
        return self._runner.liveness._replace(
            is_draining=bool(member and member.is_draining), incarnation=getattr(member, "incarnation", "")
        )

    def _obey(self, order: Order, argument: bytes = b"") -> None:
        if order is Order.LEAVE:
            self._loop.call_soon_threadsafe(self._runner.leave.set)
        elif order is Order.SWITCH:
            node = cast("Node", self._runner.member)
            self._loop.call_soon_threadsafe(node.tasks.spawn, node.switch(int(argument)))
        else:
            asyncio.run_coroutine_threadsafe(cast("ApiServer", self._runner.member).give_way(), self._loop)
