"""The books of one node: which sequence is in which state, and which blocks it holds."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from baton.scheduling._block_hash import prompt_hashes
from baton.scheduling._block_pool import BlockPool
from baton.scheduling._gate import AdapterSlots, Gate, WindowGate
from baton.scheduling._levels import Level, Levels
from baton.scheduling._prefix_cache import PrefixCache
from baton.scheduling._queue import ArrivalQueue
from baton.scheduling._sequence import TRANSITIONS, Sequence, State
from baton.scheduling._state_pool import StatePool
from baton.scheduling._window_pool import WindowPool
from baton.settings import SchedulerConfig

_QUEUED = (State.WAITING, State.ASKING)
_WITHOUT_BLOCKS = (State.PENDING, State.EXPECTED, *_QUEUED)
_HOLDING_OUTSIDE_DECODE = (State.GRANTED, State.PREFILLING, State.SENDING, State.MOVING, State.LEAVING)


class Load(NamedTuple):
    running: int
    waiting: int
    kv_tokens: int
    prefill_tokens: int
    blocks_held: int


def _queue_for(config: SchedulerConfig) -> ArrivalQueue:
    return ArrivalQueue(long_above=config.budget if config.chunk_size is None else None)


class Ledger:
    """Every change of state or of blocks goes through here. No operation costs more for a longer queue."""

    def __init__(self, config: SchedulerConfig) -> None:
        self._config = config
        self.cache = PrefixCache(config.block_size)
        self.pool = BlockPool(config.num_blocks, self.cache)
        self.windows = WindowPool(config, config.window) if config.window else None
        self.states = StatePool(config, self.cache) if config.state_slots else None
        self.prefill_queue = _queue_for(config)
        # Dictionaries serve as sets that keep their order.
        self.by_state: dict[State, dict[Sequence, None]] = {state: {} for state in State if state is not State.DONE}
        self.chunk_queue = self.by_state[State.PREFILLING]
        self.decoding = self.by_state[State.DECODING]
        self._tokens_in = dict.fromkeys(_WITHOUT_BLOCKS, 0)
        self._levels = Levels() if config.has_priorities else None
        self._decode_holders: Counter[int] = Counter()  # Of each block that a decoding sequence holds.

    def reconfigure(self, config: SchedulerConfig) -> None:
        self._config, self.prefill_queue = config, _queue_for(config)
        if not config.prefix_caching:
            self.flush_cache()

    def enter(self, sequence: Sequence) -> None:
        state = sequence.state
        self.by_state[state][sequence] = None
        if state in _WITHOUT_BLOCKS:
            self._tokens_in[state] += len(sequence.tokens)
            if self._levels:
                self._levels.count(sequence, 1)
        if state in _QUEUED:
            self.prefill_queue.add(sequence)
        if state is State.DECODING:
            self._decode_holders.update(sequence.blocks)

    def move(self, sequence: Sequence, state: State) -> None:
        """Change a sequence's state. One that waits again or is done gives up its blocks."""
        old = sequence.state
        assert state in TRANSITIONS[old], f"a sequence cannot go from {old.name} to {state.name}"
        del self.by_state[old][sequence]
        if old in _WITHOUT_BLOCKS:
            self._tokens_in[old] -= len(sequence.tokens)
            if self._levels:
                self._levels.count(sequence, -1)
        if old in _QUEUED:
            self.prefill_queue.remove(sequence)
            sequence.hashes = None
        if old is State.DECODING:
            for block in sequence.blocks:
                if remaining := self._decode_holders.pop(block) - 1:
                    self._decode_holders[block] = remaining
        if state in (State.WAITING, State.DONE):
            self.pool.give_back(sequence.blocks)
            sequence.blocks, sequence.computed, sequence.cache_tip = [], 0, None
            sequence.draft, sequence.draft_computed = (), 0
            if self.windows:
                self.windows.release(sequence)
            if self.states:
                self.states.release(sequence)
        sequence.state = state
        if state is not State.DONE:
            self.enter(sequence)

    def gate(self) -> Gate:
        size = self._config.block_size
        others = [sequence for state in _HOLDING_OUTSIDE_DECODE for sequence in self.by_state[state]]
        promised = sum([max(0, sequence.footprint(size) - len(sequence.blocks)) for sequence in others])
        slots_left = self._config.max_num_seqs - self._running()
        counts = size, self.pool.free - promised, slots_left, len(self._decode_holders)
        gate = WindowGate(self.windows, others, *counts) if self.windows else Gate(*counts)
        if self._config.max_loras:
            gate.adapters = AdapterSlots(self._config.max_loras, self._admitted())
        if self.states:
            gate.states_left = self.states.pool.free
        return gate

    def may_admit(self, gate: Gate, sequence: Sequence) -> bool:
        """A cheap test, which passes in vain only for colliding hashes, scores, or a lost window or snapshot."""
        return gate.has_place(sequence) and self._may_share(sequence, gate.shortfall(sequence))

    def admit(self, gate: Gate, sequence: Sequence) -> bool:
        """Pass a queued sequence through the gate, and pin its cache hit. The caller then moves it on."""
        if not self.may_admit(gate, sequence):
            return False
        # The cache holds no logits, so a hit must end before the token that predicts the first unscored one.
        tokens = sequence.tokens[: sequence.unscored.start] if sequence.unscored else sequence.tokens
        chain = self.cache.match(tokens, sequence.request.cache_key)
        hit = [link.block for link in chain] if self._config.prefix_caching else self._held_by_sibling(sequence)
        matched = depth = len(hit)
        if windows := self.windows:
            sibling = None if self._config.prefix_caching else self._sibling(sequence)
            find = windows.lent_by(sibling) if sibling else windows.cached(chain)
            depth = windows.longest_hit(sequence, matched, find)
        elif self.states and sequence.state is State.WAITING:  # An ask's state comes with its KV.
            depth = self.states.longest_hit(chain)
        if depth < matched:
            # Without those hashes, the cheap test will not pass in vain again.
            del chain[depth:], hit[depth:], (sequence.hashes or [])[depth:]
        if not gate.reserve(sequence, shared=sum(map(self.pool.is_held, hit))):
            return False
        self.pool.share(hit)
        sequence.blocks, sequence.computed = hit, len(hit) * self._config.block_size
        sequence.cache_tip, sequence.matched_blocks = chain[-1] if chain else None, matched
        if windows:
            windows.pin(sequence, find)
        if states := self.states:
            states.admit(sequence, sequence.cache_tip if sequence.state is State.WAITING else None)
            gate.states_left = min(gate.states_left, states.pool.free)  # It may have pinned a snapshot too.
            if self._config.prefix_caching:
                states.plan_snapshots(sequence)
        return True

    def has_free_slot(self) -> bool:
        return self._running() < self._config.max_num_seqs and not (self.states and not self.states.pool.free)

    @property
    def free_blocks(self) -> int:
        """In the pool that has fewer."""
        return min(self.pool.free, self.windows.pool.free) if self.windows else self.pool.free

    def grow(self, sequence: Sequence, tokens: int) -> bool:
        """Give a sequence blocks for `tokens` tokens in all, or none if too few are free."""
        needed = -(-tokens // self._config.block_size)
        missing = needed - len(sequence.blocks)
        if missing > self.pool.free or (self.windows and not self.windows.grow(sequence, needed)):
            return False
        for _ in range(missing):
            sequence.blocks.append(block := self.pool.take())
            if sequence.state is State.DECODING:
                self._decode_holders[block] = 1
        return True

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """Also move its window on. No running step may hold the sequence."""
        if self._config.prefix_caching:
            known = sequence.cache_tip.depth if sequence.cache_tip else 0
            sequence.cache_tip = tip = self.cache.extend(
                sequence.cache_tip, sequence.tokens, sequence.blocks, sequence.computed, sequence.request.cache_key
            )
            for index, block in enumerate(sequence.blocks[known : tip.depth], known):
                self.pool.supersede(block)
                if self.windows and (link := self.cache.link_of(block)):
                    self.windows.cache(sequence, index, link)
        if self.windows:
            self.windows.slide(sequence)

    def hit_hashes(self) -> Iterable[int]:
        """Of the cached blocks at which a hit can end."""
        return (self.states or self.cache).hashes()

    def take_hit_changes(self) -> dict[int, bool]:
        changes = self.cache.take_changes()
        return self.states.take_changes() if self.states else changes

    def flush_cache(self) -> int:
        """Window blocks and snapshots are found only through the cache's links, so they are lost with those."""
        self.pool.empty_evictable()
        return self.cache.clear()

    def note_draft_kv(self, sequence: Sequence, start: int, stop: int) -> None:
        """The draft model's KV of a sequence now ends at `stop`. That of a block with a draft in it may not last."""
        size, sequence.draft_computed = self._config.block_size, stop
        self.pool.drafted.update(sequence.blocks[start // size : min(stop, len(sequence.tokens)) // size])

    def find_draft_kv(self, sequence: Sequence) -> None:
        """Pass over the blocks that the draft model has read for other sequences."""
        size, index = self._config.block_size, sequence.draft_computed // self._config.block_size
        while (index := index + 1) * size <= sequence.computed and sequence.blocks[index - 1] in self.pool.drafted:
            sequence.draft_computed = index * size

    def load(self) -> Load:
        admitted = self._admitted()
        unfinished = sum([len(sequence.tokens) - sequence.computed for sequence in self.chunk_queue])
        return Load(
            running=len(admitted),
            waiting=len(self.by_state[State.PENDING]) + len(self.by_state[State.EXPECTED]) + len(self.prefill_queue),
            kv_tokens=sum(self._tokens_in.values()) + sum([len(sequence.tokens) for sequence in admitted]),
            prefill_tokens=self._tokens_in[State.PENDING] + self._tokens_in[State.WAITING] + unfinished,
            blocks_held=self._blocks_held(),
        )

    def levels(self) -> list[Level]:
        return self._levels.report(self._admitted()) if self._levels else []

    def _blocks_held(self) -> int:
        """With two pools, the fuller one's share of `num_blocks`."""
        if self.states:
            return max(self.pool.held, self.states.pool.held * self._config.num_blocks // self._config.state_slots)
        if not self.windows:
            return self.pool.held
        return max(self.pool.held, self.windows.pool.held * self._config.num_blocks // self._config.window_blocks)

    def _admitted(self) -> list[Sequence]:
        return [sequence for state in (*_HOLDING_OUTSIDE_DECODE, State.DECODING) for sequence in self.by_state[state]]

    def _may_share(self, sequence: Sequence, count: int) -> bool:
        """Whether its first `count` blocks may be held already. A blocked head asks at every event, so this is cheap.

        Whoever holds a link of a chain holds all those before it, so the last one tells.
        """
        if not count or not self._config.prefix_caching:
            return not count or count <= len(self._held_by_sibling(sequence))
        if sequence.hashes is None:
            sequence.hashes = list(prompt_hashes(sequence.tokens, self._config.block_size, sequence.request.cache_key))
        link = self.cache.candidate(sequence.hashes[count - 1]) if count <= len(sequence.hashes) else None
        return link is not None and self.pool.is_held(link.block)

    def _held_by_sibling(self, sequence: Sequence) -> list[int]:
        """The prompt's full blocks, if another choice of the same attempt is decoding. This needs no cache."""
        sibling = self._sibling(sequence)
        tokens = min(len(sequence.request.prompt), len(sequence.tokens) - 1)
        return sibling.blocks[: tokens // self._config.block_size] if sibling else []

    def _sibling(self, sequence: Sequence) -> Sequence | None:
        return next((each for each in self.decoding if each.attempt == sequence.attempt), None)

    def _running(self) -> int:
        return len(self.decoding) + sum(len(self.by_state[state]) for state in _HOLDING_OUTSIDE_DECODE)
