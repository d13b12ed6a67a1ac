"""A sequence: the tokens of one choice on one node, and where they stand."""

from dataclasses import dataclass, field
from enum import Enum, auto

from baton.core import AttemptId, Guide, Request
from baton.scheduling._prefix_cache import Link


class State(Enum):
    PENDING = auto()  # To be computed here, but not yet queued. Its attempt's phase says what it waits for.
    EXPECTED = auto()  # Another node prefills it, and has yet to ask for blocks.
    WAITING = auto()  # In `prefill_queue`, to be prefilled here.
    ASKING = auto()  # In `prefill_queue`, for a grant.
    GRANTED = auto()  # Holds blocks for KV that is on its way.
    PREFILLING = auto()  # In `chunk_queue`.
    SENDING = auto()  # Prefilled, and holds its blocks until the transfer is acknowledged.
    DECODING = auto()
    MOVING = auto()  # Holds blocks and takes no step: it is arriving from another node, or has stopped to go to one.
    LEAVING = auto()  # Released while a running step uses its blocks.
    DONE = auto()


TRANSITIONS = {
    State.PENDING: {State.WAITING, State.DECODING, State.DONE},  # A fork starts out decoding.
    State.EXPECTED: {State.ASKING, State.MOVING, State.DONE},
    State.WAITING: {State.PREFILLING, State.DONE},
    State.ASKING: {State.GRANTED, State.DONE},
    State.GRANTED: {State.DECODING, State.DONE},
    State.PREFILLING: {State.SENDING, State.DECODING, State.WAITING, State.LEAVING, State.DONE},
    State.SENDING: {State.DONE},
    State.DECODING: {State.WAITING, State.MOVING, State.LEAVING, State.DONE},
    State.MOVING: {State.DECODING, State.DONE},
    State.LEAVING: {State.DONE},
    State.DONE: set(),
}


@dataclass(slots=True, eq=False)
class Sequence:
    """Invariant: `blocks` hold the KV of `tokens[:computed]`, and a decoding sequence has one token beyond that."""

    attempt: AttemptId
    request: Request
    tokens: list[int]  # The prompt, then the output.
    choices: tuple[int, ...]  # Several until the first token, where the sequence forks.
    order: tuple[int, float, int, int]  # Priority, arrival time, dispatch serial and choice index. Less goes first.
    blocks: list[int]
    state: State = State.PENDING
    computed: int = 0
    cached_tokens: int | None = None  # The cache hit of its first prefill, on whichever node.
    hashes: list[int] | None = None  # Of its blocks, kept while it waits at the gate.
    needs_margin: bool = True  # At the gate. Not once it has been preempted, or may preempt.
    is_sent: bool = False  # Its blocks are read for another node as they fill, so it is never preempted.
    cache_tip: Link | None = None  # Its last block that is in the prefix cache.
    guide: Guide | None = None  # Shared with its attempt's other sequences.
    unscored: range = range(0)  # The prompt positions whose logprobs this node has yet to work out.
    draft: tuple[int, ...] = ()  # Guesses of its next tokens, for its next step to verify. `blocks` have room for them.
    draft_computed: int = 0  # As `computed`, for the draft model's pool.
    window_blocks: list[int] = field(default_factory=list)  # As `blocks`, for windowed layers. It only ever grows.
    window_start: int = 0  # The first token whose KV it has in those layers. Earlier blocks are not its own.
    matched_blocks: int = 0  # How long its cache hit would have been, had no window or snapshot been missing.
    # With recurrent layers.
    state_slot: int | None = None  # Its own, which its next step writes.
    snapshot: int | None = None  # A shared slot, if that and not its own has the state of `tokens[:computed]`.
    snapshot_stops: tuple[int, ...] = ()  # The lengths at which its prefill leaves a snapshot.
    answer_snapshot: Link | None = None  # Where it last left one while it decoded.

    @property
    def current_state(self) -> int | None:
        """The slot that has the state of `tokens[:computed]`, if there are any such tokens."""
        if not self.computed:
            return None
        return self.state_slot if self.snapshot is None else self.snapshot

    @property
    def priority(self) -> int:
        return self.order[0]

    @property
    def arrival_s(self) -> float:
        return self.order[1]

    @property
    def unprefilled_tokens(self) -> int:
        """Of an admitted sequence, those that this node has yet to prefill."""
        return len(self.tokens) - self.computed if self.state is State.PREFILLING else 0

    @property
    def output_len(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def footprint(self, block_size: int) -> int:
        """The blocks that admitting it takes, cache hits included. A grant also covers the first token."""
        return -(-(len(self.tokens) + (self.state is State.ASKING)) // block_size)
