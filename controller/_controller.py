"""A running controller: joins its core to etcd's watch, the nodes' streams, and those who wait for tokens."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterator
from functools import partial

from baton.cluster._membership import Registry
from baton.core._errors import RequestError
from baton.core._member import ROLES, Fingerprint, NodeRecord
from baton.core._request import Request
from baton.core._settings import Settings
from baton.core._tasks import Tasks
from baton.v1 import _node_pb2 as pb
from controller._core import ControllerCore
from controller._link import Link
from controller._ticket import Ticket
from controller._work import CloseStream, Failed, OpenStream, Output, SendCommand

_TICK_S = 0.05

_log = logging.getLogger(__name__)


class Controller:
    def __init__(self, settings: Settings, fingerprint: Fingerprint, registry: Registry, *, restarted: bool) -> None:
        self.incarnation = secrets.token_hex(8)
        self.core = ControllerCore(self.incarnation, settings, fingerprint, settings.request_timeout)
        self.tasks = Tasks()
        self._settings = settings
        self._registry = registry
        self._came_up = restarted  # Every node asked for has been ready at once.
        self._links: dict[str, Link] = {}
        self._tickets: dict[int, Ticket] = {}

    def start(self) -> None:
        self.tasks.spawn(self._registry.watch_nodes(self._members_changed))
        self.tasks.spawn(self._tick())

    @property
    def healthy(self) -> bool:
        return self._came_up and bool(self.core.budget.ready("decode"))

    @contextlib.contextmanager
    def submit(self, request: Request, choices: int, prefill_rank: int | None) -> Iterator[Ticket]:
        """Run a request. Leaving the block cancels whatever is left of it."""
        ticket = Ticket(self.core.submit(request, choices, time.monotonic(), prefill_rank))
        self._tickets[ticket.id] = ticket
        try:
            self._flush()
            yield ticket
        finally:
            self.core.cancel(ticket.id)
            self._flush()
            del self._tickets[ticket.id]

    def stop_choice(self, ticket: Ticket, choice: int) -> None:
        self.core.stop_choice(ticket.id, choice)
        self._flush()

    def fail_all(self, error: RequestError) -> None:
        for request_id in list(self.core.requests):
            self.core.fail(request_id, error)
        self._flush()

    def _members_changed(self, records: list[NodeRecord]) -> None:
        self.core.members_changed(records, time.monotonic())
        self._flush()

    def _replied(self, node_id: str, reply: pb.Reply) -> None:
        self.core.reply(node_id, reply, time.monotonic())
        self._came_up = self._came_up or all(
            len(self.core.budget.ready(role)) >= self._settings.count(role) for role in ROLES
        )
        self._flush()

    def _broke(self, node_id: str, reason: str) -> None:
        if node_id in self.core.budget.nodes:
            _log.warning("Lost %s: %s", node_id, reason)
        del self._links[node_id]
        self.core.stream_broke(node_id, reason, time.monotonic())
        self._flush()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.core.tick(time.monotonic())
            self._flush()

    def _flush(self) -> None:
        for work in self.core.take_work():
            match work:
                case Output() | Failed():
                    self._tickets[work.request_id].deliver(work)
                case SendCommand(node_id, command):
                    self._links[node_id].send(command)
                case OpenStream(record):
                    replied, broke = partial(self._replied, record.id), partial(self._broke, record.id)
                    self._links[record.id] = Link(record.address, replied, broke, self.tasks)
                case CloseStream(node_id):
                    self._links.pop(node_id).close()
