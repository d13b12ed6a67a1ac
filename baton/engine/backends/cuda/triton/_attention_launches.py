"""The launches of a step's attention, for the layers that have one kind of heads."""

import functools

import torch
from torch import Tensor

from baton.engine._cache import PagedCache
from baton.engine.backends._operations import Angles, Attention, AttentionLayer
from baton.engine.backends.cuda._layout import Sections, Sizes, TileShape, tokens_in_a_program
from baton.engine.backends.cuda.triton import _attention, _pointwise
from baton.models import ModelSpec


class AttentionLaunches:
    def __init__(self, spec: ModelSpec, heads: tuple[int, int], cache: PagedCache) -> None:
        self._heads, (self._kv_heads, self._head_dim) = spec.heads, heads
        self._pages = cache.pages
        stored = cache.pages.dtype if cache.shape.kv_dtype == "auto" else torch.int8
        self._planes = [tuple(cache.layer(number).view(stored)) for number in range(cache.shape.layers)]
        pad, keys, tile_queries, part_queries = TileShape.of(spec, cache.pages.itemsize, heads)
        tokens = tokens_in_a_program(spec, cache.pages.itemsize)
        self._programs_in_a_tile = -(-max(tokens.values()) // tokens[heads])
        pool = {"HEADS": spec.heads, "KV_DTYPE": cache.shape.kv_dtype, "BLOCK_SIZE": cache.block_size}
        shared = pool | {"GROUP": spec.heads // self._kv_heads, "DIM": self._head_dim, "KEYS": keys, "PAD": pad}
        shared["num_stages"] = 3 if pad <= 256 else 2  # No tile is small enough for three of such heads.
        self._for_tiles = shared | {"QUERIES": tile_queries, "num_warps": 8 if tile_queries >= 128 or pad > 256 else 4}
        self._for_parts = shared | {"QUERIES": part_queries, "num_warps": 4}
        self._for_merges = {"HEADS": spec.heads, "DIM": self._head_dim, "PARTS": 16, "PAD": pad}
        self._rotated_rows = rows = max(1, 2048 // pad)
        sides = {"KV_HEADS": self._kv_heads, "HALF": self._head_dim // 2, "ROWS": rows, "PAD": pad // 2}
        self._for_rotation = pool | sides | {"EPS": spec.norm_eps}

    def prepare(self, sizes: Sizes, at: Sections[Tensor], window_blocks: Tensor, angles: Angles) -> Attention:
        heads, kv_heads, dim = self._heads, self._kv_heads, self._head_dim
        # All layers use these in turn. No kernel writes a row of padding, which stays 0.
        queries = self._pages.new_empty(sizes.rows, heads * dim)
        out = torch.zeros_like(queries)
        parts, log_totals = angles.cos.new_empty(sizes.parts, heads, dim), angles.cos.new_empty(sizes.parts, heads)

        @functools.cache
        def turns(rope: int) -> list[Tensor]:
            return [each[rope, :, : dim // 2].contiguous() for each in (angles.cos, angles.sin)]

        def attend(layer: AttentionLayer, qkv: Tensor) -> Tensor:
            inputs = (queries, *self._planes[layer.number])
            slots, blocks = inputs[1].shape[1], window_blocks if layer.window else at.blocks
            rotation = (*(layer.norms or (None, None)), *turns(layer.rope), angles.query_scales)
            operands = (*inputs, qkv, *rotation, at.positions, at.tables, blocks, sizes.rows, slots)
            rotations = (-(-sizes.rows // self._rotated_rows), heads + kv_heads * bool(layer.kv_projections))
            _pointwise.rotate_and_store[rotations](
                *operands, KV_PROJECTIONS=layer.kv_projections, VALUE_NORM=layer.value_norm, **self._for_rotation
            )
            scoring = (layer.sinks, layer.scale, layer.window, layer.soft_cap)
            if sizes.tiles:
                _attention.attend[sizes.tiles, kv_heads, self._programs_in_a_tile](
                    out, None, *inputs, at.tiles, blocks, slots, *scoring, **self._for_tiles
                )
            if sizes.parts:
                _attention.attend[sizes.parts, kv_heads](
                    parts, log_totals, *inputs, at.parts, blocks, slots, *scoring, **self._for_parts
                )
                _attention.merge[sizes.merges, heads](out, parts, log_totals, at.merges, **self._for_merges)
            return out

        return attend
