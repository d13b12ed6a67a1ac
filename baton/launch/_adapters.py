"""A host's part in serving LoRA adapters: it keeps a copy of each, and the catalogue in case etcd loses it."""

import asyncio
import contextlib
import logging
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import aetcd
import huggingface_hub
import msgspec
import xxhash

from baton.cluster import Network, Registry, Trouble, newest_catalogue, pull_adapter, restore_catalogue
from baton.core import StartupError
from baton.launch._background import in_background
from baton.launch._hub import download
from baton.models import ADAPTER_FILES, AdapterStore, ModelSpec
from baton.protocol import Adapter, Catalogue, ControllerRecord, Fingerprint, NodeRecord, Record
from baton.settings import Settings
from baton.tasks import Tasks

_POLL_S = 2.0
_PATIENCE_S = 60  # With which a host that starts waits for the catalogue, and for a member that has each adapter.

_log = logging.getLogger(__name__)


class HostAdapters(NamedTuple):
    store: AdapterStore
    first: Catalogue

    @classmethod
    def of_head(cls, settings: Settings, spec: ModelSpec, scratch: Path, model: Fingerprint) -> Self | None:
        """Those of --lora-modules. The catalogue's id joins the fingerprint, so others never pair with them."""
        if not settings.enable_lora:
            return None
        store, adapters = AdapterStore(scratch / "adapters", spec, settings.max_lora_rank), []
        for name, source in settings.lora_sources().items():
            try:
                adapters.append(Adapter(name, store.add(_find(source)), source))
            except StartupError as error:
                raise StartupError(f"The adapter {name} of --lora-modules cannot be used. {error}") from error
        # Not the whole fingerprint, so that what was loaded outlasts a change of precision or of tokenizer.
        base = model.weights, model.commit, model.config
        terms = base, store.max_rank, sorted((each.name, each.digest) for each in adapters)
        identity = xxhash.xxh3_128_hexdigest(msgspec.msgpack.encode(terms))
        return cls(store, Catalogue(id=identity, version=1, adapters=tuple(adapters)))

    @classmethod
    def of_joined(cls, settings: Settings, spec: ModelSpec, scratch: Path, heads: Fingerprint) -> Self | None:
        if not settings.enable_lora:
            return None
        return cls(AdapterStore(scratch / "adapters", spec, settings.max_lora_rank), Catalogue(id=heads.adapters))


def check_adapters(settings: Settings, spec: ModelSpec) -> None:
    """Fetch those of --lora-modules, and refuse any that the model cannot run."""
    if settings.lora_sources():
        with tempfile.TemporaryDirectory() as folder:
            HostAdapters.of_head(settings, spec, Path(folder), Fingerprint("", "", ""))


def _find(source: str) -> Path:
    if os.path.exists(path := Path(os.path.expanduser(source))) or source.startswith(("/", ".", "~")):
        return path
    return download(source, None, lambda: huggingface_hub.snapshot_download(source, allow_patterns=[*ADAPTER_FILES]))


@contextlib.contextmanager
def keeping_adapters(adapters: HostAdapters | None, registry: Registry, network: Network) -> Iterator[None]:
    """The block starts once the host has every adapter that the cluster serves."""
    if adapters is None:
        yield
        return
    keeper = AdapterKeeper(adapters, registry, network)
    try:
        in_background(keeper.start()).result()
        yield
    finally:
        in_background(keeper.tasks.cancel()).result()


class AdapterKeeper:
    """It puts back only a catalogue whose adapters it has. So one that no host can serve expires."""

    def __init__(self, adapters: HostAdapters, registry: Registry, network: Network) -> None:
        self.tasks = Tasks()
        self._store, self._held = adapters
        self._wanted = self._held
        self._registry = registry
        self._network = network
        self._members: list[str] = []  # The addresses at which adapters can be read.
        self._is_listed = False
        self._problem = ""
        self._changed = asyncio.Event()

    async def start(self) -> None:
        registry = self._registry
        self.tasks.spawn(registry.watch(self._heard, Trouble(registry.etcd, "This host", "watch the adapters")))
        self.tasks.spawn(registry.hold_lease(self._restore, Trouble(registry.etcd, "This host", "keep the adapters")))
        deadline = time.monotonic() + _PATIENCE_S
        while problem := await self._complete() if self._is_listed else "etcd does not list the cluster's adapters.":
            if time.monotonic() > deadline:
                raise StartupError(problem)
            await asyncio.sleep(0.1)
        self.tasks.spawn(self._follow())

    def _heard(self, records: list[Record]) -> None:
        self._members = [each.admin_address for each in records if isinstance(each, ControllerRecord)]
        self._members += [each.address for each in records if isinstance(each, NodeRecord) and each.state == "ready"]
        self._is_listed = any(isinstance(each, Catalogue) and each.id == self._held.id for each in records)
        if (newest := newest_catalogue(self._held, records)) != self._wanted:
            self._wanted = newest
            self._changed.set()

    async def _restore(self, client: aetcd.Client, lease_id: int) -> None:
        await restore_catalogue(self._registry, client, lease_id, self._held)
        await asyncio.sleep(_POLL_S)

    async def _follow(self) -> None:
        while True:
            self._changed.clear()
            if (problem := await self._complete()) and not self._problem:
                _log.warning("%s Until it has it, this host's nodes refuse its requests.", problem)
            self._problem = problem
            listed = {each.digest for each in (*self._held.adapters, *self._wanted.adapters)}
            await asyncio.to_thread(self._store.sweep, listed)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _POLL_S)

    async def _complete(self) -> str:
        """Get what the store lacks. Return what went wrong, if anything did."""
        wanted = self._wanted
        problems = [await self._get(each) for each in wanted.adapters if not self._store.keep(each.digest)]
        if not any(problems):
            self._held = newest_catalogue(self._held, [wanted])
        return next(filter(None, problems), "")

    async def _get(self, adapter: Adapter) -> str:
        cause = "No node or controller is there to read it from."
        for address in random.sample(self._members, len(self._members)):
            try:
                await pull_adapter(self._store, self._network, address, adapter.digest)
            except StartupError as error:
                cause = str(error)
            else:
                return ""
        return f"This host cannot get the adapter {adapter.name}. {cause}"
