"""Recurrent states that are marks of the tokens in them. Every step checks the one that it reads."""

import struct
from collections import Counter
from dataclasses import replace
from itertools import product

from baton.core import StateShape
from baton.scheduling import State
from tests.marked_engine import GuidedEngine

STATE = StateShape(layers=3, heads=8, head_bytes=8)


class MarkedStates:
    def __init__(self, slots, heads=range(STATE.heads)):
        """`heads` are this rank's."""
        self.shape, self.slots = replace(STATE, heads=len(heads)), slots
        self._parts = list(product(range(STATE.layers), range(len(heads))))
        self._first = heads.start
        self._values = [dict.fromkeys(self._parts, -1) for _ in range(slots)]

    def step(self, slices, mark_at):
        """`mark_at(piece, length)` stands for so many of its tokens, and is known from the KV."""
        read = Counter(piece.state_from for piece in slices if piece.state_from != piece.state_to)
        written = Counter(piece.state_to for piece in slices)
        assert max((written + Counter(written.keys() & read)).values()) == 1, "a state is shared"
        for piece in slices:
            assert (piece.state_from is None) == (piece.start == 0)
            if piece.start:
                assert self._values[piece.state_from] == self._of(mark_at(piece, piece.start)), "a state is wrong"
            self._values[piece.state_to] = self._of(mark_at(piece, piece.stop))

    def read_into(self, out, slot, layers, heads):
        marks = [self._values[slot][part] for part in product(layers, heads)]
        out[:] = struct.pack(f"{len(marks)}q", *marks)

    def write(self, slot, layers, heads, data):
        parts = list(product(layers, heads))
        self._values[slot].update(zip(parts, struct.unpack(f"{len(parts)}q", data), strict=True))

    def copy(self, source, target):
        self._values[target] = dict(self._values[source])

    def _of(self, mark):
        return {(layer, head): hash((mark, layer, self._first + head)) for layer, head in self._parts}


class RecurrentEngine(GuidedEngine):
    def __init__(self, config, vocabulary):
        super().__init__(config, vocabulary)
        self.shape = replace(self.shape, state=STATE)
        self.states = MarkedStates(config.state_slots)

    def run(self, slices, on_layer=None):
        samples = super().run(slices, on_layer)
        self.states.step(slices, lambda piece, length: self.marks(piece.blocks, length)[-1])
        return samples


def check_state_pool(ledger):
    states, holders = ledger.states, Counter()
    for state, sequences in ledger.by_state.items():
        is_admitted = state not in (State.PENDING, State.EXPECTED, State.WAITING, State.ASKING)
        for sequence in sequences:
            holders.update(held := states.held_by(sequence))
            assert (sequence.state_slot is not None) == is_admitted == bool(held), "a slot is held by the wrong one"
            assert not states._snapshots.copies(sequence.state_slot), "a sequence would write to a snapshot"
    assert holders == states.pool._holders, "the pool's counts differ from what the sequences hold"
    assert all(ledger.cache.candidate(digest) for digest in states.hashes()), "a snapshot outlived its blocks"
