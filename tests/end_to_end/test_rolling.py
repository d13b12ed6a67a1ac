"""Rolling changes under load: by `baton launch --watch` over real ssh, and by hand."""

import asyncio
import contextlib
import json
import os
import shutil
from collections import Counter
from itertools import count

import aiohttp
import pytest

from baton.cluster import Network, free_ports
from baton.launch.etcd._server import find_etcd
from baton.launch.ssh import CHANGING, READY
from tests.checkpoints import reference_greedy, tiny_checkpoint
from tests.client import Api, until
from tests.namespaces import Hosts, own_network
from tests.rig import prompt
from tests.tokenizer import VOCAB_SIZE, save_tokenizer
from tests.up import BATON, Command, Up

pytestmark = pytest.mark.slow

PROMPT, LENGTH = prompt(40), 24


class Load:
    """Clients behind a load balancer that probes /ready. They never retry, and every answer must be one model's."""

    def __init__(self, apis, models):
        self.served, self.failures = Counter(), []
        self._apis, self._ready = apis, []
        self._models = {tuple(reference_greedy(folder, PROMPT, LENGTH)): name for name, folder in models.items()}
        assert len(self._models) == len(models)

    async def __aenter__(self):
        self._tasks = [asyncio.create_task(self._probe(api)) for api in self._apis]
        await until(lambda: self._ready)
        self._tasks += [asyncio.create_task(self._ask(first)) for first in range(2)]
        return self

    async def __aexit__(self, *_):
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        print(self.served)
        assert self.failures == []

    async def sees(self, *wanted):
        """Wait until each pair of a controller's index and a model has answered again."""
        before = self.served.copy()
        await until(lambda: self.failures or all(self.served[each] > before[each] for each in wanted), wanted)
        assert self.failures == []

    async def _probe(self, api):
        while True:
            status = None
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                status, _ = await asyncio.wait_for(api.call("GET", "/ready"), 5)
            self._ready = [each for each in self._ready if each is not api] + [api] * (status == 200)
            await asyncio.sleep(0.5)

    async def _ask(self, first):
        for number in count(first):
            try:
                api = self._ready[number % len(self._ready)]
                reply = await api.streamed(PROMPT, LENGTH, ignore_eos=True, model="tiny")
                self.served[self._apis.index(api), self._models[tuple(reply["choices"][0]["token_ids"])]] += 1
            except Exception as error:
                self.failures.append(repr(error))
            await asyncio.sleep(0.2)


@pytest.fixture
def models(tiny_model, tmp_path):
    """They differ in nothing but their weights."""
    return {"old": tiny_model, "new": save_tokenizer(tiny_checkpoint(tmp_path / "new", seed=1, vocab_size=VOCAB_SIZE))}


@pytest.fixture
def hosts(tmp_path):
    find_etcd()
    with own_network(), Hosts(tmp_path, 3) as running:
        yield running


async def logs(command, text, times=1):
    await asyncio.to_thread(command.wait_for, text, times)


@pytest.mark.parametrize("rolls", [1, pytest.param(2, marks=pytest.mark.soak)])
async def test_three_hosts_roll_to_another_model_and_then_a_setting_and_no_request_fails(
    hosts, models, tmp_path, rolls
):
    head, second, third = hosts.addresses
    entries = {head: {"prefill": 1}, second: {"decode": 1, "controllers": 1}, third: {"decode": 1}}
    settings = {"host": "0.0.0.0", "dtype": "float32", "local-prefill": "never", "num-blocks": 256}
    settings |= {"served-model-name": "tiny", "enable-log-requests": False}

    def write(model, **changes):
        content = {
            "version": 1,
            "model": model,
            "ssh": {"key": hosts.key, "command": BATON},
            "settings": settings | changes,
            "hosts": [{"address": address} | entry for address, entry in entries.items()],
        }
        (tmp_path / "hosts.yaml").write_text(json.dumps(content, default=str))

    apis = [Api(8000, 8001), Api(8000, 8001)]
    for api, address in zip(apis, (head, second), strict=True):
        api.url = f"http://{address}:8000"
    write(models["old"])
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "XDG_CONFIG_HOME": str(tmp_path)}
    with Command("launch", "--watch", tmp_path / "hosts.yaml", ready="Baton is ready", variables=variables) as launched:
        async with Load(apis, models) as load:
            await load.sees((0, "old"), (1, "old"))
            write(tmp_path / "nowhere")
            await logs(launched, "Nothing was changed.")

            write(models["new"])
            await logs(launched, f"[{second}] {READY}", 2)
            await load.sees((0, "new"), (1, "new"))

            if rolls == 2:
                write(models["new"], max_model_len=100)
                await logs(launched, f"[{second}] {READY}", 3)
                await load.sees((0, "new"), (1, "new"))
                assert [(await api.post(prompt(120)))[0] for api in apis] == [400, 400]
        events = [line for line in launched.output.splitlines() if line.endswith((CHANGING, READY))][3:]
        order = [f"[{address}] {what}" for address in (head, third, second) * rolls for what in (CHANGING, READY)]
        assert [line[line.index("[") :] for line in events] == order
    assert hosts.processes() == []


async def test_a_change_that_cannot_start_stops_the_roll_until_that_host_is_back(models, tmp_path):
    """The head has no nodes, and so does not notice that the weights are damaged."""
    ports, weights = free_ports(4), models["new"] / "model.safetensors"
    sound, damaged = weights.read_bytes(), shutil.copytree(models["new"], tmp_path / "damaged")
    (damaged / weights.name).write_bytes(sound[:-100])
    shared = {"variables": {"BATON_CLUSTER_TOKEN": "sesame"}, "ready": READY}

    def head(model):
        flags = "--node-address=127.0.0.1", "--prefill=0", "--decode=0", "--dtype=float32", "--num-blocks=256"
        up = Up(model, *flags, "--served-model-name=tiny", verb="head", ports=ports, **shared)
        up.network = Network(token="sesame")
        return up

    def join(address, *flags):
        return Up(f"127.0.0.1:{ports[1]}", "--decode=1", "--node-address", address, *flags, verb="join", **shared)

    async def status_says(up, words):
        async def look():
            return words in (await up.admin("Status"))["rollout"]

        await until(look, words)

    async def started(command):
        stack.push(command)
        await logs(command, READY)
        return command

    with contextlib.ExitStack() as stack:
        first, both, node = await asyncio.gather(
            *map(started, (head(models["old"]), join("127.0.0.2", "--controllers=1"), join("127.0.0.3")))
        )
        first.interrupt()
        first.wait()
        async with Load([both, first], models) as load:
            second = await started(head(damaged))
            await status_says(second, f"cannot change: {damaged / weights.name} is missing, truncated")
            await load.sees((0, "old"))
            second.interrupt()
            await asyncio.to_thread(second.wait)
            assert CHANGING not in both.output + node.output

            # These pass every check, and are damaged only once the first host has left.
            third = await started(head(models["new"]))
            await logs(node, CHANGING)
            weights.write_bytes(sound[:-100])
            assert await asyncio.to_thread(node.wait) == 1
            await logs(both, "127.0.0.3 has left to change, and is not back")
            await load.sees((0, "old"))
            assert ((await third.call("GET", "/ready"))[0], CHANGING in both.output) == (503, False)

            weights.write_bytes(sound)
            await started(join("127.0.0.3"))
            await logs(both, READY, 2)
            await load.sees((0, "new"), (1, "new"))
        assert (await third.admin("Status"))["rollout"] == ""
