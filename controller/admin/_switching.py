"""Turns an operator's switch of one node into its host's new counts. Pure code."""

from collections.abc import Collection

import msgspec

from baton.core import BatonError, other_role
from baton.protocol import HostRecord, NodeRecord


def with_switch(
    node: NodeRecord, host_id: str | None, neighbours: Collection[NodeRecord], now: float, hosts: list[HostRecord]
) -> list[HostRecord]:
    """Raise BatonError with the reason for a refusal. `neighbours` are the nodes of its host, itself included."""
    if (host := next((each for each in hosts if each.id == host_id), None)) is None:
        raise BatonError("its host has no record in etcd. Try again shortly")
    if node.incarnation in host.switching:
        return hosts
    if refusal := host.why_none_switches(node.role):
        raise BatonError(refusal)
    if node.role == "decode" and sum(each.decode for each in hosts) <= 1:
        raise BatonError("it is the last decode node. First switch a prefill node, or add one with `baton admin scale`")
    staying = [each for each in neighbours if each.role == node.role and each.incarnation not in host.switching]
    if len(staying) > host.count(node.role):
        raise BatonError(f"its host is still giving up {node.role} nodes. Try again once that has ended")
    other = other_role(node.role)
    pending = [each.incarnation for each in neighbours if each.incarnation in host.switching]
    changed = msgspec.structs.replace(
        host,
        **{node.role: host.count(node.role) - 1, other: host.count(other) + 1},
        switching=(*pending, node.incarnation),
        scaled_at_s=now,
    )
    return [changed if each is host else each for each in hosts]
