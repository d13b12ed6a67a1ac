"""The memory that a model's weights take, which depends on how each kind of matrix is quantised."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from operator import add, sub
from typing import cast

from baton.core import Shard
from baton.models._decoder import Decoder
from baton.models._header import StoredTensor
from baton.models._tensors import Weight, layer_weights, model_weights, weights_in
from baton.models.quantisation import PLAIN, Form, Kinds, Quantisation, Size, fused


def weight_counts(model: Decoder) -> Kinds[int]:
    """Vectors count as dense."""
    counts = Counter[str]()
    for kind, weight, times in _weights(model, _alike(model), Shard()):
        counts["dense" if kind == "plain" else kind] += times * math.prod(weight.shape)
    return Kinds(*(counts[kind] for kind in Kinds._fields))


def stored_sizes(model: Decoder, tensors: Mapping[str, StoredTensor]) -> Kinds[Size]:
    def size(kind: str, weight: Weight) -> Size:
        form = None if kind == "plain" else fused([_form(tensors.get(piece.name)) for piece in weight.pieces])
        return form.size if form else PLAIN

    return _means(size, _weights(model, dict.fromkeys(range(len(model.layers)), 1), Shard()))


def rank_sizes(model: Decoder, quantisation: Quantisation, shard: Shard) -> Kinds[Size]:
    """More than the whole model's, where a rank has only parts of groups. That is estimated from the config's forms."""

    def added(kind: str, weight: Weight) -> Size:
        piece, side = weight.pieces[0], -2 if weight.transposed else -1
        cuts_inputs = len(piece.part) == len(piece.shape)  # A convolution is cut only by its channels.
        if cuts_inputs and (form := quantisation.forms._asdict().get(kind)):
            inputs = piece.shape[side]
            if len(own := range(inputs)[cast(slice, piece.part[side])]) < inputs:
                return Size(*map(sub, form.size_of_part(own, inputs, quantisation.act_order), form.size))
        return Size(0, 0)

    more = _means(added, _weights(model, _alike(model), shard))
    return Kinds(*(Size(*map(add, *both)) for both in zip(quantisation.sizes, more, strict=True)))


def _means(size_of: Callable[[str, Weight], Size], weights: Iterator[tuple[str, Weight, int]]) -> Kinds[Size]:
    counts, bits, numbers = (dict.fromkeys(Kinds._fields, 0.0) for _ in range(3))
    for kind, weight, times in weights:
        kind, size, count = "dense" if kind == "plain" else kind, size_of(kind, weight), times * math.prod(weight.shape)
        counts[kind] += count
        bits[kind] += count * size.bits
        numbers[kind] += count * size.numbers
    return Kinds(*(Size(bits[kind] / n, numbers[kind] / n) if n else PLAIN for kind, n in counts.items()))


def _alike(model: Decoder) -> dict[int, int]:
    """The first of each kind of layer, and how many there are."""
    return {model.layers.index(layer): count for layer, count in Counter(model.layers).items()}


def _form(tensor: StoredTensor | None) -> Form | None:
    return tensor.scheme.form if tensor and tensor.scheme else None


def _weights(model: Decoder, layers: Mapping[int, int], shard: Shard) -> Iterator[tuple[str, Weight, int]]:
    """Each weight with its kind, and with how many layers it stands for."""

    def of_kind(kind: str, tree: object, times: int = 1) -> Iterator[tuple[str, Weight, int]]:
        return ((kind if len(weight.shape) > 1 else "plain", weight, times) for weight in weights_in(tree))

    outer = model_weights(model, shard)
    yield from of_kind("tables", outer._replace(layer_inputs=outer.layer_inputs[:1]))
    yield from of_kind("dense", outer.layer_inputs[1:])
    for index, times in layers.items():
        weights = layer_weights(model, index, shard)
        yield from of_kind("plain", weights.router, times)
        yield from of_kind("experts" if weights.router else "dense", (weights.gate_up, weights.down), times)
        yield from of_kind("dense", weights._replace(router=None, gate_up=(), down=()), times)
