"""What a client sees when its stream moves to another decode node, and how long an idle node takes to switch roles."""

import asyncio
import json
import time
from collections import defaultdict
from itertools import pairwise
from statistics import median
from typing import Any

import aiohttp

from baton.cluster import LOOPBACK, Network, call_admin
from baton.core import BatonError
from baton.v1 import admin_pb2
from benchmarks.cluster import Cluster, baton_up
from benchmarks.serving import random_prompt

_OUTPUT, _MOVED_AFTER = 160, 20
_CASES: list[tuple[int, str, dict[str, Any]]] = [
    (500, "plain", {}),
    (500, "a schema", {"structured_outputs": {"regex": "[a-z ]{3000}"}}),
    (500, "3 choices", {"n": 3}),
    (5000, "plain", {}),
]


class _Stream:
    def __init__(self) -> None:
        self.tokens: dict[int, list[int]] = defaultdict(list)
        self.times_s: list[float] = []  # Of the first choice's chunks.

    async def read(self, url: str, body: dict[str, Any]) -> None:
        async with aiohttp.request("POST", f"{url}/v1/completions", json=body) as reply:
            if reply.status != 200:
                raise BatonError(await reply.text())
            async for line in reply.content:
                for choice in json.loads(line[6:])["choices"] if line.startswith(b"data: {") else ():
                    self.tokens[choice["index"]] += choice["token_ids"]
                    if not choice["index"]:
                        self.times_s.append(time.perf_counter())


async def run(flags: list[str]) -> None:
    async with baton_up("--prefill=1", "--decode=2", "--no-enable-log-requests", *flags) as cluster:
        print(f"{'Context':>7} {'Request':>10} {'Longest gap':>12} {'Median gap':>11} {'Drain':>7} {'KV moved':>9}")
        for context, name, fields in _CASES:
            print(f"{context:7} {name:>10} {await _move(cluster, context, fields)}")
        print("Each had the same tokens as an undisturbed stream, and none was computed again.")
        node, times = "decode-1", []
        for _ in range(6):
            started_s = time.perf_counter()
            node = (await _admin(cluster, "Switch", id=node)).id
            times.append(f"{time.perf_counter() - started_s:.2f}")
            await asyncio.sleep(1)
        print(f"An idle node switched roles, and was in routing again, in {', '.join(times)} s")


async def _move(cluster: Cluster, context: int, fields: dict[str, Any]) -> str:
    """The moved stream comes first, so that the target has none of its prompt cached."""
    body = {"prompt": random_prompt(context), "max_tokens": _OUTPUT, "seed": 1, "ignore_eos": True} | fields
    body |= {"stream": True, "return_token_ids": True}
    moved, undisturbed = _Stream(), _Stream()
    reading = asyncio.create_task(moved.read(cluster.url, body))
    while len(moved.tokens[0]) < _MOVED_AFTER and not reading.done():  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    before = await cluster.nodes()
    if not (source := next((node.id for node in before if node.role == "decode" and node.running), None)):
        await reading
        raise BatonError("The stream ended before it could be moved.")
    started_s = time.perf_counter()
    await _admin(cluster, "Drain", id=source, move=True, wait=True)
    drain_s = time.perf_counter() - started_s
    await reading
    after = await cluster.nodes()
    await _admin(cluster, "Resume", id=source)
    await undisturbed.read(cluster.url, body)

    def gain(counter: str) -> int:
        return sum(getattr(new, counter) - getattr(old, counter) for old, new in zip(before, after, strict=True))

    if gain("sequences_moved_in") != len(moved.tokens) or gain("prompt_tokens_computed"):
        raise BatonError("The stream did not move, or its context was computed again.")
    if moved.tokens != undisturbed.tokens:
        raise BatonError("The moved stream differs from the undisturbed one.")
    gaps = [later - earlier for earlier, later in pairwise(moved.times_s) if later > started_s]
    return f"{max(gaps):10.3f} s {median(gaps):9.3f} s {drain_s:5.2f} s {gain('kv_bytes_received') / 1e6:6.0f} MB"


async def _admin(cluster: Cluster, method: str, **fields: Any) -> admin_pb2.NodeStatus:
    address, request = f"{LOOPBACK}:{cluster.admin_port}", admin_pb2.NodeRequest(**fields)
    node: admin_pb2.NodeStatus = await call_admin(Network(), address, method, request, waits=True)
    return node
