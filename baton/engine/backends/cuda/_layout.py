"""All that a forward pass reads, as one array of int32 that one copy takes to the device.

The array's sections are those of `Sections`, in order. Their lengths follow from `Sizes`, and a graph's sizes from its
bucket alone. Only the last section, the block tables, has a length that depends on the step.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from baton.core import power_of_two
from baton.engine.backends.cuda._rows import PackedRows
from baton.models import ModelSpec

_Words = TypeVar("_Words")
TASK_WORDS, MERGE_WORDS, STATE_WORDS = 6, 3, 4
_LEAST_SIDE = 16  # Of a matrix that Triton multiplies.
_PROGRAMS_EACH = 8  # How many programs a step's parts should give each processor, so that all end at about one time.
_PART_KEYS = 128  # A part is a multiple of this many keys, so that it repays its program and fills the kernel's tiles.


class Sections(NamedTuple, Generic[_Words]):
    """A task is a `Span` and then the start and stop of its keys. One of length 0 is empty."""

    tokens: _Words
    positions: _Words
    tables: _Words  # For each row, where its block table starts in `blocks`, or -1 if the row is padding.
    tiles: _Words  # Tasks: some tokens of a prefill, with all the keys that they see.
    parts: _Words  # Tasks: a lone token, with a part of its keys, so that a few long decodes still fill the device.
    merges: _Words  # For each lone token: its row, and the start and stop of its entries in `parts`.
    states: _Words  # A `StateSpan` for each slice, if the model has recurrent layers. One of length 0 is empty.
    blocks: _Words


class Sizes(NamedTuple):
    rows: int
    tiles: int
    parts: int
    merges: int
    states: int = 0

    @property
    def fixed_words(self) -> int:
        return int(_places(self)[-1].start)

    def cut(self, words: Any) -> Sections[Any]:
        """Views of a numpy array or a tensor."""
        return Sections._make([words[place] for place in _places(self)])


@lru_cache(maxsize=64)
def _places(sizes: Sizes) -> list[slice]:
    lengths = [*[sizes.rows] * 3, sizes.tiles * TASK_WORDS, sizes.parts * TASK_WORDS, sizes.merges * MERGE_WORDS]
    lengths.append(sizes.states * STATE_WORDS)
    # Multiples of 16 bytes, since Triton compiles a kernel again for a pointer that is aligned otherwise.
    *starts, end = accumulate((-(-length // 4) * 4 for length in lengths), initial=0)
    return [*(slice(start, start + length) for start, length in zip(starts, lengths, strict=True)), slice(end, None)]


class Layout(NamedTuple):
    sizes: Sizes
    words: NDArray[np.int32]
    window_blocks: NDArray[np.int32] | None = None  # Apart, since a graph needs each table at a fixed address.

    @classmethod
    def padding(cls, sizes: Sizes) -> "Layout":
        """A step that computes nothing of use, and writes no KV."""
        words = np.zeros(sizes.fixed_words + 1, np.int32)
        sizes.cut(words).tables[:] = -1
        return cls(sizes, words)


class TileShape(NamedTuple):
    """The sides of the attention kernel's matrices. A query is one head of one token."""

    dims: int
    keys: int
    tile_queries: int
    part_queries: int

    @classmethod
    def of(cls, spec: ModelSpec, item_bytes: int, heads: tuple[int, int] | None = None) -> "TileShape":
        """Tiles shrink as heads grow, to fit the 99 KiB of shared memory that the smallest GPUs give a program."""
        kv_heads, head_dim = heads or spec.head_kinds[0]
        group, dims = spec.heads // kv_heads, max(_LEAST_SIDE, power_of_two(head_dim))
        keys = min(64, max(_LEAST_SIDE, (32 << 10) // (dims * item_bytes**2)))
        return cls(dims, keys, max(2 * keys, power_of_two(group)), max(_LEAST_SIDE, power_of_two(group)))


def tokens_in_a_program(spec: ModelSpec, item_bytes: int) -> dict[tuple[int, int], int]:
    """A tile has the most of these. Where a kind of heads takes fewer, several programs share each tile."""
    queries = {heads: TileShape.of(spec, item_bytes, heads).tile_queries for heads in spec.head_kinds}
    return {heads: count // (spec.heads // heads.kv_heads) for heads, count in queries.items()}


@dataclass(frozen=True, slots=True)
class Tiling:
    tile_tokens: int
    spare_parts: int  # A step has at most this many more parts than lone tokens.
    max_sequences: int
    has_states: bool = False

    @classmethod
    def of(cls, spec: ModelSpec, item_bytes: int, processors: int, max_sequences: int) -> "Tiling":
        spare_parts = -(-_PROGRAMS_EACH * processors // min(heads.kv_heads for heads in spec.head_kinds))
        return cls(
            max(tokens_in_a_program(spec, item_bytes).values()), spare_parts, max_sequences, bool(spec.recurrence)
        )

    def sizes(self, bucket: int) -> Sizes:
        """Room for any step of up to `bucket` tokens and `max_sequences` slices."""
        sequences = min(bucket, self.max_sequences)
        prefills = min(sequences, bucket // 2)  # Each has at least two tokens, of which the first opens a tile.
        tiles = prefills and prefills + (bucket - prefills) // self.tile_tokens
        return Sizes(bucket, tiles, sequences + self.spare_parts, sequences, sequences * self.has_states)

    def lay_out(self, rows: PackedRows, bucket: int | None) -> Layout:
        """Padded to the bucket, or without one as small as can be."""
        spans, lengths = rows.spans, rows.spans[:, 1]
        only_decodes = len(spans) == len(rows.tokens)
        tiles = spans[:0] if only_decodes else self._tiles(spans[lengths > 1])
        parts, merges = self._parts(spans if only_decodes else spans[lengths == 1])
        states = np.array(rows.states, np.int64)
        sizes = self.sizes(bucket) if bucket else Sizes(*map(len, (rows.tokens, tiles, parts, merges, states)))
        fixed_words, count = sizes.fixed_words, len(rows.tokens)
        words = np.empty(fixed_words + len(rows.blocks), np.int32)
        words[:fixed_words] = 0
        at = sizes.cut(words)
        at.tokens[:count], at.positions[:count], at.blocks[:] = rows.tokens, rows.positions, rows.blocks
        at.tables[:count], at.tables[count:] = spans[:, 3].repeat(lengths), -1
        for section, tasks in (at.tiles, tiles), (at.parts, parts), (at.merges, merges), (at.states, states):
            section[: tasks.size] = tasks.ravel()
        return Layout(sizes, words, rows.window_blocks)

    def _tiles(self, spans: NDArray[np.int64]) -> NDArray[np.int64]:
        owners, done = _pieces(spans[:, 1], self.tile_tokens)
        row, length, position, table = spans[owners].T
        length = np.minimum(length - done, self.tile_tokens)
        return np.stack([row + done, length, position + done, table, np.zeros_like(row), position + done + length], 1)

    def _parts(self, spans: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Parts of one size, so that the programs take equally long however the contexts differ."""
        contexts = spans[:, 2] + 1
        keys = (int(contexts.sum()) // (self.spare_parts * _PART_KEYS) + 1) * _PART_KEYS
        owners, starts = _pieces(contexts, keys)
        parts = np.empty((len(owners), TASK_WORDS), np.int64)
        parts[:, :4], parts[:, 4], parts[:, 5] = spans.take(owners, 0), starts, starts + keys
        edges = owners.searchsorted(np.arange(len(spans) + 1))
        parts[edges[1:] - 1, 5] = contexts
        return parts, np.array([spans[:, 0], edges[:-1], edges[1:]]).T


def _pieces(lengths: NDArray[np.int64], size: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Cut each length into pieces of up to `size`. Return, for each piece, whose it is and where in that it starts."""
    counts = -(-lengths // size)
    owners = np.arange(len(lengths)).repeat(counts)
    return owners, (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * size
