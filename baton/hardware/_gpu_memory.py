"""What a node needs on a GPU beside its weights and its KV pool. The launcher asks, so this imports no torch."""

from typing import NamedTuple

from baton.core import GraphRule
from baton.models import MlpSpec, ModelSpec, RecurrenceSpec

STAGING_SLOTS, STAGING_SLOT_MIB = 12, 16  # The buffer through which NIXL moves KV.
WIDENED_BYTES = 128 << 20  # Of a quantised matrix, that a large step holds in the model's dtype at once.

_MIB = 1 << 20
_PROCESS_BYTES = 768 * _MIB  # The CUDA context, loaded kernels, cuBLAS's workspaces, and KV frames in passing.
_NCCL_BYTES = 512 * _MIB
_GRAPH_BYTES = 32 * _MIB  # What the driver keeps for one graph, and the whole segments that its pool is made of.
_LOGITS = 1 << 23  # How many the host samples from at once.
_DRAW_BYTES = 13  # For each logit of a draw: a float64 score, a float32 weight and a bit of a mask.
_LOGPROB_BYTES = 28
_FRAGMENTATION = 1.25


class SamplerRows(NamedTuple):
    """How many rows, each as wide as the vocabulary, a GPU holds at once."""

    logits: int  # One read of the head serves these. Scoring a long prompt in one go would take gigabytes.
    histories: int  # Of int32, for the penalties. They are allocated once.
    draws: int = 128  # A row has one program, and this is about a large GPU's number of processors.
    logprobs: int = 32

    @classmethod
    def of(cls, budget: int, sequences: int) -> "SamplerRows":
        """Past 256 rows, the head's arithmetic takes longer than reading it."""
        logits = min(budget, max(64, sequences), 256)
        return cls(logits, max(logits, min(budget, sequences)))


def logit_rows(vocab_size: int) -> int:
    """The rows of logits that exist at once where the host samples."""
    return max(1, _LOGITS // vocab_size)


def reserve_bytes(
    spec: ModelSpec, dtype: str, budget: int, graphs: GraphRule, ranks: int = 1, sequences: int = 256
) -> int:
    """For one rank. `spec` is its share of the model, with the whole vocabulary. No step exceeds `budget` tokens."""
    buckets, rows = graphs.buckets(budget), SamplerRows.of(budget, sequences)
    # Graphs share one pool, which the largest sizes if it comes first. Otherwise each may add to it.
    tensors = activation_bytes(spec, dtype, budget + sum(buckets))
    tensors += sampler_bytes(spec.vocab_size, spec.kv_shape(dtype).item_bytes, rows)
    tensors += WIDENED_BYTES if spec.quantisation else 0
    fixed = _PROCESS_BYTES + _NCCL_BYTES * (ranks > 1) + _GRAPH_BYTES * len(buckets)
    return fixed + history_bytes(spec.vocab_size, rows) + int(tensors * _FRAGMENTATION)


def second_model_bytes(spec: ModelSpec, dtype: str, budget: int, graphs: GraphRule, sequences: int) -> int:
    """As `reserve_bytes`, for a whole model in a process that has one already."""
    return reserve_bytes(spec, dtype, budget, graphs, 1, sequences) - _PROCESS_BYTES


def activation_bytes(spec: ModelSpec, dtype: str, tokens: int) -> int:
    """A layer's results are still held while the next layer makes its own, so most count twice."""
    dims = [head_dim for _, head_dim in spec.head_kinds]
    queries, keys = spec.heads * max(dims), max(kv_heads * head_dim for kv_heads, head_dim in spec.head_kinds)
    mlp = max(_mlp_width(layer.mlp, spec.hidden_size) for layer in spec.layers)
    narrow = 4 * spec.hidden_size + 2 * (queries + 2 * keys) + 3 * spec.heads * sum(dims) + mlp
    if spec.recurrence:
        narrow += _recurrence_width(spec.recurrence) + 2 * queries  # The second is for the gates of attention.
    # The residual stream, RoPE's angles and what makes the layers' own inputs, in float32.
    wide = 2 * spec.hidden_size + 2 * max(dims) * len(spec.ropes) + 2 * len(spec.layers) * spec.layer_input_size
    return tokens * (narrow * spec.kv_shape(dtype).item_bytes + wide * 4)


def _recurrence_width(spec: RecurrenceSpec) -> int:
    """Its inputs, convolved and not, and its results. Chunking adds a state and a system for each 64 tokens."""
    keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
    chunked = 3 * values + spec.value_heads * (spec.key_dim + 3 * 64) + values * spec.key_dim // 64
    return 4 * keys + 6 * values + chunked


def _mlp_width(mlp: MlpSpec, hidden_size: int) -> int:
    """A mixture has a row of its own, with an input and a result, for each expert that a token goes to."""
    if not mlp.routing:
        return 5 * mlp.width
    shared = _mlp_width(mlp.shared, hidden_size) + 4 * hidden_size if mlp.shared else 0
    return shared + mlp.routing.active * (5 * mlp.width + 2 * hidden_size) + 4 * mlp.routing.experts


def sampler_bytes(vocab_size: int, item_bytes: int, rows: SamplerRows) -> int:
    """Logits exist up to four times while ranks join theirs: the last group's, a rank's, all parts, and the whole."""
    logits = rows.logits * item_bytes
    work = max(min(rows.logits, rows.draws) * _DRAW_BYTES, min(rows.logits, rows.logprobs) * _LOGPROB_BYTES)
    return vocab_size * max(4 * logits, logits + work)


def history_bytes(vocab_size: int, rows: SamplerRows) -> int:
    return rows.histories * vocab_size * 4
