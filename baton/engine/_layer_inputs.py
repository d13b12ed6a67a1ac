"""Gemma 4's inputs for each layer: small embeddings of a token, which every layer gates and adds to the stream."""

import torch
from torch import Tensor

from baton.engine._loader import Loader
from baton.models import Projection, Weight, layer_weights


class LayerInputs:
    """It calls torch between the back end's operations. A CUDA graph captures that, but a CPU cannot replay it."""

    def __init__(self, load: Loader, weights: tuple[Weight, ...]) -> None:
        table, projection, norm = weights
        self._spec = spec = load.spec
        self._backend = load.backend
        self._table, self._norm = load.table(table), load.norm(norm)
        self._project = load.linear(Projection(projection, None))
        own = (layer_weights(spec, index, load.split.shard).layer_input for index in range(len(spec.layers)))
        self._layers = [
            (load.linear(Projection(gate, None)), load.linear(Projection(widen, None)), load.norm(after))
            for gate, widen, after in own
        ]

    def of(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """[rows, layers, size]."""
        size, add_norm = self._spec.layer_input_size, self._backend.add_norm
        projected = self._project(add_norm(embedded, None, None)).mul_(self._spec.hidden_size**-0.5)
        normed = add_norm(projected.view(-1, size), None, self._norm)
        both = normed.add_(self._table.lookup(tokens).view(-1, size), alpha=size**0.5).mul_(0.5**0.5)
        return both.view(len(tokens), -1, size)

    def delta(self, index: int, stream: Tensor, inputs: Tensor) -> Tensor:
        """What joins the stream at the end of a layer."""
        (gate, widen, norm), backend = self._layers[index], self._backend
        gate_up = torch.cat([gate(stream), inputs[:, index]], dim=1)
        return backend.add_norm(widen(backend.activate(gate_up, self._spec.layers[index].mlp.activation)), None, norm)
