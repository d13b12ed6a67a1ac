"""The blocks of a sequence that moves between nodes: when one should leave, and room for one that arrives."""

import math

from baton.scheduling._ledger import Ledger
from baton.scheduling._scheduler import Scheduler
from baton.scheduling._sequence import Sequence, State

_FORESIGHT_STEPS = 64  # Time enough for a move, and little enough that few sequences stop early within it.


def steps_until_full(scheduler: Scheduler) -> int | None:
    """How soon the decodes will have to preempt one another, if that is soon."""
    ledger, config = scheduler.ledger, scheduler.config
    size, decoding = config.block_size, ledger.decoding
    if len(decoding) < 2 or ledger.free_blocks * size >= _FORESIGHT_STEPS * len(decoding):
        return None
    growing = [each for each in decoding if each.request.kv_tokens > len(each.blocks) * size]
    steps = _steps_within(ledger.pool.free * size, [(steps_left(each), len(each.tokens)) for each in growing])
    if ledger.windows and config.window:
        kept = config.window.most_kept
        filling = [min(steps_left(each), kept - len(each.tokens)) for each in growing if len(each.tokens) < kept]
        steps = min(steps, _steps_within(ledger.windows.pool.free * size, [(each, -each) for each in filling]))
    return int(steps) if steps < _FORESIGHT_STEPS else None


def steps_left(sequence: Sequence) -> int:
    return sequence.request.max_tokens - sequence.output_len


def _steps_within(room: int, sequences: list[tuple[int, int]]) -> float:
    """For each sequence: the steps in which it takes a token of the `room`, and the room's net gain after them."""
    for ended, (steps, freed) in enumerate(sorted(sequences)):
        if steps * (running := len(sequences) - ended) > room:
            return room / running
        room += freed
    return math.inf


def make_room(
    scheduler: Scheduler,
    sequence: Sequence,
    output: list[int],
    sibling: Sequence | None,
    window_start: int,
    *,
    is_last: bool,
) -> bool:
    """Give an arriving sequence blocks for its `output` so far, at once or not at all. It preempts nothing.

    It shares the prompt with a `sibling` whose KV has landed. Its window or state comes only with the last round.
    """
    ledger, size = scheduler.ledger, scheduler.config.block_size
    tokens, is_new = sequence.request.prompt + output, sequence.state is State.EXPECTED
    hit: list[int] = []
    if is_new:
        lent = sibling.blocks[: len(sequence.request.prompt) // size] if sibling else []
        hit = max(lent, [link.block for link in ledger.cache.match(tokens, sequence.request.cache_key)], key=len)
    blocks, first_in_window = -(-len(tokens) // size), window_start // size
    missing = blocks - len(sequence.blocks) - sum(map(ledger.pool.is_held, hit))
    if (gate := ledger.gate()).adapters and not gate.adapters.has_place(sequence):
        return False
    if not gate.has_room(missing, blocks - first_in_window, is_new=is_new):
        return False
    if is_new:
        ledger.move(sequence, State.MOVING)
        ledger.pool.share(hit)
        sequence.blocks, sequence.computed = hit, len(hit) * size
        if ledger.states:
            ledger.states.admit(sequence)
    sequence.tokens = tokens
    if ledger.windows:
        sequence.window_blocks = [0] * (first_in_window if is_last else blocks)
        sequence.window_start = window_start if is_last else blocks * size
    fits = ledger.grow(sequence, len(tokens))
    assert fits, "the gate promised blocks that are not free"
    return True


def adopt(ledger: Ledger, sequence: Sequence) -> None:
    """Let a sequence decode whose last round has landed. Only now is its KV known to be sound, and so cached."""
    assert sequence.computed == len(sequence.tokens) - 1, "a sequence goes on without all of its KV"
    sequence.cache_tip = next(filter(None, map(ledger.cache.link_of, reversed(sequence.blocks))), None)
    ledger.cache_full_blocks(sequence)
    ledger.move(sequence, State.DECODING)
