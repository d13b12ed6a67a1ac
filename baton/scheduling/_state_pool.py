"""The slots of recurrent states: one for each admitted sequence, and the rest for snapshots, which hits start from.

A snapshot costs no copy. A sequence leaves the slot that it has just written to the cache, and its next step reads
that slot and writes a fresh one. So a snapshot can only be where a step ends.
"""

from collections.abc import Iterable
from typing import NamedTuple

from baton.scheduling._block_pool import BlockPool
from baton.scheduling._prefix_cache import Link, PrefixCache
from baton.scheduling._sequence import Sequence, State
from baton.settings import SchedulerConfig

_INTERVAL_TOKENS = 64
_LEAST_INTERVAL_BLOCKS = 4  # It must cover the margin, and the partial blocks of a prompt and of a short answer.


class CopyState(NamedTuple):
    """Work for the caller, as `CopyBlock` is."""

    source: int
    target: int


class _Snapshots:
    """Which slot has the state at the end of which link of the prefix cache. None outlives its link."""

    def __init__(self) -> None:
        self.slots: dict[int, int] = {}  # By the link's hash.
        self.changes: dict[int, bool] = {}
        self._hashes: dict[int, int] = {}

    def add(self, link: Link, slot: int) -> None:
        self.slots[link.hash], self._hashes[slot], self.changes[link.hash] = slot, link.hash, True

    def copies(self, slot: int) -> list[int]:
        return [slot] if slot in self._hashes else []

    def evict(self, slot: int) -> None:
        if (digest := self._hashes.pop(slot, None)) is not None:
            del self.slots[digest]
            self.changes[digest] = False


class StatePool:
    """Invariant: an admitted sequence has a `state_slot` of its own, and no step writes to a snapshot.

    A sequence never needs another slot in order to finish. It takes one only if one is free, and holds the two only
    until its next step has ended.
    """

    def __init__(self, config: SchedulerConfig, cache: PrefixCache) -> None:
        assert not config.window, "no hit is looked for that has both a window and a snapshot"
        self._snapshots = _Snapshots()
        self.pool = BlockPool(config.state_slots, self._snapshots)
        self._cache = cache
        self._size = size = config.block_size
        self.interval = max(_LEAST_INTERVAL_BLOCKS, -(-_INTERVAL_TOKENS // size)) * size
        # A chat's next turn may part from this one's prompt just before its end, where a template opens a thought.
        self._margin = self.interval // _LEAST_INTERVAL_BLOCKS
        cache.on_forget = self._forget

    def hashes(self) -> Iterable[int]:
        """Of the links at which a hit can end."""
        return self._snapshots.slots.keys()

    def take_changes(self) -> dict[int, bool]:
        changes, self._snapshots.changes = self._snapshots.changes, {}
        return changes

    def longest_hit(self, chain: list[Link]) -> int:
        return next((link.depth for link in reversed(chain) if link.hash in self._snapshots.slots), 0)

    def admit(self, sequence: Sequence, hit: Link | None = None) -> None:
        """A slot must be free. If that is the `hit`'s own snapshot, the sequence uses it up."""
        sequence.snapshot = self._snapshots.slots[hit.hash] if hit else None
        if sequence.snapshot is not None:
            self.pool.share([sequence.snapshot])
            if not self.pool.free:
                self._snapshots.evict(sequence.snapshot)
                sequence.state_slot, sequence.snapshot = sequence.snapshot, None
                return
        sequence.state_slot = self.pool.take()

    def plan_snapshots(self, sequence: Sequence) -> None:
        """For a prefill that has just got its hit: near its prompt's end, and where it parts from cached blocks."""
        size, hit, prompt = self._size, sequence.computed, len(sequence.request.prompt)
        last = (prompt - self._margin) // size * size if prompt - hit > self.interval - size else 0
        parting = matched if (matched := sequence.matched_blocks * size) - hit >= self.interval else 0
        sequence.snapshot_stops = tuple(sorted(stop for stop in (parting, last) if stop > hit))

    def cut(self, sequence: Sequence, stop: int) -> int:
        """Where a chunk should end that could go on to `stop`."""
        stops = sequence.snapshot_stops if self.pool.free else ()
        return next((each for each in stops if sequence.computed < each < stop), stop)

    def stepped(self, sequence: Sequence) -> None:
        """After each step that computed the sequence, once its full blocks are cached."""
        if sequence.snapshot is not None:
            self.pool.give_back([sequence.snapshot])
            sequence.snapshot = None
        tip = sequence.cache_tip
        if not tip or tip.depth * self._size != sequence.computed or self._cache.candidate(tip.hash) is not tip:
            return
        if sequence.state is State.PREFILLING and sequence.computed in sequence.snapshot_stops:
            self._keep(sequence, tip)
        elif sequence.state is State.DECODING:
            self._keep_answer(sequence, tip)

    def fork(self, root: Sequence, fork: Sequence) -> CopyState:
        self.admit(fork)
        assert root.current_state is not None
        assert fork.state_slot is not None
        return CopyState(root.current_state, fork.state_slot)

    def held_by(self, sequence: Sequence) -> list[int]:
        return [slot for slot in (sequence.snapshot, sequence.state_slot) if slot is not None]

    def release(self, sequence: Sequence) -> None:
        self.pool.give_back(self.held_by(sequence))
        sequence.state_slot = sequence.snapshot = None

    def _keep_answer(self, sequence: Sequence, tip: Link) -> None:
        """At an answer's first full block, and then once an interval. Only the newest is kept."""
        last = sequence.answer_snapshot
        if tip.hash in self._snapshots.slots or (last and (tip.depth - last.depth) * self._size < self.interval):
            return
        if last and self._cache.candidate(last.hash) is last:
            self._forget(last)
        if self._keep(sequence, tip):
            sequence.answer_snapshot = tip

    def _keep(self, sequence: Sequence, tip: Link) -> bool:
        if tip.hash in self._snapshots.slots or not self.pool.free:
            return False
        assert sequence.state_slot is not None
        self._snapshots.add(tip, sequence.state_slot)
        sequence.snapshot, sequence.state_slot = sequence.state_slot, self.pool.take()
        return True

    def _forget(self, link: Link) -> None:
        """Its snapshot's slot becomes empty, as soon as no one reads it."""
        if (slot := self._snapshots.slots.get(link.hash)) is not None:
            self.pool.share([slot])
            self._snapshots.evict(slot)
            self.pool.give_back([slot])
