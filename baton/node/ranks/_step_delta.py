"""A step as rank 0 tells it to the other ranks: only what the last step did not already say. Pure code.

They neither sample nor read tokens whose KV exists, so their slices have zeros for those, and no sampling or guide.
"""

from collections.abc import Sequence
from typing import NamedTuple

from baton.core import Sampling, Slice

_NO_SAMPLING = Sampling()


class Step(NamedTuple):
    # For each slice: the index of the last step's slice that it continues, or -1; its start and stop; its tokens
    # from the start; its further blocks; its prompt's length; how many choices it has; the positions that it
    # scores, if any; and its draft.
    slices: list[tuple[int, int, int, list[int], list[int], int, int, range | None, tuple[int, ...]]]
    # With windowed layers, for each slice: how much of the last step's table of those stands, and what follows.
    window_blocks: list[tuple[int, list[int]]]
    states: list[tuple[int | None, int]]  # With recurrent layers, for each slice: the slots that it reads and writes.
    adapters: dict[int, str]  # By the index of each slice that has one.


class StepWriter:
    def __init__(self) -> None:
        # By the identity of a sequence's table. That is only a hint, so a copy is kept to check it.
        self._last: dict[int, tuple[int, list[int]]] = {}
        self._window_tables: list[tuple[list[int], int]] = []  # The last step's, and their lengths. They only grow.

    def write(self, slices: Sequence[Slice]) -> Step:
        last, self._last, step = self._last, {}, Step([], [], [], {})
        tables, self._window_tables = self._window_tables, []
        for index, piece in enumerate(slices):
            earlier, known = last.pop(id(piece.blocks), (-1, []))
            if piece.blocks[: len(known)] != known:
                earlier, known = -1, []
            further = piece.blocks[len(known) :]
            known += further
            self._last[id(piece.blocks)] = index, known
            tokens = piece.tokens[piece.start : piece.stop + 1]  # A score is of the token that comes next.
            asked = len(piece.choices), piece.scored or None, piece.draft
            step.slices.append((earlier, piece.start, piece.stop, tokens, further, piece.prompt_len, *asked))
            if table := piece.window_blocks:
                kept = tables[earlier][1] if earlier >= 0 and tables[earlier][0] is table else 0
                step.window_blocks.append((kept, table[kept:]))
                self._window_tables.append((table, len(table)))
            if piece.state_to is not None:
                step.states.append((piece.state_from, piece.state_to))
            if piece.adapter:
                step.adapters[index] = piece.adapter
        return step


class StepReader:
    def __init__(self) -> None:
        self._last: list[Slice] = []

    def read(self, step: Step) -> list[Slice]:
        """This changes the last step's lists, so that step must have ended."""
        last, self._last = self._last, []
        for earlier, start, stop, fresh, further, prompt_len, choices, scored, draft in step.slices:
            tokens, blocks = (last[earlier].tokens, last[earlier].blocks) if earlier >= 0 else ([], [])
            tokens += [0] * (start - len(tokens))
            tokens[start:] = fresh
            blocks += further
            piece = Slice(tokens, start, stop, blocks, prompt_len, _NO_SAMPLING, range(choices))
            piece.scored, piece.draft = scored or range(0), draft
            if step.window_blocks:
                kept, rest = step.window_blocks[len(self._last)]
                piece.window_blocks = table = (kept and last[earlier].window_blocks) or []
                table += rest
            if step.states:
                piece.state_from, piece.state_to = step.states[len(self._last)]
            piece.adapter = step.adapters.get(len(self._last), "")
            self._last.append(piece)
        return self._last
