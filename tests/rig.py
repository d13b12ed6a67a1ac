"""A cluster that a test controls step by step: real etcd, gRPC, HTTP and node processes, but no Ray and no weights.

The controller runs on the test's own event loop.
"""

import contextlib
import os
import random
import signal
import uuid

from baton.api import ApiServer
from baton.api.generation import ServedModel
from baton.api.text import Tokenizer
from baton.cluster import Network, Registry, free_ports, read_tls
from baton.core import ROLES, Request, Sampling
from baton.node.server import NodeIdentity
from baton.settings import Settings
from controller.server import ControllerIdentity
from tests import marked_engine
from tests.client import Api, until
from tests.records import FINGERPRINT
from tests.rig_node import PROCESSES, VOCAB_SIZE, Dials, run_node
from tests.tokenizer import EOS

MAX_MODEL_LEN = 512
KV_TRANSPORT = os.environ.get("TEST_KV_TRANSPORT", "grpc")  # tests/kv_transfer/test_nixl.py sets it.


def reference(prompt, max_tokens, seed=0, choice=0):
    return marked_engine.reference(Request(prompt, max_tokens, Sampling(seed=seed)), choice, VOCAB_SIZE)


class Rig(Api):
    fingerprint = FINGERPRINT  # The controllers'.

    def __init__(self, etcd, tokenizer_folder, window=None, **settings):
        port, admin_port = free_ports(2)
        super().__init__(port, admin_port)
        self.settings = Settings(**{"local_prefill": "never", "port": port, "admin_port": admin_port} | settings)
        self.network = Network(token=self.settings.cluster_token, tls=read_tls(self.settings))
        self.headers = {"Authorization": f"Bearer {self.settings.api_key[0]}"} if self.settings.api_key else None
        self.registry = Registry(etcd.client, uuid.uuid4().hex, self.network.token)
        self.window = window and marked_engine.window_of(window)
        self.processes = {}
        self.dials = {}
        length = self.settings.max_model_len or MAX_MODEL_LEN
        tokenizer = Tokenizer(tokenizer_folder, length)
        model = ServedModel("acme/rig", tokenizer, VOCAB_SIZE, length, frozenset([EOS]), random.Random(0))
        self._model = model.configured(self.settings)

    async def __aenter__(self):
        self.server = self.make_server(0, self.settings)
        await self.server.start()
        for role in ROLES:
            for index in range(self.settings.count(role)):
                self.start_node(f"{role}-{index}")
        await until(self.is_healthy)
        return self

    async def __aexit__(self, *_):
        await self.server.stop()
        for name in self.processes:
            self.kill(name)
        assert self.server.tasks._errors.empty(), self.server.tasks._errors.get_nowait()

    def make_server(self, index, settings, **identity):
        expected = {role: settings.count(role) for role in ROLES}
        return ApiServer(
            ControllerIdentity(settings, self.fingerprint, self.registry, expected, self.network, index, **identity),
            self._model,
        )

    def identity(self, name, fingerprint=FINGERPRINT):
        role, index = name.split("-")
        config = self.settings.scheduler_config(role, on_gpu=False, default_blocks=1000)
        config = config.with_window(self.window, share=0) if self.window else config
        timeouts = self.settings.step_timeout, self.settings.shutdown_timeout
        return NodeIdentity(
            role,
            int(index),
            config,
            marked_engine.shape_of(config),
            fingerprint,
            self.registry,
            *timeouts,
            network=self.network,
            kv_transport=KV_TRANSPORT,
        )

    def start_node(self, name, port=0, fingerprint=FINGERPRINT):
        identity = self.identity(name, fingerprint)
        self.dials[name] = Dials()
        self.processes[name] = PROCESSES.Process(target=run_node, args=(identity, self.dials[name], port), daemon=True)
        self.processes[name].start()

    async def restart(self, name, port=0):
        self.kill(name)
        self.start_node(name, port)
        await self.node_where(name, lambda node: (node["state"], node["pid"]) == ("ready", self.processes[name].pid))

    def signal(self, name, number):
        with contextlib.suppress(ProcessLookupError):
            if self.processes[name].is_alive():
                os.kill(self.processes[name].pid, number)

    def kill(self, name):
        self.signal(name, signal.SIGKILL)
        self.processes[name].join()

    async def port_of(self, name):
        return int((await self.nodes())[name]["address"].rpartition(":")[2])

    async def matches_reference(self, prompt, max_tokens, **fields):
        reply = await self.streamed(prompt, max_tokens, seed=0, ignore_eos=True, **fields)
        (choice,) = reply["choices"]
        assert (choice["token_ids"], choice["finish_reason"]) == (reference(prompt, max_tokens), "length")
        assert reply["usage"]["total_tokens"] == len(prompt) + max_tokens
        return reply


def prompt(length, name=0):
    return random.Random(name).choices(range(3, VOCAB_SIZE), k=length)
