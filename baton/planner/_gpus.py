"""The GPUs that costs can be calculated for, and the arithmetic. docs/planning.md has its sources and its errors."""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

from baton.core import StartupError
from baton.models import ModelSpec
from baton.simulator import Costs

DTYPE = "bfloat16"

_ITEM_BYTES = 2
# The shares of a datasheet's rates that a well-tuned engine reaches.
_MEMORY_SHARE, _ARITHMETIC_SHARE, _PEER_SHARE = 0.8, 0.65, 0.7
_LAYER_S = 30e-6  # A layer's small kernels, whatever the model's width.
_SEQUENCE_S = 4e-6  # The host's work for each sequence of a step, during which the GPU waits.


class Gpu(NamedTuple):
    name: str
    memory_gib: float  # What a program gets.
    memory_gb_per_s: float
    tflop_per_s: float  # Dense, in 16 bits.
    peer_gb_per_s: float  # To the host's other GPUs, one way.
    hop_s: float  # What each further rank adds to a small all-reduce.


GPUS = (
    Gpu("H200", 139.8, 4800, 989, 450, 3e-6),
    Gpu("H100", 79.2, 3350, 989, 450, 3e-6),
    Gpu("A100-80GB", 79.2, 2039, 312, 300, 3e-6),
    Gpu("A100-40GB", 39.4, 1555, 312, 300, 3e-6),
    Gpu("L40S", 44.4, 864, 362, 32, 10e-6),
    Gpu("L4", 22.0, 300, 121, 32, 10e-6),
)


def find_gpu(name: str) -> Gpu:
    wanted = "".join(filter(str.isalnum, name.upper()))
    if not (gpu := next((each for each in GPUS if each.name.replace("-", "") == wanted), None)):
        known = ", ".join(each.name for each in GPUS)
        raise StartupError(f"--gpu {name!r:.40} is not known. Use one of {known}, or a --profile of your own.")
    return gpu


def calculate_costs(spec: ModelSpec, gpu: Gpu, link_gb_per_s: float, kv_bytes: int) -> Costs:
    byte_s = 1 / (1e9 * gpu.memory_gb_per_s * _MEMORY_SHARE)
    product_s = 2 / (1e12 * gpu.tflop_per_s * _ARITHMETIC_SHARE)
    layers, table = len(spec.layers), spec.vocab_size * spec.hidden_size
    tables = table * (1 if spec.tied_embeddings else 2)
    routing = next((layer.mlp.routing for layer in spec.layers if layer.mlp.routing), None)
    share = routing.active / routing.experts if routing and routing.active < routing.experts else 0
    table_bytes, dense, experts = spec.weight_bytes(_ITEM_BYTES)
    head = table_bytes * table / spec.weight_counts.tables  # The other tables are only looked up.
    window = spec.window
    (kv_items, kv_share), (query_items, query_share) = _attended(spec, math.prod), _attended(spec, itemgetter(1))
    stored_items = sum(math.prod(spec.heads_of(spec.layers[index].attention)) for index in spec.kv_layers)
    return Costs(
        step_s=(head + dense + experts * (not share)) * byte_s + layers * _LAYER_S,
        token_s=(spec.active_parameter_count - tables) * product_s,
        prefill_pair_s=2 * spec.heads * query_items * product_s,
        decode_context_s=kv_bytes * (kv_items / stored_items) * byte_s,  # Layers that share KV each read it.
        sample_s=table * product_s + _SEQUENCE_S,
        transfer_token_s=kv_bytes / (1e9 * link_gb_per_s),
        all_reduce_s=2 * layers * gpu.hop_s,
        all_reduce_token_s=2 * layers * spec.hidden_size * _ITEM_BYTES / (1e9 * gpu.peer_gb_per_s * _PEER_SHARE),
        kv_heads=min(heads.kv_heads for heads in spec.head_kinds),
        experts_s=experts * bool(share) * byte_s,
        expert_share=share,
        state_s=2 * state.slot_bytes * byte_s if (state := spec.state_shape) else 0,
        state_tokens=-(-state.slot_bytes // kv_bytes) if state else 0,
        window_tokens=window.tokens if window else 0,
        window_share=kv_share,
        window_pair_share=query_share if query_share != kv_share else 0,
    )


def _attended(spec: ModelSpec, size_of: Callable[[tuple[int, int]], int]) -> tuple[int, float]:
    """The sum of a size of the heads over the layers that attend, and the share of it that has a window."""
    readers = (
        each for index, each in enumerate(spec.layers) if each.attention.kv_from is not None or index in spec.kv_layers
    )
    sizes = [(size_of(spec.heads_of(layer.attention)), layer.attention.window) for layer in readers]
    total = sum(size for size, _ in sizes)
    return total, sum(size for size, window in sizes if window) / total
