"""The terms in which a family describes its decoder: what each layer computes, and what its tensors are called."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from baton.models._rope import RopeSpec


class Activation(NamedTuple):
    """Every gated activation is g * sigmoid(slope * g + cubic * g**3) * (u + offset).

    The gate g is first held below `limit`, and u within plus and minus `limit`.
    """

    slope: float = 1.0
    cubic: float = 0.0
    offset: float = 0.0
    limit: float = math.inf


SILU = Activation()
GELU_TANH = Activation(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))


class Heads(NamedTuple):
    kv_heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    rope: RopeSpec
    scale: float  # Of the scores.
    window: int | None = None  # How many tokens a query sees, itself included.
    soft_cap: float | None = None  # A scaled score s becomes cap * tanh(s / cap).
    sinks: bool = False  # Each head has a learnt score that joins its softmax, with no value.
    qk_norm: Literal["each head", "all heads"] | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    heads: Heads | None = None  # Where they are not the decoder's.
    value_norm: bool = False  # An RMSNorm with no weight, over each head of the values.
    keys_as_values: bool = False  # One projection gives both, before their norms and RoPE.
    kv_from: int | None = None  # An earlier layer, whose KV this one reads. It then computes none.
    gated: bool = False  # Each query is stored with a gate, whose sigmoid multiplies the head's result.

    @property
    def kv_projections(self) -> int:
        """How many follow that of the queries."""
        return 0 if self.kv_from is not None else 1 if self.keys_as_values else 2


class RecurrenceSpec(NamedTuple):
    """Gated DeltaNet. Queries, keys and values go through a causal convolution, and then into a matrix for each head.

    The state of a key head is, in float32, a [key_dim, value_dim] matrix for each value head of its group. The last
    `taps - 1` inputs of the convolution follow, oldest first. Each is the query, the key and the group's values.
    """

    key_heads: int
    group: int  # The value heads that share a key head.
    key_dim: int
    value_dim: int
    taps: int
    stored_by_key_head: bool = False  # The input projections are fused, with each key head's outputs together.

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.group

    @property
    def channels(self) -> int:
        """Of the convolution, for one key head."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def matrix_floats(self) -> int:
        return self.group * self.key_dim * self.value_dim

    @property
    def state_floats(self) -> int:
        return self.matrix_floats + (self.taps - 1) * self.channels


class Routing(NamedTuple):
    """A token goes to the `active` experts with the highest scores, which a softmax turns into their weights."""

    experts: int
    active: int
    renormalised: bool = True  # The softmax is over the chosen experts, and otherwise over all.


@dataclass(frozen=True, slots=True)
class MlpSpec:
    width: int  # Of each expert, in a mixture.
    activation: Activation
    bias: bool = False  # Of a router too.
    routing: Routing | None = None
    shared: "MlpSpec | None" = None  # A plain MLP beside the experts, which every token goes through.
    gates_shared: bool = False  # The sigmoid of one more projection multiplies that MLP's result.


class Norms(NamedTuple):
    """The names of the RMSNorms that a layer has. One after a sublayer comes before the residual sum."""

    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


class Branches(NamedTuple):
    """The tensors of a mixture whose shared MLP, experts and router each norm the stream for themselves."""

    before_shared: str
    after_shared: str
    before_experts: str
    after_experts: str
    before_router: str  # The result is also divided by the root of its width.
    expert_gains: str  # Each multiplies its expert's result.


@dataclass(frozen=True, slots=True)
class LayerSpec:
    attention: AttentionSpec
    mlp: MlpSpec
    norms: Norms = field(default_factory=Norms)
    branches: Branches | None = None
    scaled: bool = False  # It ends by multiplying the whole stream by a stored number.
    is_recurrent: bool = False  # The decoder's `recurrence` takes the place of `attention`.


class Stored(NamedTuple):
    """Where a projection lies, within its layer's tensors.

    There is a module for each of its parts, such as the gate and the up projection, or one that holds them all. An
    expert's modules have `{expert}` in their names, or else hold every expert, along a first axis.
    """

    modules: tuple[str, ...]
    weight: str = ".weight"
    bias: str = ".bias"
    interleaved: bool = False  # The parts alternate, and otherwise follow one another.
    transposed: bool = False  # The weight is [inputs, outputs].


class Names(NamedTuple):
    qkv: Stored = Stored(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"))
    output: Stored = Stored(("self_attn.o_proj",))
    gate_up: Stored = Stored(("mlp.gate_proj", "mlp.up_proj"))
    down: Stored = Stored(("mlp.down_proj",))
    router: Stored = Stored(("mlp.gate",))
    expert_gate_up: Stored = Stored(("mlp.experts.{expert}.gate_proj", "mlp.experts.{expert}.up_proj"))
    expert_down: Stored = Stored(("mlp.experts.{expert}.down_proj",))
    shared_gate_up: Stored = Stored(("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"))
    shared_down: Stored = Stored(("mlp.shared_expert.down_proj",))


class QueryScaling(NamedTuple):
    """The query at position p is multiplied by 1 + beta * ln(1 + p // period)."""

    beta: float
    period: int


@dataclass(frozen=True, kw_only=True)
class Decoder:
    """Some layers may have one other kind of `Heads`, whose KV heads divide the decoder's."""

    layers: tuple[LayerSpec, ...]
    vocab_size: int
    max_model_len: int
    hidden_size: int
    heads: int
    kv_heads: int
    head_dim: int
    tied_embeddings: bool
    norm_eps: float
    norm_offset: float = 0.0  # Is added to every norm's stored weight.
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None  # A soft cap, as in attention.
    query_scaling: QueryScaling | None = None
    layer_input_size: int = 0  # Each token then has an embedding for each layer too, as in Gemma 4.
    recurrence: RecurrenceSpec | None = None
    names: Names = field(default_factory=Names)
    other_names: Names | None = None  # Where some releases stack a layer's experts in one tensor, and some do not.

    @property
    def kv_layers(self) -> tuple[int, ...]:
        """The layers that write KV, in the order of their places in the cache."""
        attending = ((index, layer) for index, layer in enumerate(self.layers) if not layer.is_recurrent)
        return tuple(index for index, layer in attending if layer.attention.kv_from is None)

    @property
    def recurrent_layers(self) -> tuple[int, ...]:
        """In the order of their places in a state."""
        return tuple(index for index, layer in enumerate(self.layers) if layer.is_recurrent)

    def cache_place(self, index: int) -> int:
        """Of the KV that a layer reads."""
        source = self.layers[index].attention.kv_from
        return self.kv_layers.index(index if source is None else source)

    def heads_of(self, attention: AttentionSpec) -> Heads:
        return attention.heads or Heads(self.kv_heads, self.head_dim)

    @property
    def head_kinds(self) -> list[Heads]:
        """Each once, with the decoder's own first."""
        others = (layer.attention.heads for layer in self.layers if layer.attention.heads)
        return list(dict.fromkeys([Heads(self.kv_heads, self.head_dim), *others]))
