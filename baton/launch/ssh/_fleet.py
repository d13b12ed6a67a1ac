"""Checks, starts, changes and stops the hosts of a hosts file."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable

from baton.core import StartupError
from baton.launch._join_config import VERSION
from baton.launch._signals import StopSignals
from baton.launch.ssh._host import Host, HostPlan

_STOP_MARGIN_S = 30

_log = logging.getLogger(__name__)


async def run_fleet(
    plans: list[HostPlan],
    shutdown_timeout_s: float,
    on_ready: Callable[[], None],
    changes: AsyncIterator[list[HostPlan]] | None = None,
) -> bool:
    """Serve until a signal, and return False if that came before every host was ready. Every host is then stopped."""
    fleet, interrupts = Fleet(2 * shutdown_timeout_s + _STOP_MARGIN_S), asyncio.Queue[None]()
    loop = asyncio.get_running_loop()
    StopSignals(lambda: loop.call_soon_threadsafe(interrupts.put_nowait, None)).install()
    came_up = asyncio.Event()

    async def serve() -> None:
        await fleet.start(plans)
        came_up.set()
        on_ready()
        while changes:
            await fleet.change(await anext(changes))
        await asyncio.gather(*(asyncio.shield(host.task) for host in fleet.hosts))

    tasks = serving, _ = asyncio.create_task(serve()), asyncio.create_task(interrupts.get())
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if serving.done():
            serving.result()
    finally:
        for task in tasks:
            task.cancel()
        await fleet.stop(interrupts)
    return came_up.is_set()


class Fleet:
    def __init__(self, stop_timeout_s: float) -> None:
        self.hosts: list[Host] = []  # The first is the head.
        self._stop_timeout_s = stop_timeout_s

    async def start(self, plans: list[HostPlan]) -> None:
        _log.info("Checking %d hosts", len(plans))
        await _all_pass((plan.check(VERSION, "this host") for plan in plans), "Nothing was started.")
        self.hosts = [Host(plan) for plan in plans]
        await _until_ready(self.hosts)

    async def change(self, plans: list[HostPlan]) -> None:
        """Return once the head has changed. The other hosts then take their turns by themselves."""
        known, wanted = {host.name: host for host in self.hosts}, {plan.remote.address: plan.later() for plan in plans}
        head = self.hosts[0]
        if known.keys() == wanted.keys() and all(wanted[name].runs_as(host.plan) for name, host in known.items()):
            return
        _log.info("The hosts file has changed. Checking %d hosts", len(plans))
        try:
            version = await plans[0].version()
            checks = (plan.check(version, "the head", is_running=name in known) for name, plan in wanted.items())
            await _all_pass(checks, "Nothing was changed.")
            await self._add([plan for name, plan in wanted.items() if name not in known])
            await self._remove([host for name, host in known.items() if name not in wanted])
            if not wanted[head.name].runs_as(before := head.plan):
                head.change(wanted[head.name])
                if failure := await head.outcome:
                    head.change(before)
                    raise StartupError(f"{failure}\nThe head starts again as it was.")
        except StartupError as error:
            _log.error("The change to the hosts file cannot start, and the cluster goes on serving. %s", error)
            return
        for host in self.hosts[1:]:
            if not wanted[host.name].runs_as(host.plan):
                host.change(wanted[host.name])
        _log.info("The change is accepted. Each host that it concerns starts again in its turn")

    async def stop(self, interrupts: asyncio.Queue[None]) -> None:
        """Hosts with controllers go first, since their requests need the others' nodes to finish."""
        if not (hosts := self.hosts):
            return
        _log.info("Stopping every host. Ctrl-C again ends their requests now.")

        async def hurry() -> None:
            while True:
                await interrupts.get()
                for host in hosts:
                    host.stop()

        hurrying = asyncio.create_task(hurry())
        await self._remove(list(hosts))
        hurrying.cancel()

    async def _add(self, plans: list[HostPlan]) -> None:
        self.hosts += (added := [Host(plan) for plan in plans])
        try:
            await _until_ready(added)
        except StartupError:
            await self._remove(added)
            raise

    async def _remove(self, hosts: list[Host]) -> None:
        for has_controllers in True, False:
            group = [host for host in hosts if bool(host.plan.assignment.controllers) == has_controllers]
            for host in group:
                host.stop()
            if group:
                await asyncio.wait([host.task for host in group], timeout=self._stop_timeout_s)
            for host in group:
                if host.task.cancel():
                    host.report("It has not stopped yet, and is left to finish by itself.")
        await asyncio.gather(*(host.task for host in hosts), return_exceptions=True)
        self.hosts = [host for host in self.hosts if host not in hosts]


async def _all_pass(checks: Iterable[Awaitable[None]], otherwise: str) -> None:
    if failures := [str(result) for result in await asyncio.gather(*checks, return_exceptions=True) if result]:
        raise StartupError("\n".join([*failures, otherwise]))


async def _until_ready(hosts: list[Host]) -> None:
    for outcome in asyncio.as_completed([host.outcome for host in hosts]):
        if failure := await outcome:
            raise StartupError(failure)
