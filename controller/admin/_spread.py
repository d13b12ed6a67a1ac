"""Divides wanted node counts among the hosts, moving as few nodes as it can. Pure code."""

import msgspec

from baton.core import ROLES, BatonError, Role, other_role
from baton.protocol import HostRecord


def spread(hosts: list[HostRecord], wanted: dict[Role, int]) -> list[HostRecord]:
    """Where one role gains and the other loses, both happen on one host, which then switches a node.

    Any other node leaves the host that is most crowded, and joins the one that would be least so.
    """
    counts = {host: {role: host.count(role) for role in ROLES} for host in hosts}
    change = {role: count - sum(host.count(role) for host in hosts) for role, count in wanted.items()}

    def slots(host: HostRecord, further: Role | None = None) -> int:
        return sum((count + (role == further)) * host.width(role) for role, count in counts[host].items())

    total = sum(host.count(role) for host in hosts for role in ROLES) + sum(change.values())
    for role, other in zip(change, map(other_role, change), strict=True):
        able = [host for host in hosts if not host.why_none_switches(role)]
        while change[role] < 0 < change.get(other, 0) and (holders := [host for host in able if counts[host][role]]):
            own = counts[max(holders, key=lambda host: counts[host][role])]
            own[role], own[other] = own[role] - 1, own[other] + 1
            change[role], change[other] = change[role] + 1, change[other] - 1
    for role in change:
        for _ in range(-change[role]):
            holders = [host for host in hosts if counts[host][role]]
            counts[max(holders, key=lambda host: slots(host) / host.devices)][role] -= 1
    # Wide nodes first, or narrow ones could leave a gap on every host.
    for role in sorted(change, key=lambda role: -max((host.width(role) for host in hosts), default=0)):
        for _ in range(change[role]):
            if not any(host.width(role) for host in hosts):
                raise BatonError(
                    f"No host can run a {role} node. Each started with no nodes, or has too few GPUs or too little "
                    "memory for one, or has a --tensor-parallel-size for that role that does not split the model. "
                    f"Add a host with `baton join --{role} 1`."
                )
            if not (roomy := [host for host in hosts if host.width(role) and slots(host, role) <= host.max_nodes]):
                room = sum(sum(each.values()) for each in counts.values())
                raise BatonError(
                    f"The hosts' memory holds {room} nodes, not {total}: there is no room for another {role} node. "
                    "Add a host with `baton join`."
                )
            # Between equals, a role stays with the hosts that were given it.
            counts[min(roomy, key=lambda host: (slots(host, role) / host.devices, -host.count(role)))][role] += 1
    return [msgspec.structs.replace(host, **counts[host]) for host in hosts]
