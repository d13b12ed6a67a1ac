"""The compiled CPU kernels. They take bare addresses, so every shape is checked here or in `Batch`."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from baton.engine._batch import Batch
from baton.engine._cache import PagedCache
from baton.engine.backends._operations import (
    Angles,
    Attention,
    AttentionLayer,
    Experts,
    HeadNorms,
    Linear,
    LoraBank,
    Matrix,
    Recurrence,
    Stack,
)
from baton.engine.backends.cpu._arena import Arena
from baton.engine.backends.cpu._coded import CodedLinear
from baton.engine.backends.cpu._kernels import MOST_REPLAYED_ROWS, Kernels, address
from baton.engine.backends.cpu._linear import IntegerLinear, OneDnnLinear, PackedLinear, PanelLinear
from baton.engine.backends.cpu._recurrence import gate, recurrence
from baton.hardware import INTEGER_KERNELS
from baton.kernels import native
from baton.models import Activation, ModelSpec, Routing

# The query floats of one attention task: enough to repay reading the keys, and few enough to stay in the L2 cache.
_TASK_FLOATS = 24 * 1024
_EIGHT_BITS = {"auto": 0, "int8": 1, "fp8": 2}


class NativeBackend:
    """With `matmul_dtype` bfloat16, the dense layers' projections go to oneDNN."""

    def __init__(
        self, spec: ModelSpec, cache: PagedCache, matmul_dtype: torch.dtype, variant: str, threads: int, arena: Arena
    ) -> None:
        self._spec = spec
        self._cache = cache
        self._uses_onednn = matmul_dtype == torch.bfloat16
        self._kernels = Kernels(variant, threads)
        self._bfloat16 = cache.pages.dtype == torch.bfloat16
        self._in_integers = self._bfloat16 and variant in INTEGER_KERNELS
        self._layers = [(pages.data_ptr(), pages.shape[2]) for pages in map(cache.layer, range(cache.shape.layers))]
        shapes = map(cache.shape.of_layer, range(cache.shape.layers))
        self._head_kinds = {(shape.heads, shape.head_dim) for shape in shapes}
        self._arena = arena
        self._stacked: list[PanelLinear] = []  # The kernels know these only by their addresses.
        self._wide = (spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim)  # All the queries, and all the keys.

    def linear(self, weight: Matrix, bias: Tensor | None) -> Linear:
        if self._uses_onednn and not weight.quantised:
            return OneDnnLinear(weight.read().to(torch.bfloat16), bias)
        return self._packed(weight, bias)

    def table(self, weight: Matrix) -> PanelLinear:
        return self._packed(weight, None)

    def mixture(self, router: Stack, gate_up: Stack, down: Stack, routing: Routing, activation: Activation) -> Experts:
        kernels, (_, hidden) = self._kernels, router.weights[0].shape
        stacks = [self._stack(router, self._in_floats), *(self._stack(each, self._packed) for each in (gate_up, down))]

        def mix(x: Tensor, scored: Tensor | None = None, gains: Tensor | None = None) -> Tensor:
            rows = x.shape[0]
            out = kernels.output(rows, hidden)
            operands = (out.data_ptr(), address(x, rows, hidden), *(stack.data_ptr() for stack in stacks))
            steering = address(x if scored is None else scored, rows, hidden), address(gains, routing.experts)
            kernels.call(native.mixture, *operands, rows, routing.active, routing.renormalised, activation, *steering)
            return out

        return mix

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> Tensor:
        rows, (slot_count, parts, most_rank, inputs), outputs = x.shape[0], bank.a.shape, bank.b.shape[2]
        if slots.shape[0] < rows:
            raise ValueError(f"{rows} rows have only {len(slots)} slots")
        operands = address(out, rows, outputs), address(x, rows, inputs), *map(Tensor.data_ptr, (slots, *bank))
        sizes = rows, inputs, outputs, slot_count, parts, most_rank
        self._kernels.call(native.add_lora, *operands, *sizes, bank.a.dtype == torch.bfloat16)
        return out

    def add_norm(self, stream: Tensor, delta: Tensor | None, weight: Tensor | None, factor: float = 1.0) -> Tensor:
        rows, width = stream.shape
        out = self._kernels.output(rows, width)
        operands = (address(stream, rows, width), address(delta, rows, width), address(weight, width))
        self._kernels.call(native.norm, out.data_ptr(), *operands, rows, width, self._spec.norm_eps, factor)
        return out

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        out = self._kernels.output(rows, width)
        self._kernels.call(native.activate, out.data_ptr(), address(gate_up, rows, 2 * width), rows, width, activation)
        return out

    def mean_squares(self, qkv: Tensor) -> Tensor:
        squares = self._kernels.output(len(qkv), 2)
        self._wide_norm(qkv, squares, 0, (None, None))
        return squares

    def norm_across_heads(self, qkv: Tensor, squares: Tensor, ranks: int, norms: HeadNorms) -> Tensor:
        self._wide_norm(qkv, squares, ranks, norms)
        return qkv

    def attention(self, batch: Batch, angles: Angles) -> Attention:
        spec, cache, kernels = self._spec, self._cache, self._kernels
        rows, angle_count = len(batch.tokens), angles.cos.shape[2]
        spans_of: dict[tuple[int, int], Tensor] = {}
        for kv_heads, dim in self._head_kinds:
            own = np.array(list(_kernel_spans(batch, max(2, _TASK_FLOATS * kv_heads // (spec.heads * dim)))), np.int64)
            spans_of[kv_heads, dim] = kernels.input(f"spans {kv_heads} {dim}", torch.from_numpy(own))
        blocks = kernels.input("blocks", batch.blocks)
        window_blocks = kernels.input("window blocks", batch.window_blocks) if cache.shape.window else blocks
        cos, sin = kernels.input("cos", angles.cos), kernels.input("sin", angles.sin)
        scales = None if angles.query_scales is None else kernels.input("scales", angles.query_scales)

        def attend(layer: AttentionLayer, qkv: Tensor) -> Tensor:
            (pages, slots), shape = self._layers[layer.number], cache.shape.of_layer(layer.number)
            kv_heads, dim = shape.heads, shape.head_dim
            if dim > 2 * angle_count:
                raise ValueError(f"a head of {dim} needs more than {angle_count} angles")
            out, spans = kernels.output(rows, spec.heads * dim), spans_of[kv_heads, dim]
            kernels.call(
                native.attention,
                out.data_ptr(),
                address(qkv, rows, (spec.heads + layer.kv_projections * kv_heads) * dim),
                pages,
                *(address(weight, dim) for weight in layer.norms or (None, None)),
                address(cos[layer.rope], rows, angle_count),
                address(sin[layer.rope], rows, angle_count),
                spans.data_ptr(),
                (window_blocks if layer.window else blocks).data_ptr(),
                *(len(spans), spec.heads, kv_heads, dim, cache.block_size, slots),
                self._bfloat16,
                _EIGHT_BITS[cache.shape.kv_dtype],
                spec.norm_eps,
                address(scales, rows),
                address(layer.sinks, spec.heads),
                layer.window or 0,
                layer.scale,
                layer.soft_cap or 0,
                angle_count,
                layer.kv_projections,
                layer.value_norm,
            )
            return out

        return attend

    def recurrence(self, batch: Batch) -> Recurrence:
        spec, states = self._spec.recurrence, self._cache.states
        assert spec
        assert states
        return recurrence(self._kernels, spec, self._spec.norm_eps, states.values, batch)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return gate(self._kernels, x, gates)

    def replay(self, batch: Batch, layers: Callable[[Tensor], Tensor], stream: Tensor) -> Tensor | None:
        """Each output token is a span, so the number of rows settles every call."""
        in_prompt = any(span.position < length for span, length in zip(batch.spans, batch.prompt_lens, strict=True))
        if in_prompt or self._uses_onednn or len(stream) > MOST_REPLAYED_ROWS:
            return None
        return self._kernels.replay(layers, stream)

    def _wide_norm(self, qkv: Tensor, squares: Tensor, ranks: int, norms: tuple[Tensor | None, ...]) -> None:
        rows, (queries, keys) = len(qkv), self._wide
        operands = (address(qkv, rows, queries + 2 * keys), address(squares, rows, 2), *map(address, norms, self._wide))
        self._kernels.call(native.wide_norm, *operands, rows, queries, keys, ranks, self._spec.norm_eps)

    def _stack(self, stack: Stack, pack: Callable[[Matrix, Tensor | None], PanelLinear]) -> Tensor:
        biases = [None] * len(stack.weights) if stack.biases is None else list(stack.biases)
        self._stacked += (linears := list(map(pack, stack.weights, biases)))
        return torch.stack([linear.fields for linear in linears])

    def _packed(self, weight: Matrix, bias: Tensor | None) -> PanelLinear:
        if weight.quantised:
            return CodedLinear(weight, bias, self._kernels, self._arena, self._in_integers)
        if self._in_integers:
            return IntegerLinear(weight, bias, self._kernels, self._arena)
        return self._in_floats(weight, bias)

    def _in_floats(self, weight: Matrix, bias: Tensor | None) -> PanelLinear:
        stored = weight if weight.dtype == torch.bfloat16 else weight._replace(dtype=self._cache.pages.dtype)
        return PackedLinear(stored, bias, self._kernels, self._arena)


def _kernel_spans(batch: Batch, limit: int) -> Iterator[tuple[int, int, int, int, bool]]:
    """Cut a batch into the spans of csrc/kernels.h.

    Prefill and decode round differently, so a token's place in its sequence chooses between them, and not the step
    that computes it. That is why a sequence that is computed again gets the same KV, bit for bit.
    """
    for (row, length, position, table), prompt_len in zip(batch.spans, batch.prompt_lens, strict=True):
        in_prompt = max(0, min(length, prompt_len - position))
        for done in range(0, in_prompt, limit):
            yield row + done, min(limit, in_prompt - done), position + done, table, True
        for done in range(in_prompt, length):
            yield row + done, 1, position + done, table, False
