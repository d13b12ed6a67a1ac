"""A simulated controller: the real core, driven as the controller package drives it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from baton.core import Request, RequestError
from baton.simulator._network import End, Host
from baton.simulator._node import World
from controller import CloseStream, ControllerCore, Failed, OpenStream, Outbox, Output, SendCommand

_TICK_S = 0.05


@dataclass(eq=False)
class Call:
    """One client's request. Its callbacks run inside the controller's event, and may call the controller."""

    request: Request
    choices: int = 1
    prefill_index: int | None = None
    on_output: Callable[[Output], None] = lambda output: None
    on_end: Callable[[RequestError | None], None] = lambda error: None
    request_id: int | None = None  # Set while it runs.
    open_choices: set[int] = field(default_factory=set)


class SimulatedController(Host):
    def __init__(self, name: str, world: World, core: ControllerCore) -> None:
        super().__init__(name, world.clock)
        self.core = core
        self.calls: dict[int, Call] = {}
        self.unread: dict[Call, None] = {}  # Sent to it while it is frozen.
        self._world = world
        self._links: dict[str, End] = {}
        self._outboxes: dict[str, Outbox] = {}
        self._ticking = False
        self.check_silence()  # A real one checks from its start, and so notices a pause before its first request.

    def submit(self, call: Call) -> None:
        del self.unread[call]
        try:
            call.request_id = self.core.submit(call.request, call.choices, self.clock.now, call.prefill_index)
        except RequestError as error:
            call.on_end(error)
            return
        call.open_choices = set(range(call.choices))
        self.calls[call.request_id] = call

    def stop_choice(self, call: Call, choice: int) -> None:
        if call.request_id is not None:
            self.core.stop_choice(call.request_id, choice)
            call.open_choices.discard(choice)
            if not call.open_choices:
                self.end(call, None)

    def end(self, call: Call, error: RequestError | None) -> None:
        if call.request_id is not None:
            self.core.cancel(call.request_id)
            del self.calls[call.request_id]
            call.request_id = None
            call.on_end(error)

    def check_silence(self) -> None:
        self.core.check_silence(self.clock.now)

    def received(self, end: End, message: Any) -> None:
        if self._outboxes[end.label].reported(message.report.last_dispatch):
            self._write(end.label)
        self.core.reply(end.label, message, self.clock.now)

    def broke(self, end: End) -> None:
        del self._links[end.label]
        self.core.stream_broke(end.label, "its stream broke", self.clock.now)

    def after_event(self) -> None:
        while batch := self.core.take_work():
            for work in batch:
                self._do(work)
        if self.core.has_timers and not self._ticking:
            self._ticking = True
            self.after(_TICK_S, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        self.core.tick(self.clock.now)

    def _write(self, node_id: str) -> None:
        while (message := self._outboxes[node_id].take(self._world.most_unreported)) is not None:
            self._world.network.send(self._links[node_id], message)

    def _do(self, work: object) -> None:
        network = self._world.network
        match work:
            case Output():
                if (call := self.calls.get(work.request_id)) and work.choice in call.open_choices:
                    call.on_output(work)
                    if work.finish_reason:
                        self.stop_choice(call, work.choice)
            case Failed(request_id, error):
                if call := self.calls.get(request_id):
                    self.end(call, error)
            case SendCommand(node_id, command):
                if command.HasField("dispatch"):
                    self._links[node_id].peer.host.interrupt(self._world.costs["decode"].dispatch_s)
                self._outboxes[node_id].add(command)
                self._write(node_id)
            case OpenStream(record):
                self._outboxes[record.id] = Outbox()
                self._links[record.id] = network.connect(self, self._world.addresses[record.address], record.id)
            case CloseStream(node_id):
                network.close(self._links.pop(node_id))
