"""The settings that a real cluster and a simulated one share."""

from typing import Self

from pydantic import (
    Field,
)

from baton.core import ROLES, GraphRule, KVDtype, Role, StartupError
from baton.settings._scheduler_config import SchedulerConfig
from baton.settings._speculation import Speculation
from baton.settings._values import (
    GPU_BUDGET,
    GRAPH_TOKENS,
    Bounds,
    CountOrAuto,
    DispatchMethod,
    LocalPrefill,
    PolicyName,
    Positive,
    Quantization,
    Ranks,
    SchedulingPolicy,
    Strict,
    Targets,
    Tokens,
    read_bounds,
    read_targets,
)


class NodeSettings(Strict):
    """The settings that may differ between the roles."""

    tensor_parallel_size: Ranks = Field(1, description="The GPUs, or processes on a CPU, that a node is split over.")
    block_size: Positive = Field(16, description="Tokens in a KV block.")
    num_blocks: Positive | None = Field(None, description="KV blocks on each node. Default: sized from memory.")
    enable_prefix_caching: bool = Field(True, description="Reuse the KV of prompts that start alike.")
    decode_policy: PolicyName = Field("decode-first", description="What a decode node puts in a step first.")
    max_num_batched_tokens: Tokens | None = Field(
        None, description="A step's token budget. Default: 2048 to 8192 on a GPU, by its memory, else 512."
    )
    max_num_seqs: Positive | None = Field(
        None, description="Sequences that a node runs at once. Default: 256, or the budget if less."
    )
    enable_chunked_prefill: bool = Field(True, description="Let a prompt span several steps.")
    prefill_chunk_size: Tokens | None = Field(None, description="One prompt's tokens in a step. Default: the budget.")
    decode_prefill_tokens: Tokens | None = Field(
        None, description="Prompt tokens in a step that also decodes. Default: 512 less its decodes on a GPU, else 64."
    )
    scheduler_delay_factor: float = Field(
        0.0, ge=0, description="While decodes run, hold new prompts for this multiple of the last prefill's duration."
    )


class SchedulingSettings(NodeSettings):
    """The settings that a real cluster and a simulated one share."""

    prefill: CountOrAuto = Field(
        1, description="Prefill nodes. With 0, decode nodes do both phases. auto is the shape that suits a real host."
    )
    decode: int = Field(1, ge=1, le=1024, description="Decode nodes.")
    local_prefill: LocalPrefill = Field(
        "auto", description="Whether decode nodes prefill where that is predicted to be faster."
    )
    load_balance_method: DispatchMethod = Field("total_tokens", description="How the controller picks a node.")
    scheduling_policy: SchedulingPolicy = Field(
        "fcfs", description="priority serves first the requests whose `priority` field is lowest."
    )
    max_model_len: Tokens | None = Field(None, description="Most tokens in a prompt plus its output.")
    quantization: Quantization | None = Field(
        None, description="int8 or int4 quantises an ordinary checkpoint as it loads. Default: as the checkpoint is."
    )
    kv_cache_dtype: KVDtype = Field("auto", description="fp8 and int8 keep KV in 8 bits. auto is the model's dtype.")
    prefill_set: NodeSettings = Field(NodeSettings(), description="A setting for prefill nodes only. Repeatable.")
    decode_set: NodeSettings = Field(NodeSettings(), description="A setting for decode nodes only. Repeatable.")
    role_switching: bool = Field(False, description="Switch nodes between prefill and decode as the traffic changes.")
    autoscale: Bounds | None = Field(None, description="MIN:MAX nodes in all. Add and remove nodes with the load.")
    latency_targets: Targets | None = Field(
        None, description="What those two plan for, as ttft:MS,tpot:MS. Alone, it only reports the nodes wanted."
    )

    @property
    def is_planned(self) -> bool:
        return bool(self.role_switching or self.autoscale or self.latency_targets)

    @property
    def follows_plan(self) -> bool:
        """Whether Baton itself gives the hosts the counts that the planner wants."""
        return bool(self.role_switching or self.autoscale)

    @property
    def node_bounds(self) -> tuple[int, int] | None:
        return read_bounds(self.autoscale) if self.autoscale else None

    @property
    def targets_s(self) -> dict[str, float]:
        return read_targets(self.latency_targets) if self.latency_targets else {}

    def check_elasticity(self, nodes: int, *, may_grow: bool = False) -> None:
        """The cluster starts with `nodes`. It `may_grow` if more hosts can join. Default counts grow to any MIN."""
        least, most = self.node_bounds or (1, 1024 if may_grow else nodes)
        if self.autoscale and (nodes > most or (nodes < least and self.has_counts and not may_grow)):
            raise StartupError(
                f"--prefill and --decode come to {nodes} in all, which is outside --autoscale {self.autoscale}. "
                "Change the counts or the bounds."
            )
        if self.role_switching and most < 2:
            raise StartupError("--role-switching needs two nodes or more, since one must decode. Allow more nodes.")
        if self.role_switching and self.size("prefill") != self.size("decode"):
            raise StartupError(
                f"--role-switching needs nodes of one size, and prefill nodes have {self.size('prefill')} ranks, "
                f"decode nodes {self.size('decode')}. Give both the same tensor-parallel-size, or use only --autoscale."
            )

    @property
    def has_counts(self) -> bool:
        """Whether the user has chosen any."""
        return bool(self.model_fields_set & set(ROLES))

    def for_role(self, role: Role) -> NodeSettings:
        overrides = self.prefill_set if role == "prefill" else self.decode_set
        shared = self.model_dump(include=set(NodeSettings.model_fields))
        return NodeSettings(**shared | overrides.model_dump(exclude_unset=True))

    @property
    def graph_rule(self) -> GraphRule:
        return GraphRule(GRAPH_TOKENS)

    @property
    def speculation(self) -> Speculation | None:
        return None

    @property
    def lora_slots(self) -> int:
        return 0

    def scheduler_config(
        self, role: Role, *, on_gpu: bool, default_blocks: int, gpu_budget: int = GPU_BUDGET
    ) -> SchedulerConfig:
        """Work out one role's defaults, and refuse settings that contradict each other."""
        own = self.for_role(role)
        # On a CPU, a larger step is no faster for each token. It only holds back first tokens, KV and load reports.
        usual = gpu_budget if on_gpu else 512
        budget = own.max_num_batched_tokens or max(usual, own.max_num_seqs or 0, own.prefill_chunk_size or 0)
        for flag, value in ("--max-num-seqs", own.max_num_seqs), ("--prefill-chunk-size", own.prefill_chunk_size):
            if value and value > budget:
                raise StartupError(
                    f"On {role} nodes, {flag} ({value}) exceeds --max-num-batched-tokens ({budget}). "
                    "Lower the first, or raise the second."
                )
        if own.prefill_chunk_size and not own.enable_chunked_prefill:
            raise StartupError(
                f"On {role} nodes, --prefill-chunk-size contradicts --no-enable-chunked-prefill. Drop one of them."
            )
        dispatches_by_cache = self.load_balance_method == "cache_aware" and (role == "prefill" or not self.prefill)
        if dispatches_by_cache and not own.enable_prefix_caching:
            raise StartupError(
                f"--load-balance-method cache_aware contradicts --no-enable-prefix-caching on {role} nodes. "
                "Drop one of them."
            )
        graphs = self.graph_rule.buckets(budget) if on_gpu and not own.decode_prefill_tokens else []
        return SchedulerConfig(
            num_blocks=own.num_blocks or default_blocks,
            block_size=own.block_size,
            policy="prefill-first" if role == "prefill" else own.decode_policy,
            budget=budget,
            max_num_seqs=own.max_num_seqs or min(256, budget),
            chunk_size=(own.prefill_chunk_size or budget) if own.enable_chunked_prefill else None,
            decode_prefill_tokens=own.decode_prefill_tokens or (GRAPH_TOKENS if on_gpu else 64),
            delay_factor=own.scheduler_delay_factor,
            prefix_caching=own.enable_prefix_caching,
            graph_tokens=max(graphs, default=0),
            has_priorities=self.scheduling_policy == "priority",
            max_loras=self.lora_slots,
            speculation=self.speculation if role == "decode" else None,
        )

    def sized(self, tensor_parallel_size: int | None) -> Self:
        """With one host's own size, if it has one, for both roles."""
        if tensor_parallel_size is None:
            return self
        size = {"tensor_parallel_size": tensor_parallel_size}
        sets = {name: getattr(self, name).model_copy(update=size) for name in ("prefill_set", "decode_set")}
        return self.model_copy(update=size | sets)

    def count(self, role: Role) -> int:
        """Until `auto` has been worked out, this is the fewest that it may come to."""
        return self.decode if role == "decode" else 0 if self.prefill == "auto" else self.prefill

    def size(self, role: Role) -> int:
        return self.for_role(role).tensor_parallel_size

    @property
    def ranks(self) -> int:
        return sum(self.count(role) * self.size(role) for role in ROLES)
