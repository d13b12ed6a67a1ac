"""Two fixed workloads, against Baton and any other servers in turn."""

import asyncio
import contextlib
import random
from collections import defaultdict
from collections.abc import Sequence
from statistics import mean, median

from baton.core._errors import BatonError
from baton.stress._bench._cluster import baton_up
from baton.stress._client import Client, connect
from baton.stress._figures import Timing, summarise


def random_prompt(length: int) -> list[int]:
    """Ids that every common vocabulary has. They are new each time, so that no cache helps."""
    return random.choices(range(1000, 30000), k=length)


def checked(timings: list[Timing]) -> list[Timing]:
    if error := next((timing.error for timing in timings if timing.error), None):
        raise BatonError(f"A request failed: {error}")
    return timings


async def batch(client: Client) -> dict[str, float]:
    """32 requests of 512 tokens in and 64 out, 16 at a time."""
    slots = asyncio.Semaphore(16)

    async def one() -> Timing:
        async with slots:
            return await client.stream(random_prompt(512), 64)

    result = summarise(checked(await asyncio.gather(*(one() for _ in range(32)))), {})
    # Not the count of chunks, since some servers put several tokens in one.
    return {"output tokens/s": 32 * 64 / result["duration"], "median TTFT, ms": result["median_ttft_ms"]}


async def stall(client: Client) -> dict[str, float]:
    """Four streams run while three prompts of 2,000 tokens are served, one after another."""
    done = False

    async def keep_streaming(started: asyncio.Event) -> Timing:
        def on_text(_: str) -> bool:
            started.set()
            return done

        try:
            return await client.stream(random_prompt(32), 4000, on_text)
        finally:
            started.set()

    starts = [asyncio.Event() for _ in range(4)]
    streams = [asyncio.create_task(keep_streaming(started)) for started in starts]
    for started in starts:
        await started.wait()
    long_ones = checked([await client.stream(random_prompt(2000), 2) for _ in range(3)])
    if any(stream.done() for stream in streams):
        raise BatonError("A stream ended before the long prompts did.")
    done = True
    timings = checked(await asyncio.gather(*streams))
    return {
        "p99 gap, ms": summarise(timings, {})["p99_itl_ms"],
        "longest gap, ms": max(gap for timing in timings for gap in timing.latencies_ms()["itl"]),
        "long TTFT, ms": mean(timing.latencies_ms()["ttft"][0] for timing in long_ones),
    }


async def run(peers: Sequence[str], rounds: int, flags: Sequence[str]) -> None:
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    async with contextlib.AsyncExitStack() as stack:
        others = {url: await stack.enter_async_context(connect(url)) for url in peers}
        cluster = await stack.enter_async_context(baton_up(*flags))
        clients = {"Baton": await stack.enter_async_context(connect(cluster.url))} | others
        for client in clients.values():
            checked([await client.stream(random_prompt(64), 8)])
        for workload in [batch, stall] * rounds:
            for server, client in clients.items():
                for name, value in (await workload(client)).items():
                    figures[f"{workload.__name__}: {name}"][server].append(value)
        print(f"Baton was ready in {cluster.ready_s:.1f} s, on the {(await cluster.nodes())[0].kernel} kernel")
        print(
            f"After the workloads it holds {await cluster.memory_besides_pools() / 2**30:.2f} GiB besides its KV pools"
        )
    for name, by_server in figures.items():
        print(name)
        for server, values in by_server.items():
            ratio = (
                "" if server == "Baton" else f", Baton has {median(by_server['Baton']) / median(values):.2f} times that"
            )
            print(f"  {server}: {median(values):.1f} (runs: {', '.join(f'{each:.1f}' for each in values)}){ratio}")
