"""What a cluster costs besides its work: the time to start, idle processor time, memory, and a node's restart."""

import asyncio
import os
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from baton.core import BatonError
from baton.launch.specs import find_folder
from baton.models import ModelSpec
from baton.stress.client import connect
from benchmarks.cluster import Cluster, baton_up
from benchmarks.serving import checked, listed, random_prompt

_SETTLE_S, _IDLE_S = 5, 20
_RESTART_TIMEOUT_S = 300


async def run(rounds: int, flags: Sequence[str]) -> None:
    figures = defaultdict(list)
    for _ in range(rounds):
        async with baton_up(*flags) as cluster, connect(cluster.url) as client:
            figures["Ready after, s"].append(cluster.ready_s)
            figures["Processor time until then, s"].append(cluster.processor_s())
            # This touches all the weights, and too little of the KV pools to matter.
            checked([await client.stream(random_prompt(64), 8)])
            await asyncio.sleep(_SETTLE_S)
            before_s = cluster.processor_s()
            await asyncio.sleep(_IDLE_S)
            figures["Idle, % of a core"].append(100 * (cluster.processor_s() - before_s) / _IDLE_S)
            weight_bytes = 2 * ModelSpec.read(find_folder(client.model)).parameter_count
            figures["Memory beyond one 16-bit copy of the weights, GiB"].append(
                (cluster.memory() - weight_bytes) / 2**30
            )
            figures["A killed decode node is ready after, s"].append(await _restart_s(cluster))
    for name, values in figures.items():
        print(f"{name}: {median(values):.2f} (runs: {listed(values, 2)})")


async def _restart_s(cluster: Cluster) -> float:
    killed = next(node for node in await cluster.nodes() if node.role == "decode")
    os.kill(killed.pid, signal.SIGKILL)
    killed_s = time.perf_counter()
    while (waited_s := time.perf_counter() - killed_s) < _RESTART_TIMEOUT_S:
        if any(
            each.id == killed.id and each.pid != killed.pid and each.state == "ready" for each in await cluster.nodes()
        ):
            return waited_s
        await asyncio.sleep(0.1)
    raise BatonError(f"{killed.id} did not come back.")
