"""The memory that a model's weights take, which depends on how each kind of matrix is quantised."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from baton.core import Shard
from baton.models._decoder import Decoder
from baton.models._header import StoredTensor
from baton.models._tensors import Weight, layer_weights, model_weights, weights_in
from baton.models.quantisation import PLAIN, Form, Kinds, Size, fused


def weight_counts(model: Decoder) -> Kinds[int]:
    """Vectors count as dense."""
    counts = Counter[str]()
    alike = {model.layers.index(layer): count for layer, count in Counter(model.layers).items()}
    for kind, weight, times in _weights(model, alike):
        counts["dense" if kind == "plain" else kind] += times * math.prod(weight.shape)
    return Kinds(*(counts[kind] for kind in Kinds._fields))


def stored_sizes(model: Decoder, tensors: Mapping[str, StoredTensor]) -> Kinds[Size]:
    """The mean of each kind."""
    counts, bits, numbers = (dict.fromkeys(Kinds._fields, 0.0) for _ in range(3))
    for kind, weight, _ in _weights(model, dict.fromkeys(range(len(model.layers)), 1)):
        form = None if kind == "plain" else fused([_form(tensors.get(piece.name)) for piece in weight.pieces])
        kind, size, count = "dense" if kind == "plain" else kind, form.size if form else PLAIN, math.prod(weight.shape)
        counts[kind] += count
        bits[kind] += count * size.bits
        numbers[kind] += count * size.numbers
    return Kinds(*(Size(bits[kind] / n, numbers[kind] / n) if n else PLAIN for kind, n in counts.items()))


def _form(tensor: StoredTensor | None) -> Form | None:
    return tensor.scheme.form if tensor and tensor.scheme else None


def _weights(model: Decoder, layers: Mapping[int, int]) -> Iterator[tuple[str, Weight, int]]:
    """Each weight with its kind, and with how many layers it stands for."""

    def of_kind(kind: str, tree: object, times: int = 1) -> Iterator[tuple[str, Weight, int]]:
        return ((kind if len(weight.shape) > 1 else "plain", weight, times) for weight in weights_in(tree))

    outer = model_weights(model, Shard())
    yield from of_kind("tables", outer._replace(layer_inputs=outer.layer_inputs[:1]))
    yield from of_kind("dense", outer.layer_inputs[1:])
    for index, times in layers.items():
        weights = layer_weights(model, index, Shard())
        yield from of_kind("plain", weights.router, times)
        yield from of_kind("experts" if weights.router else "dense", (weights.gate_up, weights.down), times)
        yield from of_kind("dense", weights._replace(router=None, gate_up=(), down=()), times)
