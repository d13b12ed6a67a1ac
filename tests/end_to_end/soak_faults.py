"""What the soak does to its two hosts, one thing at a time, and what its clients do wrong all along."""

import asyncio
import contextlib
import json
import math
import os
import signal
import time
from collections import Counter
from functools import partial

import psutil

from baton.core import BatonError
from tests.client import until
from tests.rig import prompt
from tests.up import BATON, Up

READY = " is ready"
# A host's output goes through a `cat`, which can be stopped.
_PIPED = "bash", "-c", 'exec "$@" > >(trap "" INT; exec cat) 2>&1', "bash", BATON


class Host(Up):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, ready=READY, command=_PIPED, **options)
        self._dead_from_s = self._dead_until_s = -math.inf

    def excuses(self, started_s):
        """Whether a request that has just failed was open, or was sent, while its controller was lost."""
        return self._dead_from_s <= time.monotonic() and started_s <= self._dead_until_s

    @contextlib.contextmanager
    def losing_its_controller(self):
        self._dead_from_s, self._dead_until_s = time.monotonic(), math.inf
        yield
        self._dead_until_s = time.monotonic()

    async def own_node(self, role):
        pid = (await self.member(role)).pid
        return next(name for name, node in (await self.nodes()).items() if node["pid"] == pid)

    async def member(self, kind):
        status, own = await self.admin("Status"), {each.pid for each in self.descendants()}
        members = [*status["nodes"], *status["controllers"]]
        return psutil.Process(
            next(each["pid"] for each in members if each["id"].startswith(kind) and each["pid"] in own)
        )

    async def has_shape(self, counts):
        roles = Counter(node["role"] if node["state"] == "ready" else "" for node in (await self.nodes()).values())
        return roles == counts

    async def sees_ready(self, count):
        with contextlib.suppress(BatonError):
            nodes = (await self.nodes()).values()
            return sum(node["state"] == "ready" and psutil.pid_exists(node["pid"]) for node in nodes) == count


async def _freeze(process, rng):
    process.suspend()
    await asyncio.sleep(rng.choice([4, 14, 30]))
    with contextlib.suppress(psutil.NoSuchProcess):  # It may have been replaced.
        process.resume()


async def _kill(process):
    process.kill()
    await until(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)


async def hurt(host, how, target, rng):
    match how, target:
        case "kill", "prefill" | "decode":
            await _kill(await host.member(target))
        case "freeze", "prefill" | "decode":
            await _freeze(await host.member(target), rng)
        case "kill", "controller":
            process = await host.member(target)
            with host.losing_its_controller():
                await _kill(process)
        case "stop", "controller":
            (process := await host.member(target)).send_signal(signal.SIGTERM)
            await until(lambda: not process.is_running())
        case "kill", "etcd":
            await _kill(host.find(target))
        case "kill", _:
            starts = host.output.count(READY)
            with host.losing_its_controller():
                host.find(target).kill()
                await asyncio.to_thread(host.wait_for, READY, starts + 1)
        case "freeze", _:
            await _freeze(host.find(target), rng)
        case "block", "log":
            await _replace_a_node_while_the_log_is_blocked(host)
        case "move", "decode":
            await _move_streams_off(host, await host.own_node(target))
        case "switch", _:
            switched = await host.admin("Switch", id=await host.own_node(target))
            await asyncio.sleep(rng.uniform(0, 8))
            await host.admin("Switch", id=switched["id"])
        case "scale", _:
            await _scale_and_back(host, target, rng)


async def _move_streams_off(host, name):
    """Again and again, until some stream has been caught running."""
    before = (await host.nodes())[name]["sequences_moved_out"]

    async def has_moved_one():
        await host.node_where(name, lambda node: node["running"])
        drained = await host.admin("Drain", id=name, move=True, wait=True)
        await host.admin("Resume", id=name)
        return drained["sequences_moved_out"] > before

    await until(has_moved_one, "a sequence to move")


async def _scale_and_back(host, how, rng):
    """Each host ends with a node of each role, which the other faults count on."""
    counts = {"up": {"prefill": 2, "decode": 3}, "across": {"prefill": 1, "decode": 3}}[how]
    for wanted in counts, {"prefill": 2, "decode": 2}:
        await host.admin("Scale", **wanted)
        await until(partial(host.has_shape, wanted), f"the nodes to be {wanted}")
        await asyncio.sleep(rng.uniform(0, 8))


async def _replace_a_node_while_the_log_is_blocked(host):
    (reader := host.find("cat")).suspend()
    pipe = os.open(f"/proc/{reader.pid}/fd/0", os.O_WRONLY | os.O_NONBLOCK)
    try:
        with contextlib.suppress(BlockingIOError):
            while os.write(pipe, b"\n"):
                pass
        await _kill(await host.member("decode"))
        await until(lambda: host.sees_ready(4), "a node to be replaced")
    finally:
        os.close(pipe)
        reader.resume()


async def misbehave(host, how):
    """Return once the connection has ended. One that the controller never closes would outlast the time-out."""
    abandoned = json.dumps({"prompt": [prompt(200, name) for name in range(60)], "max_tokens": 200}).encode()
    head = (
        b"POST /v1/completions HTTP/1.1\r\nHost: soak\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
    )
    sent = {
        "idle connection": b"",
        "stalled upload": head % (1 << 20) + b" " * (200 << 10),
        "abandoned list": head % len(abandoned) + abandoned,
    }
    with contextlib.suppress(ConnectionError):
        reader, writer = await asyncio.open_connection("127.0.0.1", host.port)
        with contextlib.closing(writer):
            writer.write(sent[how])
            async with asyncio.timeout(150):
                await (asyncio.sleep(0.5) if how == "abandoned list" else reader.read())
