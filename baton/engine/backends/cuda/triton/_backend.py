"""The model's operations as Triton kernels and cuBLAS calls. None waits for the device, so all can be captured."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from baton.engine._batch import Batch, StateSpan
from baton.engine._cache import PagedCache
from baton.engine.backends._operations import (
    Angles,
    Attention,
    AttentionLayer,
    Experts,
    HeadNorms,
    LoraBank,
    Matrix,
    Recurrence,
    Stack,
)
from baton.engine.backends.cuda._layout import Sections, Sizes
from baton.engine.backends.cuda.triton import _lora, _pointwise
from baton.engine.backends.cuda.triton._attention_launches import AttentionLaunches
from baton.engine.backends.cuda.triton._launches import activate, by_rows
from baton.engine.backends.cuda.triton._mixture import Mixture
from baton.engine.backends.cuda.triton._quantised import PackedWeights, QuantisedLinear
from baton.engine.backends.cuda.triton._recurrence import DeltaRule, gate
from baton.models import Activation, ModelSpec, Routing


@dataclass(frozen=True, slots=True)
class TaskBatch(Batch):
    """Its `spans` are empty: a graph cannot see the host's memory, so the kernels go by `sections`."""

    sizes: Sizes
    sections: Sections[Tensor]

    @classmethod
    def over(cls, words: Tensor, sizes: Sizes, wanted_rows: Tensor, window_blocks: Tensor | None = None) -> "TaskBatch":
        sections = sizes.cut(words)
        tables = sections.blocks, sections.blocks if window_blocks is None else window_blocks
        return cls(sections.tokens, sections.positions, *tables, [], [], wanted_rows, sizes, sections)

    def knowing(self, states: Sequence[StateSpan]) -> "TaskBatch":
        """An eager step may choose its kernels by its spans."""
        return replace(self, states=list(states)) if states else self


class DeviceLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, like: Tensor) -> None:
        def kept(tensor: Tensor) -> Tensor:
            return tensor.to(like.dtype).to(like.device, copy=True, memory_format=torch.contiguous_format)

        self._weight = kept(weight)
        self._bias = None if bias is None else kept(bias)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self._weight, self._bias)

    def lookup(self, rows: Tensor) -> Tensor:
        return self._weight.index_select(0, rows).float()


class TritonBackend:
    """Activations stay in the model's dtype between kernels, which saves two launches on each projection."""

    def __init__(self, spec: ModelSpec, cache: PagedCache) -> None:
        self._spec = spec
        self._pages = cache.pages
        self._shape = cache.shape
        self._launches = {tuple(heads): AttentionLaunches(spec, heads, cache) for heads in spec.head_kinds}
        self._widths = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim  # Of a row's queries, and its keys.
        # The current step's, so that its padding makes no mixture read an expert.
        self._tables = cache.pages.new_empty(0, dtype=torch.int32)
        if spec.recurrence and cache.states:
            self._delta_rule = DeltaRule(spec.recurrence, spec.norm_eps, cache.states.values, cache.pages.dtype)

    def linear(self, weight: Matrix, bias: Tensor | None) -> DeviceLinear | QuantisedLinear:
        if packed := PackedWeights.of([weight], self._pages):
            return QuantisedLinear(packed, weight.shape[1], bias, self._pages)
        return DeviceLinear(weight.read(), bias, self._pages)

    def table(self, weight: Matrix) -> DeviceLinear | QuantisedLinear:
        return self.linear(weight, None)

    def mixture(self, router: Stack, gate_up: Stack, down: Stack, routing: Routing, activation: Activation) -> Experts:
        mixture = Mixture(router, gate_up, down, routing, activation, self._pages)

        def mix(x: Tensor, scored: Tensor | None = None, gains: Tensor | None = None) -> Tensor:
            _check_dense(x, scored)
            # The last layer has only the wanted rows. Those are all of a padded step's, so the tables still fit.
            return mixture(x, self._tables, scored, gains)

        return mix

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> Tensor:
        _check_dense(out, x)
        return _lora.add_lora(out, x, bank, slots)

    def add_norm(self, stream: Tensor, delta: Tensor | None, weight: Tensor | None, factor: float = 1.0) -> Tensor:
        _check_dense(stream, delta)
        count, width = stream.shape
        out = self._pages.new_empty(count, width)
        operands = (out, stream, delta, weight, count, self._spec.norm_eps, width)
        by_rows(_pointwise.add_norm, count, width, *operands, factor=factor)
        return out

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        _check_dense(gate_up)
        return activate(gate_up, activation)

    def mean_squares(self, qkv: Tensor) -> Tensor:
        _check_dense(qkv)
        count, out = len(qkv), qkv.new_empty(len(qkv), 2, dtype=torch.float32)
        by_rows(_pointwise.mean_squares, count, sum(self._widths), out, qkv, count, *self._widths)
        return out

    def norm_across_heads(self, qkv: Tensor, squares: Tensor, ranks: int, norms: HeadNorms) -> Tensor:
        _check_dense(qkv, squares)
        operands = (qkv, squares, *norms, len(qkv), ranks, self._spec.norm_eps, *self._widths)
        by_rows(_pointwise.norm_across_heads, len(qkv), sum(self._widths), *operands)
        return qkv

    def attention(self, batch: Batch, angles: Angles) -> Attention:
        assert isinstance(batch, TaskBatch)
        self._tables = batch.sections.tables
        step = batch.sizes, batch.sections, batch.window_blocks, angles
        prepared = {heads: launches.prepare(*step) for heads, launches in self._launches.items()}

        def attend(layer: AttentionLayer, qkv: Tensor) -> Tensor:
            _check_dense(qkv)
            shape = self._shape.of_layer(layer.number)
            return prepared[shape.heads, shape.head_dim](layer, qkv)

        return attend

    def recurrence(self, batch: Batch) -> Recurrence:
        assert isinstance(batch, TaskBatch)
        return self._delta_rule.prepare(batch.sizes.rows, batch.sections.states, batch.states)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        _check_dense(x, gates)
        return gate(x, gates)


def _check_dense(*tensors: Tensor | None) -> None:
    if not all(tensor is None or tensor.is_contiguous() for tensor in tensors):
        raise ValueError("a kernel needs contiguous tensors")
