"""A whole simulated cluster: its members, their registry, and their restarts."""

import random
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count

from baton.core import ROLES, RequestError, Role, StepRunner, Window, member_id, why_sizes_bar_a_switch
from baton.node import switched_config
from baton.protocol import HEARTBEAT_S, Fingerprint, NodeRecord
from baton.settings import SchedulerConfig, SchedulingSettings
from baton.simulator._blank_engine import BlankEngine
from baton.simulator._clock import Clock
from baton.simulator._controller import Call, SimulatedController
from baton.simulator._costs import Costs
from baton.simulator._fleet import Fleet
from baton.simulator._network import Host, Network
from baton.simulator._node import SimulatedNode, World
from controller import ControllerCore

AMPLE_BLOCKS = 2**31 - 1  # A pool costs memory only for the blocks that it has used.

_FINGERPRINT = Fingerprint(weights="simulated", tokenizer="simulated", dtype="simulated")
_START_S = -3600.0  # The cluster is up by time 0.


class SimulatedCluster:
    def __init__(
        self,
        settings: SchedulingSettings,
        costs: Costs,
        seed: int,
        *,
        make_engine: Callable[[SchedulerConfig], StepRunner] | None = None,
        make_draft_model: Callable[[SchedulerConfig], StepRunner] = lambda config: BlankEngine(),
        on_gpu: bool = True,
        controllers: int = 1,
        request_timeout_s: float | None = None,
        num_blocks: Mapping[str, int] | None = None,
        window: Window | None = None,
        window_share: float = 1,
        configs: Mapping[Role, SchedulerConfig] | None = None,
    ) -> None:
        """`num_blocks` has the pools that differ from their role's, by node id. The engines must have the `window`.

        A role that is not among the `configs` has its settings' own, with an ample pool by default.
        """
        self.clock = Clock(_START_S)
        self.network = Network(self.clock, random.Random(seed), costs.latency_s, costs.jitter_s)
        by_role = {role: costs.split(settings.size(role), settings.size("decode")) for role in ROLES}
        self.world = World(self.clock, self.network, by_role)
        self.nodes: dict[str, SimulatedNode] = {}
        self.controllers: dict[str, SimulatedController] = {}
        self.registry_up = True
        self._settings = settings
        self._restart_s = costs.restart_s
        self._configs = {
            role: settings.scheduler_config(role, on_gpu=on_gpu, default_blocks=AMPLE_BLOCKS) for role in ROLES
        } | dict(configs or {})
        self._num_blocks = dict(num_blocks or {})
        self._window, self._window_share = window, window_share
        self._make_engine = make_engine or (lambda each: BlankEngine(each.window, each.state_slots, costs.state_tokens))
        self._make_draft_model = make_draft_model
        self._request_timeout_s = request_timeout_s
        self._incarnations = count()
        self._records: dict[str, NodeRecord] = {}
        self._is_beating = False
        self.fleet = Fleet(self, costs.restart_s, why_sizes_bar_a_switch(*map(settings.size, ROLES)))
        for index in range(controllers):
            self._start_controller(f"controller-{index}")
        for role in ROLES:
            for _ in range(settings.count(role)):
                self.fleet.add(role, load_s=0)
        self.clock.run()
        self.clock.now = 0.0

    def submit(self, call: Call, controller: str = "controller-0") -> SimulatedController:
        target = self.controllers[controller]
        if not self._is_beating:
            self._start_beating()
        if target.alive:
            target.unread[call] = None
            target.post(partial(target.submit, call))
        else:
            call.on_end(RequestError("The controller is down.", status=503))
        return target

    def new_record(self, role: Role, index: int) -> NodeRecord:
        config = self._configs[role]
        return NodeRecord(
            role=role,
            index=index,
            incarnation=str(next(self._incarnations)),
            state="starting",
            address=f"{role}-{index}",
            pid=0,
            kernel="none",
            block_size=config.block_size,
            num_blocks=self._num_blocks.get(member_id(role, index), config.num_blocks),
            fingerprint=_FINGERPRINT,
        )

    def register(self, record: NodeRecord) -> None:
        self._records[record.id] = record
        self.publish()

    def unregister(self, node_id: str) -> None:
        self._records.pop(node_id, None)
        self._num_blocks.pop(node_id, None)
        self.publish()

    def start_node(self, record: NodeRecord, former: SimulatedNode | None = None) -> None:
        """With a `former` node, this is the same process in the other role."""
        config = replace(self._configs[record.role], num_blocks=record.num_blocks)
        if former:
            built = former.built_config
            former.core.switch(record.role, switched_config(built, config), record.incarnation)
            node = SimulatedNode(self.world, record, built, former.engine, former.draft_model, former.core)
        else:
            if self._window:
                config = config.with_window(self._window, self._window_share)
            node = SimulatedNode(self.world, record, config, self._make_engine(config), self._make_draft_model(config))
        self.nodes[record.id] = self.world.addresses[record.address] = node
        self.register(record)

    def crash(self, host: Host) -> None:
        """Kill a member. It comes back as a new incarnation."""
        if not host.alive:
            return
        host.alive = False
        self.network.drop_host(host)
        if isinstance(host, SimulatedNode):
            self.fleet.died(host)
        elif isinstance(host, SimulatedController):
            error = RequestError("The controller died.", status=503)
            for call in list(host.calls.values()):
                host.end(call, error)
            for call in host.unread:
                call.on_end(error)
            self.clock.after(self._restart_s, partial(self._start_controller, host.name))

    def publish(self, *, emptied: bool = False) -> None:
        """Show the controllers the list of nodes, as a watch does."""
        if self.registry_up:
            records = [] if emptied else list(self._records.values())
            for controller in self.controllers.values():
                controller.post(partial(self._show, controller, records))

    def _start_beating(self) -> None:
        self._is_beating = True
        self.clock.after(HEARTBEAT_S, self._beat)
        for controller in self.controllers.values():
            if not controller.frozen:  # The beats that were left out are no pause of its own.
                controller.core.silences.checked_s = self.clock.now

    def _beat(self) -> None:
        """Heartbeats, and the watch for them, are left out while the cluster is idle or deadlocked."""
        controllers = self.controllers.values()
        self._is_beating = self.clock.has_events and any(each.calls or each.frozen for each in controllers)
        if self._is_beating:
            self.clock.after(HEARTBEAT_S, self._beat)
            for controller in controllers:
                controller.post(controller.check_silence)
            for node in self.nodes.values():
                node.beat()

    def _show(self, controller: SimulatedController, records: list[NodeRecord]) -> None:
        controller.core.members_changed(records, self.clock.now)
        if records:
            controller.core.router.keep_only(self.fleet.claimed() | {record.id for record in records})

    def _start_controller(self, name: str) -> None:
        core = ControllerCore(
            f"{name}/{next(self._incarnations)}", self._settings, _FINGERPRINT, self._request_timeout_s
        )
        self.controllers[name] = SimulatedController(name, self.world, core)
        self.publish()
