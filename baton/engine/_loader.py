"""Builds a rank's layers out of a back end's operations, from their description and a source of tensors."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.engine._lora import Adapters
from baton.engine._sharding import Whole
from baton.engine._weights import DummyWeights, Source, open_matrix, read_weight
from baton.engine.backends import (
    AttentionLayer,
    Backend,
    Experts,
    HeadNorms,
    Linear,
    Matrix,
    RecurrentLayer,
    Stack,
    Table,
)
from baton.models import LayerWeights, MlpSpec, ModelSpec, Projection, Weight, layer_weights
from baton.models.quantisation import Form, Kinds


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor | None
    qkv: Linear
    attention: AttentionLayer | RecurrentLayer
    output: Linear  # This and `mlp` give what joins the stream: summed over the ranks, and normed if the family does.
    mlp_norm: Tensor | None
    mlp: Linear
    gates: Linear | None = None  # Of the same input as `qkv`: for the recurrence, or on the result of attention.
    scale: float = 1.0  # Multiplies the whole stream at the layer's end.


@dataclass(frozen=True, slots=True)
class Loader:
    spec: ModelSpec  # Of the whole model.
    source: Source
    split: Whole
    backend: Backend
    device: torch.device
    adapters: Adapters | None = None

    def table(self, weight: Weight) -> Table:
        return self.split.joined(self.backend.table(self._matrix(weight, self._rounding.tables)))

    def norm(self, weight: Weight) -> Tensor:
        return self._vector(weight).add_(self.spec.norm_offset)

    def layer(self, index: int) -> Layer:
        layer, weights = self.spec.layers[index], layer_weights(self.spec, index, self.split.shard)
        before_attention, after_attention, before_mlp, after_mlp = (
            self.norm(each) if each else None for each in weights.norms
        )
        attention, qkv = layer.attention, self.linear(weights.qkv)
        norms = HeadNorms(self.norm(weights.qk_norms[0]), self.norm(weights.qk_norms[-1])) if weights.qk_norms else None
        if norms and attention.qk_norm == "all heads":
            qkv, norms = self._normed_across_heads(qkv, norms), None
        rope, sinks = self.spec.ropes.index(attention.rope), self._vector(weights.sinks) if weights.sinks else None
        mixer: AttentionLayer | RecurrentLayer
        if layer.is_recurrent:
            mixer = self._recurrent(index, weights)
        else:
            place, scoring = self.spec.cache_place(index), (attention.window, attention.soft_cap, sinks)
            values = attention.kv_projections, attention.value_norm
            mixer = AttentionLayer(place, attention.scale, rope, norms, *scoring, *values)
        if layer.branches:
            mlp = self._branched(layer.mlp, weights, after_mlp)
        else:
            mlp = self._completed(self._mlp(layer.mlp, weights), after_mlp)
        return Layer(
            attention_norm=before_attention,
            qkv=qkv,
            attention=mixer,
            output=self._completed(self.linear(weights.output), after_attention),
            mlp_norm=before_mlp,
            mlp=mlp,
            scale=float(self._vector(weights.scale)) if weights.scale else 1.0,
            # A recurrence's gates are few, and an error in one stays in the state. So they are never rounded.
            gates=weights.gates and self.linear(weights.gates, plain=layer.is_recurrent),
        )

    def _recurrent(self, index: int, weights: LayerWeights) -> RecurrentLayer:
        taps, log_rates, biases, norm = map(self._vector, weights.recurrence)  # This norm has no offset.
        place = self.spec.recurrent_layers.index(index)
        return RecurrentLayer(place, taps[:, 0].T.contiguous(), log_rates.exp(), biases, norm)

    def _mlp(self, mlp: MlpSpec, weights: LayerWeights) -> Linear:
        if mlp.routing:
            mixture = self._mixture(mlp, weights)
            if not (mlp.shared and weights.shared_gate):
                return mixture
            shared, gates = self._dense(mlp.shared, *weights.shared), self.linear(weights.shared_gate, plain=True)
            add, gate = self.backend.add_norm, self.backend.gate
            return lambda x: add(mixture(x), gate(shared(x), gates(x)), None)
        return self._dense(mlp, *weights.gate_up, *weights.down)

    def _mixture(self, mlp: MlpSpec, weights: LayerWeights) -> Experts:
        assert mlp.routing
        assert weights.router
        router = self._stack((weights.router,), plain=True)
        gate_up, down = self._stack(weights.gate_up), self._stack(weights.down)
        return self.backend.mixture(router, gate_up, down, mlp.routing, mlp.activation)

    def _branched(self, mlp: MlpSpec, weights: LayerWeights, after: Tensor | None) -> Linear:
        """It takes the stream itself. Each branch is summed over the ranks alone, since each is then normed."""
        assert mlp.shared
        before_shared, after_shared, before_experts, after_experts, before_router, gains = map(
            self._vector, weights.branches
        )
        before_router *= self.spec.hidden_size**-0.5
        mixture, norm = self._mixture(mlp, weights), self.backend.add_norm
        shared = self._completed(self._dense(mlp.shared, *weights.shared), after_shared)
        routed = self._completed(
            lambda x: mixture(norm(x, None, before_experts), norm(x, None, before_router), gains), after_experts
        )
        return lambda x: norm(shared(norm(x, None, before_shared)), routed(x), after)

    def _dense(self, mlp: MlpSpec, gate_up: Projection, down: Projection) -> Linear:
        widen, narrow, activate = self.linear(gate_up), self.linear(down), self.backend.activate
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

    def linear(self, projection: Projection, plain: bool = False) -> Linear:
        weight, bias = projection
        matrix = self._matrix(weight, self._rounding.dense, plain)
        base = self.backend.linear(matrix, read_weight(self.source, bias) if bias else None)
        return self.adapters.adapted(base, weight) if self.adapters else base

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
        if quantisation and (not quantisation.stored_sizes or isinstance(self.source, DummyWeights)):
            return quantisation.forms
        return Kinds(None, None, None)

    def _vector(self, weight: Weight) -> Tensor:
        return read_weight(self.source, weight).to(self.device, torch.float32, copy=True)
