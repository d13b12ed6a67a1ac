"""The full-footprint gate: a request is admitted only if everything admitted can still finish its prefill."""

import math
from collections import Counter

from baton.scheduling._sequence import Sequence
from baton.scheduling._window_pool import WindowPool

_GROWTH_MARGIN_DIVISOR = 10  # Running decodes reserve a tenth more than they hold.


class AdapterSlots:
    """A node runs only so many LoRA adapters at once. As with blocks, a sequence has its slot from its admission on."""

    def __init__(self, count: int, admitted: list[Sequence]) -> None:
        self._count = count
        self._users = Counter([adapter for each in admitted if (adapter := each.request.adapter)])

    def has_place(self, sequence: Sequence) -> bool:
        adapter = sequence.request.adapter
        return not adapter or adapter in self._users or len(self._users) < self._count

    def take(self, sequence: Sequence) -> None:
        if adapter := sequence.request.adapter:
            self._users[adapter] += 1

    def relieve(self, victims: list[Sequence]) -> None:
        self._users -= Counter([each.request.adapter for each in victims])

    def to_free(self, sequence: Sequence, victims: list[Sequence]) -> str | None:
        """If it lacks a slot: of the adapters that only `victims` use, that whose first user comes last among them."""
        if self.has_place(sequence):
            return None
        counts = Counter([each.request.adapter for each in victims])
        return next((each for each in reversed(counts) if counts[each] == self._users[each]), None)


class Gate:
    """What a node has not yet promised, for the length of one pass over its queue."""

    def __init__(self, block_size: int, blocks_left: int, slots_left: int, decode_blocks: int) -> None:
        self._block_size = block_size
        self._blocks_left = blocks_left
        self._slots_left = slots_left
        self.adapters: AdapterSlots | None = None
        self.states_left = math.inf  # With recurrent layers, a sequence needs a slot of their pool too.
        self._margin = -(-decode_blocks // _GROWTH_MARGIN_DIVISOR)

    def has_place(self, sequence: Sequence) -> bool:
        """Whether it would fit if it shared all of its blocks."""
        return self._has_slot and (not self.adapters or self.adapters.has_place(sequence))

    def has_room(self, blocks: int, window_blocks: int, *, is_new: bool) -> bool:
        """For so many more blocks of a sequence that moves here. A new one also needs a slot, and room to grow."""
        if is_new:
            return self._has_slot and blocks + self._margin <= self._blocks_left
        return blocks <= max(0, self._blocks_left)

    def shortfall(self, sequence: Sequence) -> int:
        """How many blocks a queued sequence must share with admitted ones in order to fit."""
        margin = self._margin if sequence.needs_margin else 0
        return max(0, sequence.footprint(self._block_size) + margin - self._blocks_left)

    def relieve(self, victims: list[Sequence]) -> None:
        """Suppose that admitted sequences were gone. This is the most to be gained, as others may hold their blocks."""
        self._slots_left += len(victims)
        self.states_left += sum([1 + (each.snapshot is not None) for each in victims])
        if self.adapters:
            self.adapters.relieve(victims)
        self._blocks_left += len(set[int]().union(*(victim.blocks for victim in victims)))
        self._blocks_left += sum([max(0, each.footprint(self._block_size) - len(each.blocks)) for each in victims])

    def reserve(self, sequence: Sequence, shared: int = 0) -> bool:
        """Set aside a slot and a footprint, less the `shared` blocks that are held already, if both are there."""
        if not self.has_place(sequence) or self.shortfall(sequence) > shared:
            return False
        self._slots_left -= 1
        self.states_left -= 1
        if self.adapters:
            self.adapters.take(sequence)
        self._blocks_left -= sequence.footprint(self._block_size) - shared
        return True

    @property
    def _has_slot(self) -> bool:
        return self._slots_left > 0 and self.states_left > 0


class WindowGate(Gate):
    """A sequence must also fit in the pool of the windowed layers."""

    def __init__(self, windows: WindowPool, unfinished: list[Sequence], *counts: int) -> None:
        """`unfinished` are the admitted sequences that do not decode. `counts` are as for any gate.

        From any moment on, a prefill adds at most its promise to the blocks that were held at that moment. So the
        prefills can all finish once the decodes have, whichever of their blocks they share.
        """
        super().__init__(*counts)
        self._windows = windows
        self._windows_left = windows.pool.free - sum(map(windows.promised, unfinished))
        self._window_margin = min(self._margin, windows.pool.held // _GROWTH_MARGIN_DIVISOR)

    def has_place(self, sequence: Sequence) -> bool:
        margin = self._window_margin if sequence.needs_margin else 0
        return super().has_place(sequence) and self._windows.footprint(sequence) + margin <= self._windows_left

    def has_room(self, blocks: int, window_blocks: int, *, is_new: bool) -> bool:
        fits = window_blocks + self._window_margin * is_new <= self._windows_left
        return fits and super().has_room(blocks, window_blocks, is_new=is_new)

    def relieve(self, victims: list[Sequence]) -> None:
        super().relieve(victims)
        self._windows_left += len(set[int]().union(*map(self._windows.held_by, victims)))
        self._windows_left += sum(map(self._windows.promised, victims))

    def reserve(self, sequence: Sequence, shared: int = 0) -> bool:
        if fits := super().reserve(sequence, shared):
            self._windows_left -= self._windows.footprint(sequence)
        return fits
