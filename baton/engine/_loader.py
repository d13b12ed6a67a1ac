"""Builds a rank's layers out of a back end's operations, from their description and a source of tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.engine._sharding import Whole
from baton.engine._weights import Source, open_matrix, read_weight
from baton.engine.backends import AttentionLayer, Backend, HeadNorms, Linear, Matrix, Stack, Table
from baton.models import LayerWeights, MlpSpec, ModelSpec, Projection, Weight, layer_weights
from baton.models.quantisation import Form, Kinds


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor | None
    qkv: Linear
    attention: AttentionLayer
    output: Linear  # This and `mlp` give what joins the stream: summed over the ranks, and normed if the family does.
    mlp_norm: Tensor | None
    mlp: Linear


@dataclass(frozen=True, slots=True)
class Loader:
    spec: ModelSpec  # Of the whole model.
    source: Source
    split: Whole
    backend: Backend
    device: torch.device

    def table(self, weight: Weight) -> Table:
        return self.split.joined(self.backend.table(self._matrix(weight, self._rounding.tables)))

    def norm(self, weight: Weight) -> Tensor:
        return self._vector(weight).add_(self.spec.norm_offset)

    def layer(self, index: int) -> Layer:
        layer, weights = self.spec.layers[index], layer_weights(self.spec, index, self.split.shard)
        before_attention, after_attention, before_mlp, after_mlp = (
            self.norm(each) if each else None for each in weights.norms
        )
        attention, qkv = layer.attention, self._linear(weights.qkv)
        norms = HeadNorms(*map(self.norm, weights.qk_norms)) if weights.qk_norms else None
        if norms and attention.qk_norm == "all heads":
            qkv, norms = self._normed_across_heads(qkv, norms), None
        rope, sinks = self.spec.ropes.index(attention.rope), self._vector(weights.sinks) if weights.sinks else None
        return Layer(
            attention_norm=before_attention,
            qkv=qkv,
            attention=AttentionLayer(index, attention.scale, rope, norms, attention.window, attention.soft_cap, sinks),
            output=self._completed(self._linear(weights.output), after_attention),
            mlp_norm=before_mlp,
            mlp=self._completed(self._mlp(layer.mlp, weights), after_mlp),
        )

    def _mlp(self, mlp: MlpSpec, weights: LayerWeights) -> Linear:
        if mlp.routing and weights.router:
            router = self._stack((weights.router,), plain=True)
            gate_up, down = self._stack(weights.gate_up), self._stack(weights.down)
            return self.backend.mixture(router, gate_up, down, mlp.routing, mlp.activation)
        widen, narrow, activate = self._linear(*weights.gate_up), self._linear(*weights.down), self.backend.activate
        return lambda x: narrow(activate(widen(x), mlp.activation))

    def _normed_across_heads(self, project: Linear, norms: HeadNorms) -> Linear:
        backend, ranks = self.backend, self.split.shard.size
        squares = self.split.summed(backend.mean_squares)

        def normed(x: Tensor) -> Tensor:
            qkv = project(x)
            return backend.norm_across_heads(qkv, squares(qkv), ranks, norms)

        return normed

    def _completed(self, part: Linear, norm: Tensor | None) -> Linear:
        whole, add_norm = self.split.summed(part), self.backend.add_norm
        return whole if norm is None else lambda x: add_norm(whole(x), None, norm)

    def _linear(self, projection: Projection) -> Linear:
        weight, bias = projection
        matrix = self._matrix(weight, self._rounding.dense)
        return self.backend.linear(matrix, read_weight(self.source, bias) if bias else None)

    def _stack(self, projections: tuple[Projection, ...], plain: bool = False) -> Stack:
        biases = [self._vector(bias) for _, bias in projections if bias]
        matrices = [self._matrix(weight, self._rounding.experts, plain) for weight, _ in projections]
        return Stack(matrices, torch.stack(biases) if biases else None)

    def _matrix(self, weight: Weight, rounding: Form | None, plain: bool = False) -> Matrix:
        dtype = torch.bfloat16 if self.spec.checkpoint_dtype == "bfloat16" else torch.float32
        return open_matrix(self.source, weight, dtype, rounding, plain)

    @property
    def _rounding(self) -> Kinds[Form | None]:
        """For --quantization, and for random weights that stand for a quantised checkpoint."""
        quantisation = self.spec.quantisation
        return quantisation.forms if quantisation and not quantisation.stored_sizes else Kinds(None, None, None)

    def _vector(self, weight: Weight) -> Tensor:
        return read_weight(self.source, weight).to(self.device, torch.float32, copy=True)
