"""Builds the controller and the nodes from a plan, in the processes that will run them."""

import os
import random
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from baton.cluster._membership import Registry
from baton.core._fingerprint import fingerprint
from baton.core._member import Fingerprint, Restart
from baton.core._model_spec import ModelSpec
from baton.core._settings import Settings
from baton.core._step import StepRunner
from baton.launch._plan import NodePlan, Plan
from baton.node._node import Node, NodeIdentity
from decode_node._node import DecodeNode
from prefill_node._node import PrefillNode

if TYPE_CHECKING:
    from baton.api._front import Front


@dataclass(frozen=True)
class Blueprint:
    """All that a member needs to start. Imports are late, so that torch stays out of the controller and
    transformers out of the nodes."""

    settings: Settings
    folder: Path
    spec: ModelSpec
    plan: Plan
    registry: Registry

    def build_front(self, index: int, restart: Restart | None) -> "Front":
        from baton.api._front import Front
        from baton.api._job import ServedModel
        from baton.api._tokenizer import Tokenizer

        tokenizer = Tokenizer(self.folder, self.plan.max_model_len)
        model = ServedModel(
            name=self.settings.served_model_name or self.settings.model,
            tokenizer=tokenizer,
            vocab_size=self.spec.vocab_size,
            max_model_len=self.plan.max_model_len,
            eos_token_ids=self.spec.eos_token_ids | tokenizer.eos_token_ids,
            # No controller may replay another's seeds, or its own from before a restart.
            seeds=random.Random(None if self.settings.seed is None or restart else f"{self.settings.seed}/{index}"),
        )
        front = Front(self.settings, model, self._fingerprint(), self.registry, index, restart)
        for node in self.plan.nodes:  # So that a request that comes before etcd's first list is sized correctly.
            front.controller.core.router.learn(node.role, node.rank, node.config.capacity)
        return front

    def build_node(self, node: NodePlan, restart: Restart | None) -> Node[Any]:
        identity = NodeIdentity(
            role=node.role,
            rank=node.rank,
            config=node.config,
            kv_shape=self.spec.kv_shape(self.plan.dtype),
            fingerprint=self._fingerprint(),
            registry=self.registry,
            step_timeout_s=self.settings.step_timeout,
            shutdown_timeout_s=self.settings.shutdown_timeout,
            restart=restart,
        )
        return (PrefillNode if node.role == "prefill" else DecodeNode)(identity, lambda: self.load_engine(node))

    def load_engine(self, node: NodePlan) -> StepRunner:
        if node.cores and hasattr(os, "sched_setaffinity"):
            # This pins the calling thread and those that it starts. The event loop runs wherever there is room.
            os.sched_setaffinity(0, node.cores)
        from baton.engine._engine import Engine

        return Engine(
            self.folder,
            dtype=self.plan.dtype,
            device=node.device,
            kernel=self.plan.kernel,
            block_size=node.config.block_size,
            num_blocks=node.config.num_blocks,
            max_model_len=self.plan.max_model_len,
            threads=node.threads,
            dummy_seed=self._dummy_seed,
        )

    @property
    def _dummy_seed(self) -> int | None:
        return (self.settings.seed or 0) if self.settings.load_format == "dummy" else None

    def _fingerprint(self) -> Fingerprint:
        return fingerprint(self.folder, self.plan.dtype, self._dummy_seed)
