"""A running controller: joins its core to etcd's watch, the nodes' streams, and those who wait for tokens."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterator

from baton.cluster._membership import Registry
from baton.core._errors import RequestError
from baton.core._member import ROLES, Fingerprint, NodeRecord
from baton.core._request import Request
from baton.core._settings import Settings
from baton.core._tasks import Tasks
from baton.v1 import _node_pb2 as pb
from controller._core import ControllerCore, Failed, Output, SendCommand
from controller._link import Link

_TICK_S = 0.1

_log = logging.getLogger(__name__)


class Ticket:
    """One request's outputs. They wait here, bounded by `max_tokens`, so a slow reader blocks no one."""

    def __init__(self, request_id: int) -> None:
        self.id = request_id
        self._outputs: list[Output] = []
        self._error: RequestError | None = None
        self._has_news = asyncio.Event()

    def deliver(self, work: Output | Failed) -> None:
        if isinstance(work, Output):
            self._outputs.append(work)
        else:
            self._error = work.error
        self._has_news.set()

    async def take(self) -> list[Output]:
        """Wait for at least one output, or raise the request's error once all are taken."""
        while not self._outputs:
            if self._error:
                raise self._error
            self._has_news.clear()
            await self._has_news.wait()
        outputs, self._outputs = self._outputs, []
        return outputs


class Controller:
    def __init__(self, settings: Settings, fingerprint: Fingerprint, registry: Registry) -> None:
        self.incarnation = secrets.token_hex(8)
        self.core = ControllerCore(self.incarnation, settings.load_balance_method, settings.local_prefill)
        self.tasks = Tasks()
        self.listed: dict[str, NodeRecord] = {}
        self.links: dict[str, Link] = {}
        self.came_up = asyncio.Event()  # Every node asked for has been ready at once.
        self._settings = settings
        self._fingerprint = fingerprint
        self._registry = registry
        self._link_tasks: dict[str, asyncio.Task[None]] = {}
        self._tickets: dict[int, Ticket] = {}

    def start(self) -> None:
        self.tasks.spawn(self._registry.watch_nodes(self._members_changed))
        self.tasks.spawn(self._tick())

    @property
    def healthy(self) -> bool:
        return self.came_up.is_set() and any(self.core.budget.ready("decode"))

    @contextlib.contextmanager
    def submit(self, request: Request, choices: int, prefill_rank: int | None) -> Iterator[Ticket]:
        """Run a request. Leaving the block cancels whatever is left of it."""
        if len(self._tickets) >= (limit := self._settings.max_num_queued_reqs):
            raise RequestError(f"{limit} requests are in progress (--max-num-queued-reqs). Try again.", status=429)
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
            self.core.cancel(request_id)
            self._tickets[request_id].deliver(Failed(request_id, error))
        self._flush()

    def problem(self, record: NodeRecord) -> str:
        """Say why a node gets no requests, if there is more to it than that it is starting."""
        if differences := self._fingerprint.differences(record.fingerprint):
            return f"it is not paired, because it differs from the controller in: {', '.join(differences)}"
        return link.problem if (link := self.links.get(record.id)) else ""

    def link_replied(self, link: Link, reply: pb.Reply) -> None:
        record, now, budget = link.record, time.monotonic(), self.core.budget
        if record.id not in budget.nodes:
            self.core.node_connected(record, now)
            if all(len(budget.ready(role)) >= self._settings.count(role) for role in ROLES):
                self.came_up.set()
        self.core.reply(record.id, reply, now)
        self._flush()

    def link_broke(self, link: Link) -> bool:
        node_id = link.record.id
        if node_id in self.core.budget.nodes:
            _log.warning("Lost %s: %s", node_id, link.problem)
            self.core.node_lost(node_id, time.monotonic())
            self._flush()
        if node_id not in self.listed:
            del self.links[node_id], self._link_tasks[node_id]
        return node_id in self.listed

    def _members_changed(self, records: list[NodeRecord]) -> None:
        """etcd only adds nodes. One leaves when its stream dies, so an etcd that comes back empty removes no one."""
        self.listed = {record.id: record for record in records}
        for node_id, link in list(self.links.items()):
            if self.listed.get(node_id, link.record).incarnation != link.record.incarnation:
                self._link_tasks.pop(node_id).cancel()
                del self.links[node_id]
                self.core.node_lost(node_id, time.monotonic())
        paired = [record for record in records if record.fingerprint == self._fingerprint]
        self.core.members_changed(paired)
        for record in paired:
            if record.state == "ready" and record.id not in self.links:
                link = self.links[record.id] = Link(record, self.core.hello(record), self)
                self._link_tasks[record.id] = self.tasks.spawn(link.run())
        self._flush()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self.core.tick(time.monotonic())
            self._flush()

    def _flush(self) -> None:
        for work in self.core.take_work():
            if not isinstance(work, SendCommand):
                self._tickets[work.request_id].deliver(work)
            elif link := self.links.get(work.node_id):
                link.send(work.command)
