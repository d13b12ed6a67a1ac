"""One host of a hosts file: its checks, and the command that is kept running on it."""

import asyncio
import contextlib
import logging
import time
from dataclasses import dataclass, replace
from functools import partial

from msgspec import structs

from baton.core import StartupError
from baton.launch.logs import relay
from baton.launch.ssh._heartbeat import SILENCE_S, HostAssignment
from baton.launch.ssh._session import SSH_FAILED, Remote, Session

_CHECK_TIMEOUT_S = 120
_NOT_FOUND = (126, 127)  # A shell's, for a command that it cannot run.
_FIRST_RETRY_S = 2
_LONGEST_RETRY_S = 60
_VERDICT_S = 1

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HostPlan:
    remote: Remote
    check_arguments: list[str]
    assignment: HostAssignment

    def runs_as(self, other: "HostPlan") -> bool:
        return (self.remote, self.assignment.variables) == (other.remote, other.assignment.variables)

    def later(self) -> "HostPlan":
        """For any start but the cluster's first. The file's totals may not hold, and /health must not wait for them."""
        return replace(self, assignment=structs.replace(self.assignment, expected=None))

    async def version(self) -> str:
        return (await self._ask(["--version"], _CHECK_TIMEOUT_S)).rpartition(" ")[2][:50]

    async def check(self, version: str, whose: str, *, is_running: bool = False) -> None:
        """A host that is running downloads the model now, for as long as that takes."""
        name = self.remote.address
        if (own := await self.version()) != version:
            raise StartupError(f"{name} has Baton {own}, and {whose} {version}. Install the same.")
        timeout_s = None if is_running else _CHECK_TIMEOUT_S
        _report(name, await self._ask(self.check_arguments, timeout_s, prepare_only=is_running))

    async def _ask(self, arguments: list[str], timeout_s: float | None, *, prepare_only: bool = False) -> str:
        assignment = structs.replace(self.assignment, check_only=True, prepare_only=prepare_only)
        session = Session(replace(self.remote, arguments=arguments), assignment, lambda _: None)
        try:
            status = await asyncio.wait_for(session.run(), timeout_s)
        except TimeoutError:
            raise StartupError(f"{self.remote.address} did not finish its check in {timeout_s} s.") from None
        if status:
            raise StartupError(_failure(self.remote.address, session, status))
        return session.last_line


class Host:
    def __init__(self, plan: HostPlan) -> None:
        self.plan = plan
        self.name = plan.remote.address
        self.outcome = asyncio.get_running_loop().create_future()  # Of the plan's first start: why it failed, or "".
        self._is_stopping = False
        self._woken = asyncio.Event()
        self._session: Session | None = None
        self.task = asyncio.create_task(self._run())

    def report(self, line: str) -> None:
        _report(self.name, line)

    def change(self, plan: HostPlan) -> None:
        """A host that serves waits for its turn, and any other starts again now."""
        self.plan, self.outcome = plan, asyncio.get_running_loop().create_future()
        self._woken.set()
        if self._session and self._session.ready.is_set():
            self._session.ask_to_change()
        elif self._session:
            self._session.stop()

    def stop(self) -> None:
        self._is_stopping = True
        self._woken.set()
        if self._session:
            self._session.stop()

    async def _run(self) -> None:
        """A host that is lost is started again, for as long as it takes."""
        delay_s = _FIRST_RETRY_S
        while not self._is_stopping:
            started_s, outcome = time.monotonic(), self.outcome
            self._woken.clear()
            session = self._session = Session(self.plan.remote, self.plan.assignment, partial(relay, host=self.name))
            self.plan = self.plan.later()
            status = await self._run_session(session, outcome)
            self._session = None
            if self._is_stopping:
                self.report(
                    f"Out of reach. It stops by itself within {SILENCE_S} s." if status == SSH_FAILED else "Stopped."
                )
                return
            if session.is_changing or self._woken.is_set():
                delay_s = _FIRST_RETRY_S
                continue
            if not outcome.done():
                outcome.set_result(_failure(self.name, session, status))
                await asyncio.sleep(_VERDICT_S)  # Whoever waits for the outcome may stop or change the host.
            delay_s = _FIRST_RETRY_S if time.monotonic() - started_s > _LONGEST_RETRY_S else delay_s
            if not self._woken.is_set():
                self.report(f"Lost. The other hosts go on, and this one is started again in {delay_s} s.")
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), delay_s)
            delay_s = min(2 * delay_s, _LONGEST_RETRY_S)

    @staticmethod
    async def _run_session(session: Session, outcome: "asyncio.Future[str]") -> int:
        async def until_ready() -> None:
            await session.ready.wait()
            if not outcome.done():
                outcome.set_result("")

        waiting = asyncio.create_task(until_ready())
        try:
            return await session.run()
        finally:
            waiting.cancel()


def _report(name: str, line: str) -> None:
    _log.info("%s", line, extra={"fields": {"host": name}})


def _failure(name: str, session: Session, status: int) -> str:
    words = session.last_line.removeprefix("Error: ").rstrip(".") or f"its command ended with status {status}"
    if status == SSH_FAILED:
        return f"{name} cannot be reached: {words}. `ssh {name}` must work without a question."
    advice = " Install Baton there, and give its path as `command` under `ssh`." * (status in _NOT_FOUND)
    return f"{name}: {words}.{advice}"
