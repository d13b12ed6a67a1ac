"""The decoder that every family shares. From the embedding to the head, it calls nothing but the back end."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from baton.core import OnLayer
from baton.engine._batch import Batch
from baton.engine._layer_inputs import LayerInputs
from baton.engine._loader import Layer, Loader
from baton.engine._lora import Adapters
from baton.engine._rope import Rope
from baton.engine._sharding import Whole
from baton.engine._weights import Source
from baton.engine.backends import Attention, AttentionLayer, Backend, Linear, Recurrence, RecurrentLayer, Replaying
from baton.models import ModelSpec, model_weights


class Model:
    def __init__(
        self,
        spec: ModelSpec,
        source: Source,
        split: Whole,
        backend: Backend,
        device: torch.device,
        max_model_len: int,
        adapters: Adapters | None = None,
    ) -> None:
        load, weights = Loader(spec, source, split, backend, device, adapters), model_weights(spec, split.shard)
        self._spec = spec
        self._backend = backend
        # A sum over ranks is no call of the back end's, and nor is all that the layers' own inputs take.
        only_backend = split.shard.size == 1 and not weights.layer_inputs
        self._replay = backend.replay if isinstance(backend, Replaying) and only_backend else None
        self._sum_over_ranks = split.summed(lambda x: x)
        self._rope = Rope(spec, device, max_model_len)
        # The tables first: a tensor is in memory twice while it is packed, and these are the largest.
        self._embedding = load.table(weights.embedding)
        head = load.table(weights.head) if weights.head else self._embedding
        self.head = _capped(head, spec.logit_cap) if spec.logit_cap else head  # From hidden states to logits.
        self._inputs = LayerInputs(load, weights.layer_inputs) if weights.layer_inputs else None
        self._norm = load.norm(weights.norm) * spec.logit_scale
        self._layers = [load.layer(index) for index in range(len(spec.layers))]
        # The layers after this one only read KV.
        self._last_writer = max(index for index, layer in enumerate(spec.layers) if layer.attention.kv_from is None)

    def hidden_states(self, batch: Batch, on_queued: OnLayer | None = None) -> Tensor:
        """Write the batch's KV, and return [wanted rows, hidden]. A GPU may lag behind what `on_queued` hears."""
        attend = self._backend.attention(batch, self._rope(batch.positions))
        if self._last_writer < len(self._layers) - 1:
            attend = partial(_attend_from_any_rows, attend, batch)
        mix = partial(self._mix, attend, self._backend.recurrence(batch) if self._spec.recurrence else None)
        stream = self._embed(batch.tokens)  # [rows, hidden]
        hidden = self._replay(batch, partial(self._through_layers, mix), stream) if self._replay else None
        if hidden is None:
            inputs = self._inputs.of(batch.tokens, stream) if self._inputs else None
            return self._through_layers(mix, stream, inputs, batch.wanted_rows, on_queued)
        if on_queued:
            on_queued(len(self._spec.kv_layers))
        return hidden if len(batch.wanted_rows) == len(hidden) else hidden[batch.wanted_rows]

    def on_every_rank(self, holds: bool) -> bool:
        """Whether all the ranks say that something holds. All must ask at the same point."""
        return not self._sum_over_ranks(self._norm.new_tensor([not holds])).item()

    def _through_layers(
        self,
        mix: Callable[[Layer, Tensor], Tensor],
        stream: Tensor,
        inputs: Tensor | None = None,
        wanted_rows: Tensor | None = None,
        on_queued: OnLayer | None = None,
    ) -> Tensor:
        """With no `wanted_rows`, this calls only the back end, which may therefore replay it."""
        backend, delta, scale, written = self._backend, None, 1.0, 0
        are_fewer = wanted_rows is not None and len(wanted_rows) < len(stream)
        last_of_all_rows = self._last_writer if are_fewer else len(self._layers) - 1
        for index, layer in enumerate(self._layers):
            attended = mix(layer, backend.add_norm(stream, delta, layer.attention_norm, scale))
            if on_queued and not isinstance(layer.attention, RecurrentLayer) and layer.attention.number >= written:
                on_queued(written := layer.attention.number + 1)
            if wanted_rows is not None and index == last_of_all_rows:
                # All the KV is written, so only the wanted rows matter from here.
                stream, attended = stream[wanted_rows], attended[wanted_rows]
                inputs = None if inputs is None else inputs[wanted_rows]
            delta = layer.mlp(backend.add_norm(stream, layer.output(attended), layer.mlp_norm))
            if self._inputs and inputs is not None:
                delta = self._inputs.delta(index, backend.add_norm(stream, delta, None), inputs)
            scale = layer.scale
        return backend.add_norm(stream, delta, self._norm, scale)

    def _mix(self, attend: Attention, recur: Recurrence | None, layer: Layer, x: Tensor) -> Tensor:
        """The part of a layer in which a token sees the earlier ones."""
        if isinstance(layer.attention, RecurrentLayer):
            assert recur
            assert layer.gates
            return recur(layer.attention, layer.qkv(x), layer.gates(x))
        attended = attend(layer.attention, layer.qkv(x))
        return self._backend.gate(attended, layer.gates(x)) if layer.gates else attended

    def _embed(self, tokens: Tensor) -> Tensor:
        found, scale = self._embedding.lookup(tokens), self._spec.embedding_scale
        return found if scale == 1 else found.mul_(scale)


def _attend_from_any_rows(attend: Attention, batch: Batch, layer: AttentionLayer, qkv: Tensor) -> Tensor:
    """A layer that only reads KV may have only the wanted rows, but the kernels take all of a step's."""
    if len(qkv) == len(batch.tokens):
        return attend(layer, qkv)
    if not len(qkv):
        return qkv
    spread = qkv.new_zeros(len(batch.tokens), qkv.shape[1]).index_copy_(0, batch.wanted_rows, qkv)
    return attend(layer, spread)[batch.wanted_rows]


def _capped(head: Linear, cap: float) -> Linear:
    return lambda hidden: head(hidden).div_(cap).tanh_().mul_(cap)
