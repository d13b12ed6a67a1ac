"""A simulated node: the real core, driven as baton.node.server drives it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, assert_never

from baton.core import AttemptId, Role, Sample, Slice, StepRunner
from baton.node import MakeGuide, NodeCore, SendReply
from baton.protocol import NodeRecord
from baton.protocol import node_pb2 as pb
from baton.protocol import transfer_pb2 as transfer_pb
from baton.scheduling import CopyBlock, CopyState
from baton.settings import SchedulerConfig
from baton.simulator._clock import Clock
from baton.simulator._costs import Costs
from baton.simulator._link import Link
from baton.simulator._network import End, Host, Network
from decode_node import ExpectKV, Revoke, SendAnswer
from kv_transfer import Frame, TransferRefused, write_frame
from prefill_node import CloseTransfer, OpenLanes, OpenTransfer, SendCommit, SendKV

_PART_S, _MOST_PARTS = 0.01, 16


@dataclass
class World:
    """What all simulated processes share."""

    clock: Clock
    network: Network
    costs: dict[Role, Costs]
    addresses: dict[str, Host] = field(default_factory=dict)  # A restarted node takes its predecessor's address.
    on_step: Callable[["SimulatedNode", list[Slice]], None] | None = None
    most_unreported: float = math.inf  # A simulated node reads in no time, so only tests make commands wait for it.
    draft_share: float = 0.1  # What a step costs on a draft model, as a share of its cost on the model.


class SimulatedNode(Host):
    def __init__(
        self,
        world: World,
        record: NodeRecord,
        config: SchedulerConfig,
        engine: StepRunner,
        draft_model: StepRunner,
        core: NodeCore | None = None,
    ) -> None:
        """`config` is the one that the engine was made for. A node that has switched roles brings its `core`."""
        super().__init__(record.id, world.clock)
        self.record = record
        self.built_config = config
        self.core = core or NodeCore(record.role, config, record.incarnation, engine.cache.shape)
        self.engine = engine
        self.draft_model = draft_model
        self.link = Link(self, world.network, world.costs[record.role], self.core, engine.cache)
        self.incoming: dict[AttemptId, End] = {}
        self.busy_s = 0.0
        self.peak_blocks = 0
        self.last_report = pb.LoadReport()
        self._world = world
        self._costs = world.costs[record.role]
        self._network = world.network
        self._controllers: dict[str, End] = {}
        self._busy = False  # A step is running, or is about to be looked for.
        self._interrupted_s = 0.0
        self._samples: list[list[Sample]] | None = None  # Of the running step, if it may not be run again.

    def received(self, end: End, message: Any) -> None:
        if not isinstance(message, pb.Command):
            self._received_on_transfer(end, message)
        elif not message.HasField("hello"):
            self.core.command(end.label, message, self.clock.now)
        elif message.hello.incarnation != self.core.incarnation:
            self._network.close(end)
        else:
            end.label = message.hello.controller
            if superseded := self._controllers.get(end.label):
                self._network.close(superseded)
            self._controllers[end.label] = end
            self.core.connect(message.hello)

    def broke(self, end: End) -> None:
        if isinstance(end.label, AttemptId):
            if end.label in self.incoming:
                self.core.transfer_ended(end.label, "the stream broke")
            else:
                self.core.transfer_broke(end.label, "the stream broke")
        elif self._controllers.pop(end.label, None):
            self.core.disconnect(end.label)

    def hang_up(self) -> None:
        for controller in list(self._controllers):
            self._network.close(self._controllers.pop(controller))
            self.core.disconnect(controller)

    def stop(self) -> None:
        self.alive = False
        self._network.drop_host(self)

    def interrupt(self, seconds: float) -> None:
        """An idle node has the time to spare."""
        self._interrupted_s += seconds * self._busy

    def after_event(self) -> None:
        self._flush()
        if not self._busy:
            self._busy = True
            self.clock.after(0, self._start_step)  # After the other events of this instant.

    def beat(self) -> None:
        """As on a real node, this starts no step."""
        if self.frozen:
            self.post(lambda: self.core.heartbeat(self.clock.now))
        elif self.alive:
            self.core.heartbeat(self.clock.now)
            self._flush()

    def _received_on_transfer(self, end: End, message: Any) -> None:
        try:
            match message:
                case transfer_pb.Answer():
                    self.core.answer(end.label, message)
                case transfer_pb.Ask():
                    end.label = AttemptId(message.controller, message.number)
                    self.incoming[end.label] = end
                    self.core.ask(message)
                case Frame():
                    write_frame(self.engine.cache, self.core.frame(end.label, message), message)
                    self.core.frame_written(end.label)
                case transfer_pb.Commit():
                    self.core.commit(end.label, message)
        except TransferRefused as error:
            self.core.transfer_ended(end.label, str(error))

    def _flush(self) -> None:
        for work in self.core.take_work():
            match work:
                case SendReply(controller, reply):
                    self.last_report = reply.report
                    self.peak_blocks = max(self.peak_blocks, self.last_report.blocks_held)
                    self._network.send(self._controllers[controller], reply)
                case MakeGuide():
                    compile_s = self._costs.step_s + self._network.delay_s()
                    self.after(compile_s, partial(self._make_guide, work))
                case OpenTransfer(attempt, address, ask):
                    self.link.open(attempt, self._world.addresses[address], ask)
                case SendKV():
                    self.link.send_kv(work)
                case SendCommit():
                    self.link.commit(*work)
                case CloseTransfer():
                    self.link.close(*work)
                case SendAnswer(attempt, answer):
                    if attempt not in self.incoming:  # Its stream ended with the node's former role.
                        continue
                    self._network.send(self.incoming[attempt], answer)
                    if not answer.HasField("grant"):
                        self._network.close(self.incoming.pop(attempt))
                case CopyBlock():
                    self.engine.cache.copy_block(*work)
                case CopyState():
                    assert self.engine.cache.states
                    self.engine.cache.states.copy(*work)
                case OpenLanes() | ExpectKV() | Revoke():
                    pass  # These are for other ranks, and a simulated node has one.
                case _:
                    assert_never(work)

    def _make_guide(self, work: MakeGuide) -> None:
        guides = self.engine.guides
        self.core.guide_made(work.attempt, guides.make(work.grammar, work.outputs) if guides else None)

    def _start_step(self) -> None:
        self._busy = False
        if self.frozen:
            self.post(lambda: None)  # Look again on thawing.
        elif self.alive:
            if (drafter := self.core.drafter) and (slices := drafter.start_pass(self.clock.now)):
                self._busy = True
                self._work(slices, self._world.draft_share, partial(self._finish_pass, slices))
            elif slices := self.core.start_step(self.clock.now):
                self._busy = True
                step_s = self._work(slices, 1, partial(self._finish_step, slices))
                if self.link.transfers:  # The link reads a layer's KV as soon as the step's time has reached it.
                    self.link.step_started(step_s)
                    samples = self.engine.run(slices)
                    # A second run would add the same tokens to a recurrent state again.
                    self._samples = samples if self.built_config.state_slots else None
                if self._world.on_step:
                    self._world.on_step(self, slices)
            self._flush()

    def _work(self, slices: list[Slice], share: float, then: Callable[[], None]) -> float:
        """A long step goes in parts, since the nodes that crowd it start and stop. Return its likely length."""
        costs, whole_s = self._costs, self._costs.of_step(slices)
        parts = max(1, min(_MOST_PARTS, math.ceil(whole_s / _PART_S))) if costs.crowding else 1
        crowded_s = costs.crowding * (whole_s - costs.uncrowded_share * costs.step_s)

        def start(left: int) -> float:
            part_s = share * (whole_s + (crowded_s and crowded_s * self._others_busy())) / parts
            self.busy_s += part_s
            self.after(part_s, partial(start, left - 1) if left > 1 else finish)
            return part_s

        def finish() -> None:
            if not (lost_s := self._interrupted_s):
                return then()
            self.busy_s, self._interrupted_s = self.busy_s + lost_s, 0.0
            return self.after(lost_s, then)

        return parts * start(parts)

    def _others_busy(self) -> float:
        others = [node for node in self._world.addresses.values() if node is not self]
        busy = sum(isinstance(node, SimulatedNode) and node.alive and node._busy for node in others)
        return busy / max(1, len(others))

    def _finish_pass(self, slices: list[Slice]) -> None:
        assert self.core.drafter
        self.core.drafter.finish_pass(self.draft_model.run(slices), self.clock.now)
        self._busy = False

    def _finish_step(self, slices: list[Slice]) -> None:
        # The engine runs last, so that it suffers from whatever was done to its blocks during the step.
        self.core.finish_step(self._samples or self.engine.run(slices), self.clock.now)
        self._busy, self._samples = False, None
