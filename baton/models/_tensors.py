"""Which parts of which stored tensors make each of a rank's weights. Loading, checking and sizing all go by this.

Ranks divide a model as in Megatron-LM. Each holds some outputs of the q, k, v, gate and up projections, and the
matching inputs of the two that follow them, whose results are then summed over the ranks. Every expert is divided so.
A rank also holds some rows of the embedding and of the head, and some key heads of a recurrent layer.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from baton.core import Shard
from baton.models._decoder import Branches, Decoder, MlpSpec, Names, RecurrenceSpec, Stored

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"

_Rows = tuple[str, int, slice]  # A module, the number of its outputs, and some of them.


class Piece(NamedTuple):
    name: str
    shape: tuple[int, ...]  # Of the whole stored tensor.
    part: tuple[int | slice, ...]


@dataclass(frozen=True, slots=True)
class Weight:
    """A vector, or a matrix of [outputs, inputs]. Its pieces, each transposed if need be, lie end to end."""

    shape: tuple[int, ...]
    pieces: tuple[Piece, ...]
    transposed: bool = False
    order: tuple[int, ...] | None = None  # In which the outputs are then put.


class Projection(NamedTuple):
    weight: Weight
    bias: Weight | None


class ModelWeights(NamedTuple):
    embedding: Weight
    head: Weight | None  # Unless it is tied.
    norm: Weight
    layer_inputs: tuple[Weight, ...] = ()  # Their table, their projection from the embedding, and its norm.


class LayerWeights(NamedTuple):
    norms: tuple[Weight | None, ...]  # In the order of `Norms`.
    qkv: Projection
    qk_norms: tuple[Weight, ...]  # The queries' and, if the layer computes any, the keys'.
    sinks: Weight | None
    output: Projection
    router: Projection | None
    gate_up: tuple[Projection, ...]  # One for each expert. A plain MLP is as one expert.
    down: tuple[Projection, ...]
    shared: tuple[Projection, ...] = ()  # The `gate_up` and the `down` of an MLP beside the experts.
    branches: tuple[Weight, ...] = ()  # In the order of `Branches`.
    layer_input: tuple[Weight, ...] = ()  # Its gate, its projection and its norm. Every rank has them whole.
    scale: Weight | None = None
    gates: Projection | None = None  # Of attention's result, or those that a `Recurrence` takes.
    shared_gate: Projection | None = None
    recurrence: tuple[Weight, ...] = ()  # The convolution, the logs of the rates of decay, their biases, and the norm.


class _Cut(NamedTuple):
    """A rank's share of one side of a tensor."""

    total: int
    own: range

    @classmethod
    def whole(cls, total: int) -> "_Cut":
        return cls(total, range(total))

    def times(self, unit: int) -> "_Cut":
        return _Cut(self.total * unit, range(self.own.start * unit, self.own.stop * unit))

    def at(self, first: int = 0, step: int = 1) -> slice:
        return slice(first + self.own.start * step, first + self.own.stop * step, step)


def model_weights(model: Decoder, shard: Shard) -> ModelWeights:
    words, hidden = _Cut(model.vocab_size, shard.part(model.vocab_size)), _Cut.whole(model.hidden_size)
    head = None if model.tied_embeddings else _plain(HEAD, words, hidden)
    one, every = (_Cut.whole(count * model.layer_input_size) for count in (1, len(model.layers)))
    layer_inputs = (
        _plain("model.embed_tokens_per_layer.weight", words, every),
        _plain("model.per_layer_model_projection.weight", every, hidden),
        _plain("model.per_layer_projection_norm.weight", one),
    )
    return ModelWeights(
        _plain(EMBEDDING, words, hidden), head, _plain(FINAL_NORM, hidden), layer_inputs if one.total else ()
    )


def layer_weights(model: Decoder, index: int, shard: Shard) -> LayerWeights:
    layer, names, prefix = model.layers[index], model.names, f"model.layers.{index}."
    attention, mlp, (kv_heads, dim) = layer.attention, layer.mlp, model.heads_of(layer.attention)
    hidden, inner = _Cut.whole(model.hidden_size), _Cut(mlp.width, shard.part(mlp.width))
    heads = _Cut(model.heads, shard.part(model.heads))
    queries, keys = heads.times(dim), _Cut(kv_heads, shard.kv_heads(kv_heads)).times(dim)
    first_rank = shard.rank == 0  # The sum over the ranks must hold a bias once.

    def paired(weight: Weight, turning: int) -> Weight:
        return replace(weight, order=_pair_order(weight.shape[0], turning, dim, attention.rope.dims))

    parts = [queries, *[keys] * attention.kv_projections]
    qkv = names.qkv._replace(modules=names.qkv.modules[: len(parts)])
    weight, bias = _projection(prefix, qkv, parts, hidden, attention.qkv_bias)
    gates = None
    if attention.gated:
        own, gated = _by_head(prefix + qkv.modules[0], heads, [dim, dim])
        others = [(prefix + module, keys.total, keys.at()) for module in qkv.modules[1:]]
        (weight, bias), gates = (_of_rows(rows, hidden, attention.qkv_bias) for rows in (own + others, gated))
    turning = sum(len(part.own) for part in parts[:2])
    normed = {
        "each head": {"q": _Cut.whole(dim), "k": _Cut.whole(dim)},
        "all heads": {"q": queries, "k": keys},
        None: {},
    }

    experts = [(each, mlp.routing.experts) for each in range(mlp.routing.experts)] if mlp.routing else [None]
    gate_up, down = (names.expert_gate_up, names.expert_down) if mlp.routing else (names.gate_up, names.down)
    shared_gate = [(f"{prefix}mlp.shared_expert_gate", 1, slice(0, 1, 1))]
    weights = LayerWeights(
        norms=tuple(_plain(f"{prefix}{name}.weight", hidden) if name else None for name in layer.norms),
        qkv=Projection(paired(weight, turning), bias and paired(bias, turning)),
        qk_norms=tuple(
            paired(_plain(f"{prefix}self_attn.{kind}_norm.weight", cut), len(cut.own))
            for kind, cut in list(normed[attention.qk_norm].items())[: len(parts)]
        ),
        sinks=_plain(f"{prefix}self_attn.sinks", heads) if attention.sinks else None,
        output=_projection(prefix, names.output, [hidden], queries, attention.output_bias and first_rank),
        router=_projection(prefix, names.router, [_Cut.whole(len(experts))], hidden, mlp.bias) if mlp.routing else None,
        gate_up=tuple(_projection(prefix, gate_up, [inner, inner], hidden, mlp.bias, each) for each in experts),
        down=tuple(_projection(prefix, down, [hidden], inner, mlp.bias and first_rank, each) for each in experts),
        shared=_shared_mlp(prefix, names, mlp.shared, hidden, shard) if mlp.shared else (),
        branches=_branches(prefix, layer.branches, hidden, len(experts)) if layer.branches else (),
        layer_input=_layer_input(prefix, _Cut.whole(model.layer_input_size), hidden) if model.layer_input_size else (),
        scale=_plain(f"{prefix}layer_scalar", _Cut.whole(1)) if layer.scaled else None,
        gates=gates,
        shared_gate=_of_rows(shared_gate, hidden) if mlp.gates_shared else None,
    )
    if layer.is_recurrent and model.recurrence:
        return _recurrent(weights, f"{prefix}linear_attn.", model.recurrence, hidden, shard)
    return weights


def weights_in(tree: object) -> Iterator[Weight]:
    """All those within nested tuples."""
    if isinstance(tree, Weight):
        yield tree
    elif isinstance(tree, tuple):
        for branch in tree:
            yield from weights_in(branch)


def stored_shapes(model: Decoder) -> dict[str, tuple[int, ...]]:
    """Every tensor that the model reads."""
    layers = (layer_weights(model, index, Shard()) for index in range(len(model.layers)))
    weights = weights_in((model_weights(model, Shard()), *layers))
    return {piece.name: piece.shape for weight in weights for piece in weight.pieces}


def _recurrent(others: LayerWeights, prefix: str, spec: RecurrenceSpec, hidden: _Cut, shard: Shard) -> LayerWeights:
    """Put a recurrence in the place of attention. Its inputs get one order, however they are stored."""
    key_heads = _Cut(spec.key_heads, shard.part(spec.key_heads))
    keys, heads = key_heads.times(spec.key_dim), key_heads.times(spec.group)
    values, channels = heads.times(spec.value_dim), spec.key_heads * spec.channels
    convolved = [keys.at(), keys.at(keys.total), values.at(2 * keys.total)]
    if spec.stored_by_key_head:
        widths = [spec.key_dim] * 2 + [spec.group * spec.value_dim] * 2
        inputs = list(chain(*_by_head(f"{prefix}in_proj_qkvz", key_heads, widths)))
        gates = list(chain(*_by_head(f"{prefix}in_proj_ba", key_heads, [spec.group] * 2)))
    else:
        inputs = [(f"{prefix}in_proj_qkv", channels, rows) for rows in convolved]
        inputs.append((f"{prefix}in_proj_z", values.total, values.at()))
        gates = [(f"{prefix}in_proj_{kind}", heads.total, heads.at()) for kind in "ba"]
    taps = tuple(Piece(f"{prefix}conv1d.weight", (channels, 1, spec.taps), (rows,)) for rows in convolved)
    return others._replace(
        qkv=_of_rows(inputs, hidden),
        qk_norms=(),
        output=_projection(prefix, Stored(("out_proj",)), [hidden], values, has_bias=False),
        gates=_of_rows(gates, hidden),
        recurrence=(
            Weight((len(key_heads.own) * spec.channels, 1, spec.taps), taps),
            _plain(f"{prefix}A_log", heads),
            _plain(f"{prefix}dt_bias", heads),
            _plain(f"{prefix}norm.weight", _Cut.whole(spec.value_dim)),
        ),
    )


def _by_head(module: str, heads: _Cut, widths: list[int]) -> list[list[_Rows]]:
    """The rows of each part, in a module that has all the parts of one head, and then those of the next."""
    step = sum(widths)
    return [
        [(module, heads.total * step, slice(head * step + start, head * step + stop, 1)) for head in heads.own]
        for start, stop in pairwise(accumulate(widths, initial=0))
    ]


def _of_rows(rows: list[_Rows], inputs: _Cut, has_bias: bool = False) -> Projection:
    outputs = sum(own.stop - own.start for _, _, own in rows)
    weight = tuple(Piece(f"{module}.weight", (total, inputs.total), (own, inputs.at())) for module, total, own in rows)
    bias = tuple(Piece(f"{module}.bias", (total,), (own,)) for module, total, own in rows)
    return Projection(Weight((outputs, len(inputs.own)), weight), Weight((outputs,), bias) if has_bias else None)


def _shared_mlp(prefix: str, names: Names, mlp: MlpSpec, hidden: _Cut, shard: Shard) -> tuple[Projection, ...]:
    inner = _Cut(mlp.width, shard.part(mlp.width))
    return (
        _projection(prefix, names.shared_gate_up, [inner, inner], hidden, mlp.bias),
        _projection(prefix, names.shared_down, [hidden], inner, mlp.bias and shard.rank == 0),
    )


def _branches(prefix: str, names: Branches, hidden: _Cut, experts: int) -> tuple[Weight, ...]:
    *norms, gains = names
    return (*(_plain(prefix + name, hidden) for name in norms), _plain(prefix + gains, _Cut.whole(experts)))


def _layer_input(prefix: str, inner: _Cut, hidden: _Cut) -> tuple[Weight, ...]:
    return (
        _plain(f"{prefix}per_layer_input_gate.weight", inner, hidden),
        _plain(f"{prefix}per_layer_projection.weight", hidden, inner),
        _plain(f"{prefix}post_per_layer_input_norm.weight", hidden),
    )


def _plain(name: str, *sides: _Cut) -> Weight:
    piece = Piece(name, tuple(side.total for side in sides), tuple(side.at() for side in sides))
    return Weight(tuple(len(side.own) for side in sides), (piece,))


def _projection(
    prefix: str,
    stored: Stored,
    parts: Sequence[_Cut],
    inputs: _Cut,
    has_bias: bool,
    expert: tuple[int, int] | None = None,
) -> Projection:
    """`expert` is a number, and how many there are."""
    modules = [prefix + module.format(expert=expert and expert[0]) for module in stored.modules]
    stacked = expert if "{expert}" not in stored.modules[0] else None
    stack_shape, in_stack = (stacked[1:], stacked[:1]) if stacked else ((), ())
    totals = [part.total for part in parts]
    if len(modules) == len(parts):
        rows = [(module, part.total, part.at()) for module, part in zip(modules, parts, strict=True)]
    elif stored.interleaved:
        rows = [(modules[0], sum(totals), part.at(place, len(parts))) for place, part in enumerate(parts)]
    else:
        rows = [(modules[0], sum(totals), part.at(sum(totals[:place]))) for place, part in enumerate(parts)]

    def gathered(suffix: str, *columns: _Cut, transposed: bool = False) -> Weight:
        turn = -1 if transposed else 1
        pieces = tuple(
            Piece(
                module + suffix,
                (*stack_shape, *(total, *(side.total for side in columns))[::turn]),
                (*in_stack, *(own, *(side.at() for side in columns))[::turn]),
            )
            for module, total, own in rows
        )
        shape = (sum(len(part.own) for part in parts), *(len(side.own) for side in columns))
        return Weight(shape, pieces, transposed)

    weight = gathered(stored.weight, inputs, transposed=stored.transposed)
    return Projection(weight, gathered(stored.bias) if has_bias else None)


def _pair_order(outputs: int, turning: int, head_dim: int, rope_dims: int) -> tuple[int, ...] | None:
    """Back ends pair value i of a head with value i + head_dim / 2, so partial RoPE's pairs are moved to those places.

    The first `turning` outputs are heads of queries and keys. Both move alike, so no score changes.
    """
    if rope_dims in (0, head_dim):
        return None
    half, middle = rope_dims // 2, (rope_dims + head_dim) // 2
    head = [*range(half), *range(rope_dims, middle), *range(half, rope_dims), *range(middle, head_dim)]
    return (*(first + place for first in range(0, turning, head_dim) for place in head), *range(turning, outputs))
