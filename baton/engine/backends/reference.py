"""Plain torch: the oracle for the compiled kernels, and the back end that runs on any device."""

import functools
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from baton.engine._batch import Batch
from baton.engine._cache import PagedCache
from baton.engine._kv_rows import from_rows, to_rows
from baton.engine.backends._delta_rule import recur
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
from baton.models import SILU, Activation, ModelSpec, Routing

# The attention scores of one call. On a GPU, torch may hold them all at once, given a mask and grouped heads.
_SCORES = 1 << 25


class TorchLinear:
    def __init__(self, weight: Tensor, bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> None:
        self._weight = weight.to(device, dtype, copy=True)
        self._bias = None if bias is None else bias.to(device, dtype, copy=True)

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x.to(self._weight.dtype), self._weight, self._bias).float()

    def lookup(self, rows: Tensor) -> Tensor:
        return self._weight[rows].float()


class TorchBackend:
    """Matmuls and attention run in `matmul_dtype`, on weights rounded to the cache's dtype."""

    def __init__(self, spec: ModelSpec, cache: PagedCache, matmul_dtype: torch.dtype) -> None:
        self._spec = spec
        self._cache = cache
        self._matmul_dtype = matmul_dtype

    def linear(self, weight: Matrix, bias: Tensor | None) -> TorchLinear:
        pages = self._cache.pages
        return TorchLinear(weight.read().to(pages.dtype), bias, pages.device, self._matmul_dtype)

    def table(self, weight: Matrix) -> TorchLinear:
        return self.linear(weight, None)

    def mixture(self, router: Stack, gate_up: Stack, down: Stack, routing: Routing, activation: Activation) -> Experts:
        (score,) = TorchBackend(self._spec, self._cache, torch.float32)._linears(router)
        widen, narrow = self._linears(gate_up), self._linears(down)

        def mix(x: Tensor, scored: Tensor | None = None, gains: Tensor | None = None) -> Tensor:
            scores = score(x if scored is None else scored)
            best, chosen = scores.topk(routing.active)
            weights = best.softmax(1) if routing.renormalised else scores.softmax(1).gather(1, chosen)
            weights = weights if gains is None else weights * gains[chosen]
            out = torch.zeros_like(x)
            for expert in chosen.unique().tolist():
                rows, places = torch.where(chosen == expert)
                result = narrow[expert](self.activate(widen[expert](x[rows]), activation))
                out.index_add_(0, rows, result * weights[rows, places, None])
            return out

        return mix

    def add_lora(self, out: Tensor, x: Tensor, bank: LoraBank, slots: Tensor) -> Tensor:
        slots = slots[: len(x)]
        for slot in slots[slots >= 0].unique().tolist():
            (rows,), parts = torch.where(slots == slot), pairwise(bank.edges.tolist())
            for a, rank, (first, stop) in zip(bank.a[slot], bank.ranks[slot].tolist(), parts, strict=True):
                out[rows, first:stop] += x[rows] @ a[:rank].float().T @ bank.b[slot, :rank, first:stop].float()
        return out

    def add_norm(self, stream: Tensor, delta: Tensor | None, weight: Tensor | None, factor: float = 1.0) -> Tensor:
        if delta is not None:
            stream.add_(delta).mul_(factor)
        if weight is None:
            return stream.clone()
        return functional.rms_norm(stream, weight.shape, weight, self._spec.norm_eps)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        if activation == SILU:
            return functional.silu(gate) * up
        slope, cubic, offset, limit = activation
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return gate * torch.sigmoid(gate * (slope + cubic * gate * gate)) * (up + offset)

    def mean_squares(self, qkv: Tensor) -> Tensor:
        return torch.stack([part.square().mean(1) for part in self._queries_and_keys(qkv)], dim=1)

    def norm_across_heads(self, qkv: Tensor, squares: Tensor, ranks: int, norms: HeadNorms) -> Tensor:
        scales = (squares / ranks + self._spec.norm_eps).rsqrt().split(1, dim=1)
        for part, scale, weight in zip(self._queries_and_keys(qkv), scales, norms, strict=True):
            part.mul_(scale).mul_(weight)
        return qkv

    def attention(self, batch: Batch, angles: Angles) -> Attention:
        spec, size, dtype = self._spec, self._cache.block_size, self._matmul_dtype

        @functools.cache
        def contexts(window: int | None) -> tuple[list[Tensor], list[Tensor], Tensor]:
            """For each span, the slots that it sees and which of them each row sees. Then the slots of the rows."""
            slots, masks, new_slots = [], [], []
            blocks = batch.window_blocks if window else batch.blocks
            for span in batch.spans:
                first = max(0, span.position - window + 1) if window else 0
                positions = torch.arange(first, span.position + span.length, device=angles.cos.device)
                own = positions[-span.length :, None]
                slots.append(blocks[span.table + positions // size] * size + positions % size)
                masks.append((positions <= own) & (positions > own - window) if window else positions <= own)
                new_slots.append(slots[-1][-span.length :])
            return slots, masks, torch.cat(new_slots)

        def rotate(x: Tensor, rope: int) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            cos, sin = (each[rope, :, : first.shape[-1]] for each in (angles.cos, angles.sin))
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        def attend(layer: AttentionLayer, qkv: Tensor) -> Tensor:
            shape = self._cache.shape.of_layer(layer.number)
            heads = qkv.view(len(qkv), -1, shape.head_dim).transpose(0, 1)  # [heads, rows, head_dim]
            queries, *projected = heads.split([spec.heads, *[shape.heads] * layer.kv_projections])
            if norms := layer.norms:
                queries = self.add_norm(queries, None, norms.query)
            if angles.query_scales is not None:
                queries = queries * angles.query_scales[:, None]
            queries = rotate(queries, layer.rope).to(dtype)
            pages, (seen_slots, masks, new_slots) = self._cache.layer(layer.number), contexts(layer.window)
            if projected:
                keys, values = self.add_norm(projected[0], None, norms.key if norms else None), projected[-1]
                if layer.value_norm:
                    values = functional.rms_norm(values, [shape.head_dim], eps=spec.norm_eps)
                pages[:, :, new_slots] = to_rows(torch.stack([rotate(keys, layer.rope), values]), shape, pages.dtype)
            outputs: list[Tensor] = []
            for span, slots, mask in zip(batch.spans, seen_slots, masks, strict=True):
                key, value = from_rows(pages.index_select(2, slots), shape).to(dtype).split(1)
                own = queries[None, :, span.row : span.row + span.length]
                rows = max(1, _SCORES // (spec.heads * len(slots)))
                for some, seen in zip(own.split(rows, dim=2), mask.split(rows), strict=True):
                    outputs += _attend(layer, some, key, value, seen)
            return torch.cat(outputs, dim=1).transpose(0, 1).flatten(1).float()

        return attend

    def recurrence(self, batch: Batch) -> Recurrence:
        spec, states = self._spec.recurrence, self._cache.states
        assert spec
        assert states
        return functools.partial(recur, spec, self._spec.norm_eps, states.values, batch.states)

    def gate(self, x: Tensor, gates: Tensor) -> Tensor:
        return x * gates.sigmoid()

    def _linears(self, stack: Stack) -> list[TorchLinear]:
        biases = [None] * len(stack.weights) if stack.biases is None else list(stack.biases)
        return list(map(self.linear, stack.weights, biases))

    def _queries_and_keys(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys = (count * self._spec.head_dim for count in (self._spec.heads, self._spec.kv_heads))
        return qkv[:, :queries], qkv[:, queries : queries + keys]


def _attend(layer: AttentionLayer, queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor) -> Tensor:
    """Each is [1, heads, tokens, head_dim], and `seen` is [queries, keys]."""
    if layer.soft_cap is None and layer.sinks is None:
        return functional.scaled_dot_product_attention(queries, keys, values, seen, scale=layer.scale, enable_gqa=True)
    groups = (keys.shape[1], -1)
    scores = (queries[0].unflatten(0, groups).float() @ keys[0, :, None].float().mT).flatten(0, 1) * layer.scale
    if layer.soft_cap:
        scores = layer.soft_cap * torch.tanh(scores / layer.soft_cap)
    totals = scores.masked_fill_(~seen, -torch.inf).logsumexp(2, keepdim=True)
    if layer.sinks is not None:
        totals = totals.logaddexp(layer.sinks[:, None, None])
    weights: Tensor = (scores - totals).exp().unflatten(0, groups)
    return (weights @ values[0, :, None].float()).flatten(0, 1)[None]
