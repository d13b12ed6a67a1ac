"""Builds the controller and the nodes from a plan, in the processes that will run them."""

import os
import random
import socket
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import structs

from baton.cluster import Network, Registry
from baton.core import Role, Shard, StartupError, StepRunner
from baton.launch._adapters import HostAdapters
from baton.launch._draft import DraftModel, blaming_draft
from baton.launch._fingerprint import Stamps, fingerprint, precision, template_digest
from baton.launch._join_config import JoinConfig
from baton.launch.planning import Placement, Plan
from baton.models import ModelSpec
from baton.node.ranks import Follower
from baton.node.server import Node, NodeIdentity
from baton.protocol import Fingerprint, NodeRecord, Restart
from baton.settings import Settings

if TYPE_CHECKING:
    from baton.api import ApiServer
    from baton.engine import Engine, SharedArena

_EngineMaker = Callable[[], "partial[Engine]"]


@dataclass(frozen=True, repr=False)
class MemberFactory:
    """All that a member needs to start. Imports are late, so that torch stays out of the controller and
    transformers out of the nodes."""

    settings: Settings
    folder: Path
    spec: ModelSpec
    plan: Plan
    registry: Registry
    network: Network
    join_config: JoinConfig
    expected: dict[Role, int]
    own_fingerprint: Fingerprint | None = None  # The head's with this host's weights, where the head has read none.
    scratch: Path | None = None  # The host's private folder, which outlives a member.
    stamps: Stamps | None = None  # Of the files as the host hashed them.
    host_memory: Callable[[str], int] | None = None  # Opens a file in memory that the host holds under a name.
    draft: DraftModel | None = None
    adapters: HostAdapters | None = None

    def build_controller(
        self,
        index: int,
        position: int,
        pools: list[tuple[Role, int, int]],
        restart: Restart | None,
        _: Shard,
        listening: socket.socket | None = None,
    ) -> "ApiServer":
        """`position` is its place on this host. `pools` has the role, index and capacity of this host's nodes."""
        from baton.api import ApiServer
        from baton.api.generation import ServedModel
        from controller.server import ControllerIdentity

        settings = self.settings
        port, admin_port = settings.ports(position)
        # No controller may replay another's seeds, or its own from before a restart.
        seeds = random.Random(None if settings.seed is None or restart else f"{settings.seed}/{index}")
        has_secrets = bool(settings.api_key or self.registry.etcd.user)
        identity = ControllerIdentity(
            settings=settings.model_copy(update={"port": port, "admin_port": admin_port}),
            # A controller that restarts reads the template anew.
            fingerprint=structs.replace(self.join_config.fingerprint, chat_template=template_digest(self.folder)),
            registry=self.registry,
            expected=self.expected,
            network=self.network,
            index=index,
            join_config=self.join_config.to_message() if self.network.token or not has_secrets else None,
            restart=restart,
            adapters=self.adapters.store if self.adapters else None,
        )
        model = ServedModel.load(settings, self.folder, self.spec, self.plan.max_model_len, seeds)
        server = ApiServer(identity, model, self.scratch, listening)
        for pool in pools:  # So that a request that comes before etcd's first list is sized correctly.
            server.controller.core.router.learn(*pool)
        return server

    def build_rank(
        self, role: Role, place: Placement, index: int, restart: Restart | None, shard: Shard
    ) -> Node | Follower:
        """`index` is the node's, among those of its role."""
        shard = replace(shard, timeout_s=self.settings.step_timeout)
        kv_shape = replace(self.spec.kv_shape(self.plan.dtype), window=place.config.window)
        kv_shape = replace(kv_shape, kv_dtype=self.settings.kv_cache_dtype)
        own, stamps = self._check_files()
        maker = cache(partial(self._claim_thread, place, shard))  # Once, for the model and its draft model.
        load_engine = partial(self._load_engine, place, shard, stamps, maker)
        if shard.rank:
            return Follower(shard, kv_shape, self.network, load_engine, self.plan.kv_transport)
        heads = self.join_config.fingerprint
        switched = self.plan.switched(role, place.slots)
        identity = NodeIdentity(
            role=role,
            index=index,
            config=place.config,
            other_config=switched.config if switched else None,
            kv_shape=kv_shape,
            # A node reads no template, so it serves the controllers that have the head's.
            fingerprint=structs.replace(
                own,
                chat_template=heads.chat_template,
                commit=heads.commit,
                adapters=heads.adapters,
                generation=heads.generation,
            ),
            registry=self.registry,
            step_timeout_s=self.settings.step_timeout,
            shutdown_timeout_s=self.settings.shutdown_timeout,
            restart=restart,
            network=self.network,
            shard=shard,
            kv_transport=self.plan.kv_transport,
            adapters=self.adapters.store if self.adapters else None,
        )
        draft = self.draft if place.config.speculation else None
        return Node(identity, load_engine, draft and partial(self._load_draft, place, draft, maker))

    def stand_in(self, role: Role, place: Placement, index: int, restart: Restart, pid: int) -> NodeRecord:
        """The record of a node that has no process to write one. `pid` is that of its last."""
        return NodeRecord(
            role=role,
            index=index,
            incarnation="",
            state="starting",
            address="",
            pid=pid,
            kernel="",
            block_size=place.config.block_size,
            num_blocks=place.config.num_blocks,
            fingerprint=self.own_fingerprint or self.join_config.fingerprint,
            failures=restart.failures,
            problem=restart.problem,
            tensor_parallel_size=len(place.ranks),
            kv_transport=self.plan.kv_transport,
        )

    def _check_files(self) -> tuple[Fingerprint, Stamps]:
        """Of the files as they are now. Other weights are refused, since they would mix with those already packed."""
        seed, hosts = self.settings.dummy_seed, self.own_fingerprint or self.join_config.fingerprint
        stamps = Stamps.of(self.folder, reads_weights=seed is None)
        dtype = precision(self.plan.dtype, self.settings)
        own = fingerprint(self.folder, dtype, seed, reads_weights=stamps != self.stamps)
        own = structs.replace(own, weights=own.weights or hosts.weights)
        if changed := [field for field in hosts.differences(own) if field in ("weights", "config")]:
            raise StartupError(
                f"{self.folder} has changed since this host started, in: {', '.join(changed)}. "
                "Put the files back, or restart the host."
            )
        return own, stamps

    def _load_engine(self, place: Placement, shard: Shard, stamps: Stamps, maker: _EngineMaker) -> StepRunner:
        config = place.config
        engine = maker()(
            self.folder,
            window_blocks=config.window_blocks,
            state_slots=config.state_slots,
            max_model_len=self.plan.max_model_len,
            # Without chunks, a whole prompt runs at once.
            budget=config.budget if config.chunk_size else config.budget + self.plan.max_model_len,
            quantization=self.settings.quantization,
            shard=shard,
            profile=self.settings.profile_steps,
            adapters=self.adapters.store if self.adapters else None,
            max_loras=config.max_loras,
            arena=self._arena(f"weights-{shard.rank}-of-{shard.size}", stamps),
        )
        stamps.check()
        return engine

    def _load_draft(self, place: Placement, draft: DraftModel, maker: _EngineMaker) -> StepRunner:
        with blaming_draft(draft.name):
            stamps = Stamps.of(draft.folder, reads_weights=self.settings.dummy_seed is None)
            draft.check_config()
            return maker()(
                draft.folder,
                max_model_len=min(self.plan.max_model_len, draft.spec.max_model_len),
                budget=place.config.budget,
                # Files that have changed must not mix with what is packed already.
                arena=self._arena(f"draft-weights-{hash(tuple(stamps.files.values()))}", stamps),
                with_guides=False,
            )

    def _claim_thread(self, place: Placement, shard: Shard) -> "partial[Engine]":
        """Give the calling thread the rank's cores, and return a maker of engines that run on it."""
        own, config = place.ranks[shard.rank], place.config
        if own.cores and hasattr(os, "sched_setaffinity"):
            # This pins the calling thread and those that it starts. The event loop runs wherever there is room.
            os.sched_setaffinity(0, own.cores)
        from baton.engine import Engine, Lending

        lending = None
        if self.host_memory and self.plan.processors and own.own:
            lending = Lending(self.host_memory("cores"), self.plan.processors, own.own)
        return partial(
            Engine,
            dtype=self.plan.dtype,
            kv_dtype=self.settings.kv_cache_dtype,
            device=own.device,
            kernel=self.plan.kernel,
            block_size=config.block_size,
            num_blocks=config.num_blocks,
            threads=own.threads,
            dummy_seed=self.settings.dummy_seed,
            max_num_seqs=config.max_num_seqs,
            graphs=self.settings.graph_rule,
            lending=lending,
        )

    def _arena(self, name: str, stamps: Stamps) -> "SharedArena | None":
        from baton.engine import SharedArena

        if not (self.host_memory and self.plan.shares_weights):
            return None
        return SharedArena(self.host_memory(name), stamps.check)
