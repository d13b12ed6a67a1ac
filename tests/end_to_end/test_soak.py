"""Twenty minutes of load on two real hosts, while one thing at a time fails or changes, and some clients misbehave."""

import asyncio
import contextlib
import itertools
import os
import random
import time
from collections import Counter, defaultdict
from functools import partial

import aiohttp
import psutil
import pytest

from baton.cluster import Network
from baton.core import BatonError
from tests.client import until
from tests.end_to_end.soak_faults import READY, Host, hurt, misbehave
from tests.rig import prompt

DURATION_S = float(os.environ.get("SOAK_SECONDS", 1200))
WARM_UP_S = 40  # For each process: a replacement warms up anew.
CLIENTS = 8
TOKEN = "soak"
REQUESTS = [
    {
        "prompt": prompt(64, name % 5) + prompt(1 + 37 * name % 400, 100 + name),
        "max_tokens": 20 + 53 * name % 300,
        "temperature": name % 2,
        "seed": name,
    }
    for name in range(80)
]
FAULTS = [
    *itertools.product(["kill", "freeze"], ["prefill", "decode", "raylet"]),
    ("kill", "sh"),  # Which stands in for an agent of the raylet's.
    ("freeze", "gcs_server"),
    ("kill", "controller"),
    ("stop", "controller"),
    ("block", "log"),
    ("move", "decode"),
    *itertools.product(["switch"], ["prefill", "decode"]),
    *itertools.product(["scale"], ["up", "across"]),
]


async def keep_asking(hosts, expected, rng, deadline, counts):
    while time.monotonic() < deadline:
        host, index, started_s = rng.choice(hosts), rng.randrange(len(REQUESTS)), time.monotonic()
        send = host.streamed if rng.random() < 0.7 else host.complete
        request = asyncio.create_task(send(**REQUESTS[index], ignore_eos=True))
        if rng.random() < 0.15:
            await asyncio.wait([request], timeout=rng.uniform(0, 0.3))
            if request.cancel():
                counts["cancelled"] += 1
                continue
        try:
            (choice,) = (await request)["choices"]
        except aiohttp.ClientError as error:
            if not host.excuses(started_s):
                raise
            counts["refused by a lost host" if isinstance(error, aiohttp.ClientConnectorError) else "broken"] += 1
            continue
        assert choice["token_ids"] == expected[index]
        counts["served"] += 1


async def keep_misbehaving(hosts, how, rng, deadline, counts):
    async with asyncio.TaskGroup() as group:
        while time.monotonic() < deadline - 60:
            group.create_task(misbehave(rng.choice(hosts), how))
            counts[how] += 1
            await asyncio.sleep(rng.uniform(0, 20 if how == "abandoned list" else 4))


async def keep_hurting(hosts, rng, deadline, counts):
    faults = [(host, *fault) for host in hosts for fault in FAULTS]
    faults += [(hosts[0], "kill", "etcd"), (hosts[0], "freeze", "etcd")]
    await asyncio.sleep(WARM_UP_S)
    for host, how, target in itertools.cycle(rng.sample(faults, len(faults))):
        if time.monotonic() > deadline - WARM_UP_S:
            return
        print(f"{time.strftime('%X')} {how} {target} on host {hosts.index(host)}", flush=True)
        await hurt(host, how, target, rng)
        counts[f"{how} {target}"] += 1
        for each in hosts:
            await until(partial(each.sees_ready, 4), "all four nodes to be ready")
        await asyncio.sleep(rng.uniform(10, 20))


async def keep_weighing(host, deadline, sizes, names):
    """Note the resident memory of each process that has warmed up."""
    first_seen, loaded, nodes = {}, set(), {}
    while time.monotonic() < deadline:
        with contextlib.suppress(BatonError):
            nodes = {node["pid"]: node["state"] for node in (await host.nodes()).values()}
        starts = host.output.count(READY)  # A command that starts afresh keeps its process.
        for process in psutil.Process(host.process.pid), *host.descendants():
            with contextlib.suppress(psutil.NoSuchProcess):
                key = process, starts
                if process.pid in nodes and key not in loaded:  # A node warms up from when it is first ready.
                    first_seen.pop(key, None)
                    sizes.pop(key, None)
                    loaded |= {key} if nodes[process.pid] == "ready" else set()
                age_s = time.monotonic() - first_seen.setdefault(key, time.monotonic())
                names[key] = process.name()
                if age_s > WARM_UP_S and (memory := process.memory_info()).rss:
                    sizes[key].append((memory.rss, memory.shared))
        await asyncio.sleep(2)


@pytest.mark.soak
async def test_no_request_is_lost_or_changed_and_no_process_grows(tiny_model):
    flags = "--local-prefill never --num-blocks 128 --prefill-chunk-size 128 --node-address 127.0.0.1"
    variables = {"BATON_CLUSTER_TOKEN": TOKEN}
    counts, sizes, names = Counter(), defaultdict(list), {}
    with contextlib.ExitStack() as running:
        head = running.enter_context(Host(tiny_model, *flags.split(), verb="head", variables=variables))
        joining = head.admin_address, "--prefill", 1, "--decode", 1, "--controllers", 1
        hosts = [head, running.enter_context(Host(*joining, verb="join", variables=variables))]
        for host in hosts:
            host.network = Network(token=TOKEN)
        expected = [await head.tokens(**request) for request in REQUESTS]
        deadline = time.monotonic() + DURATION_S
        async with asyncio.TaskGroup() as group:
            for seed in range(CLIENTS):
                group.create_task(keep_asking(hosts, expected, random.Random(seed), deadline, counts))
            for how in "idle connection", "stalled upload", "abandoned list":
                group.create_task(keep_misbehaving(hosts, how, random.Random(how), deadline, counts))
            for host in hosts:
                group.create_task(keep_weighing(host, deadline, sizes, names))
            group.create_task(keep_hurting(hosts, random.Random(0), deadline, counts))
        await head.until_idle()
    growth = {key: max(values)[0] / values[0][0] - 1 for key, values in sizes.items()}
    print(dict(counts))
    for key in sorted(growth, key=growth.get, reverse=True)[:8]:
        (size, mapped), seconds = sizes[key][0], 2 * len(sizes[key])
        in_files = (max(sizes[key])[1] - mapped) / size
        print(names[key], f"{size >> 20} MiB, grew {growth[key]:.1%} over {seconds} s, {in_files:.1%} in mapped files")
    assert counts["served"] > counts["cancelled"] > 0
    assert max(growth.values()) <= 0.10
    assert [host.survivors() for host in hosts] == [[], []]
