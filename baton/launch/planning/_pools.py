"""Divides a machine's memory into slots and sizes their KV pools, or says what does not fit. Pure code."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from baton.core import KVDtype, KVShape, Role, Shard, StartupError
from baton.models import ModelSpec
from baton.settings import GPU_BUDGET, NodeSettings, SchedulerConfig

GIB = 1 << 30
RANK_OVERHEAD_BYTES = GIB // 2  # Python, torch and a step's activations.

_HOST_OVERHEAD_BYTES = GIB  # Ray, etcd and the controller.
# On a CPU, a default pool takes at most this share of its node's spare memory, and at most this much unless one
# sequence of full length needs more. The prefix cache fills a pool in time, and the machine has other uses.
_CPU_POOL_SHARE = 0.5
_CPU_POOL_BYTES = 4 * GIB
_LEAST_POOL_TOKENS = 512
# A windowed layer's blocks for each of a full layer's. Fewer would suit long sequences, but hold few short ones.
_LEAST_WINDOW_SHARE = 0.25
_LEAST_STATE_SLOTS = 4
_LEAST_GPU_BUDGET = 2048  # A step of this size still keeps a GPU busy.
_WORTHWHILE_GAIN = 1.05  # In a pool's size, for which to halve the budget.

Blocks = dict[Role, int]  # A slot's pool, for each role that can take the slot.


class TooLittleMemory(StartupError):
    """Fewer nodes may fit."""


@dataclass(frozen=True)
class Demand:
    """What one role asks of a host. Bytes are those of one rank."""

    count: int
    size: int
    own: NodeSettings
    spec: ModelSpec
    dtype: str
    weights_of: Callable[[ModelSpec], int]
    reserve_of: Callable[[ModelSpec, int, int], int]  # All else, for a rank's model, the size and `gpu_budget`.
    config_of: Callable[[int, int], SchedulerConfig]  # With one pool, for its default size and `gpu_budget`.
    draft: ModelSpec | None = None  # Whole, on rank 0. Every rank is counted as that one, since their pools are alike.
    gpu_budget: int = GPU_BUDGET  # The default of --max-num-batched-tokens.
    kv_dtype: KVDtype = "auto"  # The draft model's too.

    @property
    def weights(self) -> int:
        return self.weights_of(self._largest_part) + (self.weights_of(self.draft) if self.draft else 0)

    @property
    def fixed(self) -> int:
        return self.weights + self.reserve_of(self._largest_part, self.size, self.gpu_budget)

    def config(self, blocks: int) -> SchedulerConfig:
        """--num-blocks holds for every layer. A pool that is sized from memory gives the windowed ones fewer."""
        config, window = self.config_of(blocks, self.gpu_budget), self._largest_part.window
        if state := (shape := self._kv_shape(self._largest_part)).state:
            # The states get as much memory as the KV, up to one and a snapshot for each sequence that may run.
            slots = min(config.capacity * shape.token_bytes // state.slot_bytes, 2 * config.max_num_seqs)
            config = replace(config, state_slots=max(_LEAST_STATE_SLOTS, slots))
        if not window or window.most_kept >= self.spec.max_model_len:
            return config
        share = 1 if self.own.num_blocks else max(_LEAST_WINDOW_SHARE, window.most_kept / self.spec.max_model_len)
        return config.with_window(window, share)

    @property
    def note(self) -> str:
        """For a message that something does not fit."""
        note = " That counts --max-loras adapters of --max-lora-rank." * bool(self.count and self.config(1).max_loras)
        if not (self.draft and self.count):
            return note
        gib = self.weights_of(self.draft) / GIB
        return note + (
            f" That counts the draft model of --speculative-config, with {gib:.1f} GiB of weights and KV of its own."
        )

    def blocks(self, room: int) -> int:
        """The pool that a rank gets if it may fill `room` bytes."""
        size = self.own.block_size
        blocks = room // ((self._kv_shape(self._largest_part).token_bytes + self._draft_token_bytes) * size)
        if self._largest_part.window or self.spec.recurrence:
            blocks = bisect_right(range(1, int((blocks + 1) / _LEAST_WINDOW_SHARE)), room, key=self._bytes_of)
        return self.own.num_blocks or max(math.ceil(_LEAST_POOL_TOKENS / size), blocks)

    def kv(self, room: int = 0) -> int:
        return self._bytes_of(self.blocks(room))

    @property
    def full_length(self) -> int:
        """The least pool that holds a sequence of the model's length."""
        return self._bytes_of(math.ceil(self.spec.max_model_len / self.own.block_size))

    def node_bytes(self, node_room: int = 0) -> int:
        return self.size * (self.fixed + self.kv(node_room // self.size))

    def _bytes_of(self, blocks: int) -> int:
        config = self.config(blocks)
        shape = replace(self._kv_shape(self._largest_part), window=config.window)
        kv = (shape.pool_bytes(blocks, config.window_blocks) + blocks * self._draft_token_bytes) * config.block_size
        return kv + (config.state_slots * shape.state.slot_bytes if shape.state else 0)

    @property
    def _draft_token_bytes(self) -> int:
        """All its layers use the first pool's block numbers, even those with a window."""
        return self._kv_shape(self.draft).token_bytes if self.draft else 0

    def _kv_shape(self, spec: ModelSpec) -> KVShape:
        return replace(spec.kv_shape(self.dtype), kv_dtype=self.kv_dtype)

    @cached_property
    def _largest_part(self) -> ModelSpec:
        return self.spec.sharded(Shard(self.size - 1, self.size))


def trim_budgets(demands: dict[Role, Demand], gpu_bytes: list[int], utilization: float) -> dict[Role, Demand]:
    """A step's activations take their memory from the pool, so a small card gets small steps."""
    room = int(min(gpu_bytes) * utilization) // _ranks_on_a_gpu(demands, len(gpu_bytes))
    return {role: _trimmed(each, room) for role, each in demands.items()}


def _trimmed(demand: Demand, room: int) -> Demand:
    """Halve the budget while the pool is too small and would gain by it."""
    wanted = demand.kv() if demand.own.num_blocks else max(demand.kv(), demand.full_length)
    while demand.gpu_budget > _LEAST_GPU_BUDGET and (pool := room - demand.fixed) < wanted:
        halved = replace(demand, gpu_budget=demand.gpu_budget // 2)
        if pool >= demand.kv() and room - halved.fixed < pool * _WORTHWHILE_GAIN:
            break
        demand = halved
    return demand


def _ranks_on_a_gpu(demands: dict[Role, Demand], gpus: int) -> int:
    return math.ceil(sum(each.count * each.size for each in demands.values()) / gpus)


def gpu_pools(demands: dict[Role, Demand], gpu_bytes: list[int], utilization: float) -> list[Blocks]:
    """A slot holds one rank. Slot i is an equal share of GPU i modulo their number."""
    sharing = _ranks_on_a_gpu(demands, len(gpu_bytes))
    usable = int(min(gpu_bytes) * utilization)
    room = usable // sharing
    pools = {}
    for role, each in demands.items():
        if each.fixed + each.kv() <= room:
            pools[role] = each.blocks(room - each.fixed)
        elif each.count:
            shared = f", which {sharing} ranks share" * (sharing > 1)
            step = "--max-num-batched-tokens" if each.own.enable_chunked_prefill else "--max-model-len"
            raise TooLittleMemory(
                f"There is too little GPU memory: with --tensor-parallel-size {each.size}, each rank of a {role} node "
                f"needs {(each.fixed + each.kv()) / GIB:.1f} GiB ({each.weights / GIB:.1f} for weights, "
                f"{(each.fixed - each.weights) / GIB:.1f} for its steps and {each.kv() / GIB:.1f} for KV), and gets "
                f"{room / GIB:.1f} GiB of a GPU of {min(gpu_bytes) / GIB:.1f}{shared}.{each.note} "
                f"{_gpu_remedy(each, usable, len(gpu_bytes))} "
                f"Or raise --gpu-memory-utilization ({utilization:g}), "
                f"lower {step}{' or --num-blocks' * bool(each.own.num_blocks)}, or use a smaller model."
            )
    return [pools] * (sharing * len(gpu_bytes))


def _gpu_remedy(demand: Demand, usable: int, gpus: int) -> str:
    tried = (replace(demand, size=size) for size in demand.spec.tensor_parallel_sizes)
    least = next((each.size for each in tried if each.fixed + each.kv() <= usable), None)
    if least is None:
        return "No size would fit."
    if least <= demand.size:
        return "It would fit in a GPU of its own: lower --prefill or --decode."
    return f"The least size that would fit is {least}, with a GPU for each rank. This host has {gpus}."


def cpu_pools(demands: dict[Role, Demand], memory: int, *, shares_weights: bool) -> list[Blocks]:
    """A slot holds one node, with all its ranks."""
    started = [each for each in demands.values() if each.count]
    count = sum(each.count for each in started)

    def shared(some: Iterable[Demand]) -> int:
        """A copy for each size of node, which the host keeps even while it has no such node."""
        copies = {each.size: each.size * each.weights for each in sorted(some, key=lambda each: each.weights)}
        return sum(copies.values()) * shares_weights

    def own(demand: Demand, pool: int = 0) -> int:
        return demand.node_bytes(pool) - shared([demand])

    def left_after(pool: int, roles: Iterable[Demand]) -> int:
        return memory - _HOST_OVERHEAD_BYTES - shared(roles) - sum(each.count * own(each, pool) for each in started)

    def could_start(demand: Demand) -> bool:
        share = (memory - _HOST_OVERHEAD_BYTES - shared([*started, demand])) // count
        return own(demand) <= share and left_after(0, [*started, demand]) >= 0

    if (left := left_after(0, started)) < 0:
        weights = shared(started) or sum(each.count * each.size * each.weights for each in started)
        kv = sum(each.count * each.size * each.kv() for each in started)
        is_unequal = shares_weights and len({each.size for each in started}) > 1
        sizes = " Nodes of one size would share their weights." * is_unequal
        raise TooLittleMemory(
            f"There is too little memory: {count} nodes need {(memory - left) / GIB:.1f} GiB "
            f"({weights / GIB:.1f} for weights and {kv / GIB:.1f} for KV), and {memory / GIB:.1f} GiB is available."
            f"{''.join(dict.fromkeys(each.note for each in started))} "
            f"Lower --prefill, --decode or --num-blocks, or use a smaller model.{sizes} "
            "On a CPU, no larger --tensor-parallel-size would help, since a node's ranks share one memory."
        )
    fitting = {role: each for role, each in demands.items() if each.count or could_start(each)}
    full_length = max(each.size * each.full_length for each in fitting.values())
    spare = left_after(0, fitting.values())
    pools = [min(int(spare // count * _CPU_POOL_SHARE), max(full_length, _CPU_POOL_BYTES))] * count
    left = left_after(pools[0], fitting.values())
    fixed = max(each.size * each.fixed - shared([each]) for each in fitting.values())
    # Each further slot takes a share of what is left, but is never too small for a sequence that the first ones hold.
    while True:
        pool = min(pools[0], max(full_length, int((left - fixed) * _CPU_POOL_SHARE**2)))
        if (left := left - max(own(each, pool) for each in fitting.values())) < 0:
            return [{role: each.blocks(pool // each.size) for role, each in fitting.items()} for pool in pools]
        pools.append(pool)
