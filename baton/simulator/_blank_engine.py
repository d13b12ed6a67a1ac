"""An engine that computes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from baton.core import Grammar, KVBytes, KVShape, OnLayer, Sample, Slice, StateShape, Window


class _BlankGuide:
    """Every grammar allows the one token that there is. It is its own maker."""

    failure = ""

    def make(self, grammar: Grammar, outputs: Mapping[int, list[int]]) -> "_BlankGuide":
        return self

    def allowed(self, choice: int, tokens: list[int], start: int) -> bytes:
        return b"\1"


class _BlankStates:
    def __init__(self, shape: StateShape, slots: int) -> None:
        self.shape = shape
        self.slots = slots

    def read_into(self, out: KVBytes, slot: int, layers: range, heads: range) -> None:
        """It is zeros already."""

    def write(self, slot: int, layers: range, heads: range, data: KVBytes) -> None:
        """There is nothing to keep."""

    def copy(self, source: int, target: int) -> None:
        """There is nothing to copy."""


class BlankEngine:
    """Its KV is zeros, and so are its tokens. It is its own cache."""

    kernel = "none"
    guides = _BlankGuide()
    graph_steps = 0
    allocate_on_device = None
    states: _BlankStates | None = None
    shape = KVShape(layers=1, heads=1, head_dim=1, item_bytes=1)

    def __init__(self, window: Window | None = None, state_slots: int = 0, state_tokens: int = 0) -> None:
        """The last layer is among those with the `window`. A state is as large as the KV of `state_tokens`."""
        if window:
            self.shape = replace(self.shape, layers=max(window.layers) + 1, window=window)
        if state_slots:
            self.states = _BlankStates(StateShape(1, 1, max(1, state_tokens) * self.shape.token_bytes), state_slots)
            self.shape = replace(self.shape, state=self.states.shape)

    @property
    def cache(self) -> "BlankEngine":
        return self

    def run(self, slices: Sequence[Slice], on_layer: OnLayer | None = None) -> list[list[Sample]]:
        sample = Sample(0)
        return [[sample] * len(piece.choices) * piece.draws for piece in slices]

    def read_into(self, out: KVBytes, blocks: Sequence[int], tokens: range, layers: range, heads: range) -> None:
        """It is zeros already."""

    def write(
        self, blocks: Sequence[int], tokens: range, layers: range, data: KVBytes, heads: range | None = None
    ) -> None:
        """There is nothing to keep."""

    def copy_block(self, source: int, target: int, windowed: bool = False) -> None:
        """There is nothing to copy."""

    def expect(self, blocks: Sequence[int], windowed: bool = False) -> None:
        """There is nothing to prepare."""
