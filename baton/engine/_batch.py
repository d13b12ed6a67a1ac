"""A step's slices laid end to end, one row for each token to compute."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.core import Slice

BAD_WINDOW_TABLE = "a block table of the windowed layers is too short, or points outside their pool"
NO_STATE = -1


class Span(NamedTuple):
    """Consecutive rows that hold consecutive tokens of one sequence. The GPU's kernels read these fields, in order."""

    row: int
    length: int
    position: int
    table: int  # Where the sequence's block table starts in `Batch.blocks`.


class StateSpan(NamedTuple):
    """A slice's rows, and the slots of its recurrent state. The kernels read these fields, in order."""

    row: int
    length: int
    source: int  # NO_STATE at a sequence's start.
    target: int


class Limits(NamedTuple):
    block_size: int
    num_blocks: int
    max_model_len: int
    vocab_size: int
    window_blocks: int = 0  # If the windowed layers have a pool of their own.
    state_slots: int = 0  # If the model has recurrent layers.

    def check(self, slices: Sequence[Slice]) -> None:
        """Raise ValueError for what the model cannot take. `Rows.of` checks the rest."""
        for piece in slices:
            if piece.stop > self.max_model_len:
                raise ValueError(f"a sequence is longer than the limit of {self.max_model_len} tokens")
            tokens = piece.between(piece.start, piece.stop + bool(piece.scored))
            if tokens and not 0 <= min(tokens) <= max(tokens) < self.vocab_size:
                raise ValueError(f"a token lies outside the vocabulary of {self.vocab_size}")

    def state_spans(self, slices: Sequence[Slice]) -> list[StateSpan]:
        """Raise ValueError for slots that are missing, or with which one slice would spoil another's state."""
        if not self.state_slots:
            return []
        spans, row, slots = [], 0, range(self.state_slots)
        for piece in slices:
            source, target = piece.state_from, piece.state_to
            if piece.draft:
                raise ValueError("a recurrent state cannot be rewound, so it takes no draft")
            if target is None or target not in slots or not (source in slots if piece.start else source is None):
                raise ValueError(
                    f"tokens {piece.start} to {piece.stop} cannot go from the state in slot {source} to slot {target}, "
                    f"in a pool of {self.state_slots}"
                )
            spans.append(StateSpan(row, piece.stop - piece.start, NO_STATE if source is None else source, target))
            row += piece.stop - piece.start
        written = {span.target for span in spans}
        if len(written) < len(spans) or any(span.source != span.target and span.source in written for span in spans):
            raise ValueError("a slice uses a slot of the states that another slice of its step writes")
        return spans


class Rows(NamedTuple):
    tokens: list[int]
    positions: list[int]
    blocks: list[int]
    spans: list[Span]
    wanted: list[int]  # Those whose logits are needed: of each slice, the rows that score, then those that draw.

    @classmethod
    def of(cls, slices: Sequence[Slice], block_size: int, num_blocks: int) -> "Rows":
        """Raise ValueError for a slice that would take a kernel outside its tokens or the pool."""
        tokens: list[int] = []
        positions: list[int] = []
        blocks: list[int] = []
        spans = []
        wanted: list[int] = []
        for piece in slices:
            needed = -(-piece.stop // block_size)
            if not 0 <= piece.start < piece.stop <= len(piece.tokens) + len(piece.draft) or len(piece.blocks) < needed:
                raise ValueError(
                    f"cannot compute tokens {piece.start} to {piece.stop} of a sequence "
                    f"with {len(piece.tokens)} tokens and {len(piece.blocks)} blocks"
                )
            if scored := piece.scored:
                if scored[0] <= piece.start or scored[-1] > min(piece.stop, len(piece.tokens) - 1):
                    raise ValueError(f"tokens {piece.start} to {piece.stop} cannot score the positions in {scored}")
                wanted += [len(tokens) + position - 1 - piece.start for position in scored]
            spans.append(Span(len(tokens), piece.stop - piece.start, piece.start, len(blocks)))
            tokens += piece.between(piece.start, piece.stop)
            positions += range(piece.start, piece.stop)
            blocks += piece.blocks[:needed]
            wanted += range(len(tokens) - piece.draws, len(tokens))
        if min(blocks) < 0 or max(blocks) >= num_blocks:
            raise ValueError(f"a block table points outside the pool of {num_blocks} blocks")
        return cls(tokens, positions, blocks, spans, wanted)


@dataclass(frozen=True, slots=True)
class Batch:
    """`Rows` on the model's device."""

    tokens: Tensor
    positions: Tensor
    blocks: Tensor
    window_blocks: Tensor  # The tables of the windowed layers, laid out as `blocks`. With one pool, the very same.
    spans: list[Span]
    prompt_lens: list[int]  # Of each span's sequence.
    wanted_rows: Tensor
    states: list[StateSpan] = field(default_factory=list, kw_only=True)  # If the model has recurrent layers.

    @classmethod
    def of(
        cls, slices: Sequence[Slice], block_size: int, num_blocks: int, device: torch.device, window_blocks: int = 0
    ) -> "Batch":
        def tensor(values: list[int]) -> Tensor:
            return torch.from_numpy(np.array(values, np.int64)).to(device)  # Far quicker than torch.tensor.

        rows = Rows.of(slices, block_size, num_blocks)
        tokens, positions, blocks = tensor(rows.tokens), tensor(rows.positions), tensor(rows.blocks)
        windows = tensor(_window_tables(slices, block_size, window_blocks)) if window_blocks else blocks
        prompt_lens = [piece.prompt_len for piece in slices]
        return cls(tokens, positions, blocks, windows, rows.spans, prompt_lens, tensor(rows.wanted))


def _window_tables(slices: Sequence[Slice], block_size: int, window_blocks: int) -> list[int]:
    tables: list[int] = []
    for piece in slices:
        table = (piece.window_blocks or [])[: (needed := -(-piece.stop // block_size))]
        if len(table) < needed or min(table) < 0 or max(table) >= window_blocks:
            raise ValueError(BAD_WINDOW_TABLE)
        tables += table
    return tables
