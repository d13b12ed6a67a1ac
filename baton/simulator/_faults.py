"""The ways in which a simulated cluster can be hurt, each of which heals by itself, and reshaped."""

import contextlib
import random
from functools import partial

from baton.core import ROLES, AttemptId, BatonError
from baton.simulator._cluster import SimulatedCluster
from baton.simulator._network import Host
from baton.simulator._node import SimulatedNode

HARMS = ("crash", "freeze", "partition", "reset", "drain", "etcd", "controller", "pause")
RESHAPES = ("move", "switch", "scale")
KINDS = (*HARMS, *RESHAPES)

_LONGEST_S = 25.0
_REPLACE_FROZEN_S = 20.0
_DRAIN_POLL_S = 0.2


def inject(cluster: SimulatedCluster, kind: str, rng: random.Random) -> str:
    """Start a fault of one of KINDS now, and say what it is."""
    node = rng.choice(list(cluster.nodes.values()))
    controller = rng.choice(list(cluster.controllers.values()))
    duration_s = _LONGEST_S * rng.random() ** 2
    match kind:
        case "crash":
            cluster.crash(node)
            return f"{node.name} crashes"
        case "controller":
            cluster.crash(controller)
            return f"{controller.name} crashes"
        case "freeze":
            freeze(cluster, node, duration_s)
            return f"{node.name} freezes for {duration_s:.1f} s"
        case "pause":
            freeze(cluster, controller, duration_s)
            return f"{controller.name} freezes for {duration_s:.1f} s"
        case "partition":
            others: list[Host] = [each for each in cluster.nodes.values() if _may_send_kv(each, node)]
            other = rng.choice([controller, *others])
            cluster.network.silence({node.name, other.name}, duration_s)
            return f"{node.name} and {other.name} are cut apart for {duration_s:.1f} s"
        case "reset":
            ends = [end for end in cluster.network.open_ends if isinstance(end.label, AttemptId)]
            for end in rng.sample(ends, min(2, len(ends))):
                cluster.network.reset(end)
            return "transfer streams are reset"
        case "drain":
            node.post(partial(node.core.drain, moves=True))
            _leave_when_drained(cluster, node, cluster.clock.now + duration_s)
            return f"{node.name} drains, for up to {duration_s:.1f} s"
        case "etcd":
            cluster.registry_up = False
            cluster.clock.after(duration_s, partial(_bring_back_empty, cluster))
            return f"etcd is away for {duration_s:.1f} s, and comes back empty"
        case "move":
            node.post(partial(node.core.drain, moves=True))
            node.after(duration_s, partial(_resume, cluster, node))
            return f"{node.name} moves its sequences away, and is resumed after {duration_s:.1f} s"
        case "switch" | "scale":
            return _reshape(cluster, node, kind, duration_s)
    raise ValueError(f"unknown fault {kind!r}")


def freeze(cluster: SimulatedCluster, host: Host, duration_s: float) -> None:
    host.freeze()
    cluster.network.silence({host.name}, min(duration_s, _REPLACE_FROZEN_S))
    if duration_s < _REPLACE_FROZEN_S:
        cluster.clock.after(duration_s, host.thaw)
    else:
        cluster.clock.after(_REPLACE_FROZEN_S, partial(cluster.crash, host))


def _may_send_kv(one: SimulatedNode, other: SimulatedNode) -> bool:
    return one is not other and "decode" in (one.record.role, other.record.role)


def _resume(cluster: SimulatedCluster, node: SimulatedNode) -> None:
    if node.name in cluster.fleet.staying(node.record.role):
        node.core.resume()


def _reshape(cluster: SimulatedCluster, node: SimulatedNode, kind: str, duration_s: float) -> str:
    """Any request that fitted before still fits. So a node that cannot be spared gets company instead."""
    fleet, role, capacity = cluster.fleet, node.record.role, node.record.capacity
    pools = {
        each: [
            cluster.nodes[name].record.capacity
            for name in fleet.staying(each)
            if name in cluster.nodes and name != node.name
        ]
        for each in ROLES
    }
    is_spare = max(pools[role], default=0) >= capacity or (
        role == "prefill" and not pools[role] and len(fleet.staying(role)) == 1
    )
    if cluster.registry_up and is_spare:
        with contextlib.suppress(BatonError):
            if kind == "scale":
                fleet.remove(node.name)
                return f"{node.name} is removed"
            if role == "prefill" or pools["prefill"] or capacity >= cluster.new_record("prefill", 0).capacity:
                return f"{node.name} switches, and becomes {fleet.switch(node.name)}"
    return f"{fleet.add(role, duration_s / 10)} is added"


def _leave_when_drained(cluster: SimulatedCluster, node: SimulatedNode, deadline_s: float) -> None:
    def look() -> None:
        if node.alive and node.core.attempts and cluster.clock.now < deadline_s:
            cluster.clock.after(_DRAIN_POLL_S, look)
        else:
            cluster.crash(node)

    cluster.clock.after(_DRAIN_POLL_S, look)


def _bring_back_empty(cluster: SimulatedCluster) -> None:
    cluster.registry_up = True
    cluster.publish(emptied=True)
    cluster.clock.after(0.5, cluster.publish)
