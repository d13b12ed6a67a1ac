"""A step's rows as arrays, made with little work while the device waits for them."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.core import Slice
from baton.engine._batch import BAD_WINDOW_TABLE, Limits, Rows, Span, StateSpan

_Table = tuple[list[int], bytes, int]  # Block numbers that have been checked, the same as int32, and the last index.


class PackedRows(NamedTuple):
    """`Rows`, as arrays."""

    tokens: NDArray[np.int64]
    positions: NDArray[np.int64]
    blocks: NDArray[np.int32]
    spans: NDArray[np.int64]
    wanted: NDArray[np.int64]
    window_blocks: NDArray[np.int32] | None = None  # As `blocks`, if the windowed layers have a pool of their own.
    states: Sequence[StateSpan] = ()


class _Tables:
    """The block tables of one pool that have been checked and converted."""

    def __init__(self, num_blocks: int, most: int) -> None:
        self.known: dict[int, _Table] = {}  # By the identity of a sequence's list. That is only a hint.
        self._num_blocks = num_blocks
        self._most = most  # Nobody says when a sequence ends, so they are swept at this many.

    def sweep(self, running: Iterable[object]) -> None:
        if len(self.known) > self._most:
            keys = set(map(id, running))
            self.known = {key: table for key, table in self.known.items() if key in keys}

    def renewed(self, blocks: list[int], needed: int) -> _Table | None:
        """The table of the first `needed` blocks, or None if they are too few or not all in the pool."""
        key, blocks = id(blocks), blocks if len(blocks) == needed else blocks[:needed]
        known, packed, _ = self.known.pop(key, ([], b"", 0))
        further = blocks[len(known) :]
        known += further
        if known != blocks:
            known, further, packed = list(blocks), blocks, b""
        if len(known) < needed or (further and not 0 <= min(further) <= max(further) < self._num_blocks):
            return None
        table = self.known[key] = known, packed + array("i", further).tobytes(), needed - 1
        return table


class RowPacker:
    """Keeps the block tables of decodes, since checking and converting them is most of a large step's work."""

    def __init__(self, limits: Limits, max_sequences: int) -> None:
        self._limits = limits
        self._max_sequences = max_sequences
        self._tables = _Tables(limits.num_blocks, 2 * max_sequences)
        self._window_tables = _Tables(limits.window_blocks, 2 * max_sequences)

    def pack(self, slices: Sequence[Slice]) -> PackedRows:
        """Raise ValueError as `Limits.check` and `Batch.of` do."""
        rows = self._rows(slices)._replace(states=self._limits.state_spans(slices))
        return rows._replace(window_blocks=self._window_blocks(slices)) if self._limits.window_blocks else rows

    def _rows(self, slices: Sequence[Slice]) -> PackedRows:
        tokens, starts, tables = self._leading_decodes(slices)
        limits, count, positions = self._limits, len(tokens), np.array(starts, np.int64)
        rows, needed = np.arange(count), positions // limits.block_size + 1
        spans = np.empty((count, 4), np.int64)
        spans[:, 0], spans[:, 1], spans[:, 2], spans[:, 3] = rows, 1, positions, needed.cumsum() - needed
        decodes = PackedRows(np.array(tokens, np.int64), positions, np.frombuffer(tables, np.int32), spans, rows)
        if count == len(slices):
            return decodes
        limits.check(slices[count:])
        rest = Rows.of(slices[count:], limits.block_size, limits.num_blocks)
        others = rest.spans
        if (
            0
            < sum([piece.stop - piece.start - 1 for piece in slices if piece.draft])
            <= self._max_sequences - len(slices)
        ):
            others = _with_lone_drafts(others, slices[count:])
        return PackedRows(
            np.array(tokens + rest.tokens, np.int64),
            np.array(starts + rest.positions, np.int64),
            np.concatenate([decodes.blocks, np.array(rest.blocks, np.int32)]),
            np.concatenate([spans, np.array(others) + np.array([count, 0, 0, len(decodes.blocks)])]),
            np.concatenate([rows, np.array(rest.wanted, np.int64) + count]),
        )

    def _leading_decodes(self, slices: Sequence[Slice]) -> tuple[list[int], list[int], bytes]:
        """The tokens, positions and joined tables of the slices before the first that is not a valid decode."""
        block_size, _, max_model_len, vocab_size, *_ = self._limits
        self._tables.sweep(piece.blocks for piece in slices)
        tokens, starts, tables, find = [], [], [], self._tables.known.get
        for piece in slices:
            start = piece.start
            if piece.stop != start + 1 or piece.scored or not piece.choices or not 0 <= start < len(piece.tokens):
                break
            token, table = piece.tokens[start], find(id(piece.blocks))
            if not (table and table[2] == start // block_size and table[0] == piece.blocks):
                table = self._tables.renewed(piece.blocks, start // block_size + 1)
            if not (table and start < max_model_len and 0 <= token < vocab_size):
                break
            tokens.append(token)
            starts.append(start)
            tables.append(table[1])
        return tokens, starts, b"".join(tables)

    def _window_blocks(self, slices: Sequence[Slice]) -> NDArray[np.int32]:
        self._window_tables.sweep(piece.window_blocks for piece in slices)
        block_size, tables, find = self._limits.block_size, [], self._window_tables.known.get
        for piece in slices:
            blocks, last = piece.window_blocks or [], (piece.stop - 1) // block_size
            if not ((table := find(id(blocks))) and table[2] == last and table[0] == blocks):
                table = self._window_tables.renewed(blocks, last + 1)
            if not table:
                raise ValueError(BAD_WINDOW_TABLE)
            tables.append(table[1])
        return np.frombuffer(b"".join(tables), np.int32)


def _with_lone_drafts(spans: list[Span], slices: Sequence[Slice]) -> list[Span]:
    """Each row of a draft attends as a decode, whose long context many programs share. A graph has room for so many."""
    cut = []
    for span, piece in zip(spans, slices, strict=True):
        row, length, position, table = span
        cut += [Span(row + done, 1, position + done, table) for done in range(length)] if piece.draft else [span]
    return cut
