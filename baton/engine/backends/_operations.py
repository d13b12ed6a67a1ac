"""The operations that the model is written in. Activations have one row for each token.

The residual stream is float32. So is all else, except that the Triton back end keeps the rest in the cache's dtype.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from baton.engine._batch import Batch
from baton.engine.quantised import Quantised
from baton.models import Activation, Routing


class Matrix(NamedTuple):
    """Weights that have not been read. A back end that finds them already packed never reads them."""

    names: tuple[str, ...]  # Of the stored tensors that it is made of.
    shape: tuple[int, int]  # Outputs, inputs.
    dtype: torch.dtype  # bfloat16 if the whole checkpoint is, and else float32. Either holds every value exactly.
    read: Callable[[], Tensor]  # The result may be a view of a file. Copy it to keep it.
    quantised: Quantised | None = None  # The same values as codes, for a back end that can keep them so.


class Linear(Protocol):
    """A projection, which owns its weights in whatever form suits it."""

    def __call__(self, x: Tensor, /) -> Tensor:
        """[rows, inputs] to [rows, outputs]."""


class Table(Linear, Protocol):
    """A projection whose rows can be read back, so that tied embeddings are held once."""

    def lookup(self, rows: Tensor) -> Tensor: ...


class Stack(NamedTuple):
    """Projections of one shape: one for each expert, or a router's single one."""

    weights: list[Matrix]
    biases: Tensor | None  # [projections, outputs], in float32 on the device.


class Experts(Protocol):
    def __call__(self, x: Tensor, scored: Tensor | None = None, gains: Tensor | None = None, /) -> Tensor:
        """The router reads `scored`, if that is given, in place of `x`. `gains` multiply each expert's result."""


class LoraBank(NamedTuple):
    """One projection's share of every slot for a LoRA adapter. Its parts, such as q, k and v, each have their own A.

    A rank is a multiple of 4, and 0 where the adapter leaves the part alone. Beyond it, `a` and `b` may hold anything.
    """

    a: Tensor  # [slots, parts, most rank, inputs]
    b: Tensor  # [slots, most rank, outputs], with the scale in it.
    ranks: Tensor  # [slots, parts], in int32.
    edges: Tensor  # [parts + 1], in int32: where each part's outputs start, and where the last's end.


class HeadNorms(NamedTuple):
    """The weights of an RMSNorm over the queries, and of one over the keys."""

    query: Tensor
    key: Tensor


class Angles(NamedTuple):
    """What depends on a step's positions. RoPE turns value i of every head with value i + head_dim / 2."""

    cos: Tensor  # [kinds of RoPE, rows, half the widest head]. A narrower head takes the first ones.
    sin: Tensor
    query_scales: Tensor | None = None  # [rows]


class AttentionLayer(NamedTuple):
    """A score is scale * query_scale * (query . key), and then soft_cap * tanh(score / soft_cap)."""

    number: int  # Its place in the cache.
    scale: float
    rope: int = 0  # Which of the angles it takes.
    norms: HeadNorms | None = None  # Each [head_dim], over each head alone, before RoPE.
    window: int | None = None  # The query at p sees p - window + 1 to p. Slots before that may hold anything.
    soft_cap: float | None = None
    sinks: Tensor | None = None  # [heads]. exp(sink) joins each softmax's sum, neither scaled nor capped.
    kv_projections: int = 2  # With 1, the keys are the values too. With 0, another layer has written the KV.
    value_norm: bool = False  # An RMSNorm with no weight, over each head alone.


class Attention(Protocol):
    """Attention for one batch."""

    def __call__(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Apply RoPE, write the keys and values to the cache, and attend. `qkv` may be overwritten.

        [rows, (heads + kv_projections * kv_heads) * head_dim] to [rows, heads * head_dim]. The KV heads and
        their size are those of the layer's place in the cache.
        """


class RecurrentLayer(NamedTuple):
    number: int  # Its place in a state.
    taps: Tensor  # [taps, all the queries, keys and values], with the oldest token's first.
    rates: Tensor  # [value heads]. A token multiplies the state by exp(-rate * softplus(time + bias)).
    biases: Tensor
    norm: Tensor  # [value_dim], over each head of the result.


class Recurrence(Protocol):
    """Gated DeltaNet for one batch."""

    def __call__(self, layer: RecurrentLayer, x: Tensor, gates: Tensor) -> Tensor:
        """Take each span's state through its rows, and return [rows, value heads * value_dim].

        A row of `x` has all the queries, the keys, the values, and then the SiLU gates of the result. One of `gates`
        has each value head's strength, before its sigmoid, and then each one's time. For a token, the state S decays,
        takes on key * strength * (value - key S), and answers query S.
        """


class Backend(Protocol):
    def linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        """Every node of a model must ask for the same projections and tables in the same order."""

    def table(self, weight: Matrix) -> Table: ...

    def mixture(self, router: Stack, gate_up: Stack, down: Stack, routing: Routing, activation: Activation) -> Experts:
        """A whole mixture of experts, from [rows, hidden] to the same: each row's weighted sum of its experts' MLPs.

        The router's scores are float32. A call reads only the experts that its rows choose.
        """

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> Tensor:
        """Add its adapter's B A x to each row of a projection's result, in place, and return `out`.

        `slots` is int32, with at least an entry for each row, and -1 for the base model. Only its values vary by step.
        """

    def add_norm(self, stream: Tensor, delta: Tensor | None, weight: Tensor | None, factor: float = 1.0) -> Tensor:
        """Add `delta` to the residual stream in place, and return the stream's RMSNorm, or with no `weight` its copy.

        With no `delta`, `stream` may be any activation. That is how a sublayer's result is normed. With one,
        `factor` multiplies the stream after the sum.
        """

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        """[rows, 2 * width], with the gates first, to [rows, width]."""

    def mean_squares(self, qkv: Tensor) -> Tensor:
        """[rows, 2], in float32: over all of a row's queries, and over all of its keys."""

    def norm_across_heads(self, qkv: Tensor, squares: Tensor, ranks: int, norms: HeadNorms) -> Tensor:
        """Finish an RMSNorm over all the queries, and one over all the keys, in place, and return `qkv`.

        `squares` is `mean_squares` summed over so many ranks. The weights are as wide as this rank's queries and keys.
        """

    def attention(self, batch: Batch, angles: Angles) -> Attention:
        """Prepare what every layer of a step shares."""

    def recurrence(self, batch: Batch) -> Recurrence:
        """The same for the recurrent layers, if the model has any."""

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """x * sigmoid(gates). A row has a gate for each value, or one for all."""


@runtime_checkable
class Replaying(Protocol):
    """A back end that can repeat the calls of an earlier step, without Python between them."""

    def replay(self, batch: Batch, layers: Callable[[Tensor], Tensor], stream: Tensor) -> Tensor | None:
        """Return `layers(stream)`, which lasts until the next step, or None if the caller must compute it."""
