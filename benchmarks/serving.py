"""Three fixed workloads, against Baton, any other servers in turn, and this machine's limit."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from statistics import mean, median

from baton.core import BatonError
from baton.launch.specs import find_folder
from baton.models import ModelSpec
from baton.stress import Timing, summarise
from baton.stress.client import WORDS, Client, connect
from benchmarks.cluster import baton_up
from benchmarks.limit import Limit

_BATCH_IN, _BATCH_OUT = 512, 64
_SOLO_IN, _SOLO_OUT = 1000, 128
_COUNT, _COUNT_TOKENS = "\n11, 12, 13, 14, 15,", 20


def random_prompt(length: int) -> list[int]:
    """Ids that every common vocabulary has. They are new each time, so that no cache helps."""
    return random.choices(range(1000, 30000), k=length)


def random_words(length: int) -> str:
    """As many of SmolLM2's tokens, for servers that take no ids.

    It ends by starting to count, so that a model goes on even where the server does not know `ignore_eos`.
    """
    return " ".join(random.choices(WORDS, k=length - _COUNT_TOKENS)) + _COUNT


def listed(values: Sequence[float], digits: int = 1) -> str:
    return ", ".join(f"{each:.{digits}f}" for each in values)


def checked(timings: list[Timing]) -> list[Timing]:
    if error := next((timing.error for timing in timings if timing.error), None):
        raise BatonError(f"A request failed: {error}")
    return timings


async def batch(*clients: Client) -> dict[str, float]:
    """32 requests of 512 tokens in and 64 out, 16 at a time. The clients take turns."""
    slots = asyncio.Semaphore(16)

    async def one(client: Client) -> Timing:
        async with slots:
            return await client.stream(random_words(_BATCH_IN), _BATCH_OUT)

    result = summarise(checked(await asyncio.gather(*(one(clients[index % len(clients)]) for index in range(32)))), {})
    # Not the count of chunks, since some servers put several tokens in one.
    return {"output tokens/s": 32 * _BATCH_OUT / result["duration"], "median TTFT, ms": result["median_ttft_ms"]}


async def stall(client: Client) -> dict[str, float]:
    """Four streams run while three prompts of 2,000 tokens are served, one after another."""
    done = False

    async def keep_streaming(started: asyncio.Event) -> Timing:
        def on_text(_: str) -> bool:
            started.set()
            return done

        try:
            return await client.stream(random_words(32), 4000, on_text)
        finally:
            started.set()

    starts = [asyncio.Event() for _ in range(4)]
    streams = [asyncio.create_task(keep_streaming(started)) for started in starts]
    for started in starts:
        await started.wait()
    long_ones = checked([await client.stream(random_words(2000), 2) for _ in range(3)])
    if any(stream.done() for stream in streams):
        raise BatonError("A stream ended before the long prompts did.")
    done = True
    timings = checked(await asyncio.gather(*streams))
    long_ms = [timing.latencies_ms() for timing in long_ones]
    return {
        "p99 gap, ms": summarise(timings, {})["p99_itl_ms"],
        "longest gap, ms": max(gap for timing in timings for gap in timing.latencies_ms()["itl"]),
        "long TTFT, ms": mean(each["ttft"][0] for each in long_ms),
        "long prompts' second token, ms": mean(sum(each["itl"]) for each in long_ms),
    }


async def solo(client: Client) -> dict[str, float]:
    """One user: three requests of 1,000 tokens in and 128 out, one after another."""
    timings = checked([await client.stream(random_words(_SOLO_IN), _SOLO_OUT) for _ in range(3)])
    result = summarise(timings, {})
    return {"tokens/s": 1000 / result["median_tpot_ms"], "TTFT, ms": result["median_ttft_ms"]}


WORKLOADS: dict[str, Callable[[Client], Awaitable[dict[str, float]]]] = {
    each.__name__: each for each in (batch, stall, solo)
}


async def run(peers: Sequence[str], rounds: int, flags: Sequence[str], workloads: Sequence[str]) -> None:
    figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    async def measure(server: str, url: str, names: Sequence[str] = workloads) -> str:
        """Return the model's name."""
        async with connect(url) as client:
            checked([await client.stream(random_words(64), 8)])
            for workload in names:
                for name, value in (await WORKLOADS[workload](client)).items():
                    figures[f"{workload}: {name}"][server].append(value)
            return client.model

    for _ in range(rounds):
        # Baton is down in the others' turns, since even idle it would take a little of their cores.
        async with baton_up(*flags) as cluster:
            spec = ModelSpec.read(find_folder(await measure("Baton", cluster.url)))
            kernel = (await cluster.nodes())[0].kernel
        limit = Limit.measure()
        if "batch" in workloads:
            figures["batch: output tokens/s"]["The limit"].append(limit.output_rate(spec, _BATCH_IN, _BATCH_OUT))
        if "solo" in workloads:
            figures["solo: tokens/s"]["The limit"].append(limit.stream_rate(spec, _SOLO_IN + _SOLO_OUT // 2))
            async with baton_up(*flags, "--prefill=0", "--decode=1") as cluster:
                await measure("One node on all the cores", cluster.url, ["solo"])
        for url in peers:
            await measure(url, url)
        rates = f"{limit.operations_per_s / 1e9:.0f} GFLOP/s and {limit.read_bytes_per_s / 1e9:.1f} GB/s"
        print(f"Baton ran on {kernel}, and the machine reached {rates}")
    for name, by_server in figures.items():
        print(name)
        ours = median(by_server["Baton"])
        for server, values in by_server.items():
            ratio = f", Baton has {ours / median(values):.2f} times that" if server != "Baton" and all(values) else ""
            print(f"  {server}: {median(values):.1f} (runs: {listed(values)}){ratio}")
