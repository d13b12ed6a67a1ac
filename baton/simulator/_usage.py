"""How hard each simulated node was worked."""

from typing import NamedTuple

from baton.simulator._cluster import AMPLE_BLOCKS, SimulatedCluster


class Usage(NamedTuple):
    """Since the node last started."""

    id: str
    busy_s: float
    link_busy_s: float
    peak_kv_tokens: int  # Held by sequences, which leaves out what is only cached.
    pool_tokens: int | None  # None is unlimited.
    preemptions: int


def usage(cluster: SimulatedCluster) -> list[Usage]:
    """An id that has left the cluster is there too, as its last holder."""
    found = []
    for name, node in ({node.name: node for node in cluster.fleet.departed} | cluster.nodes).items():
        pool = node.record.capacity if node.record.num_blocks < AMPLE_BLOCKS else None
        peak = node.peak_blocks * node.record.block_size
        found.append(Usage(name, node.busy_s, node.link.busy_s, peak, pool, node.last_report.preemptions))
    return found
