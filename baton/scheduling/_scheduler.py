"""One node's scheduler: admission, continuous batching, preemption and forks. docs/scheduling.md gives the rules."""

from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from baton.core import Sample, Slice
from baton.scheduling._ledger import Ledger
from baton.scheduling._policies import POLICIES
from baton.scheduling._sequence import Sequence, State
from baton.scheduling._state_pool import CopyState
from baton.settings import SchedulerConfig

_ORDER = attrgetter("order")
# A hit costs no budget, but confirming it takes the event loop's time. Hundreds of long ones would silence the node.
_HIT_BLOCKS_PER_STEP = 1 << 16


class CopyBlock(NamedTuple):
    """Work for the caller, to be done before it passes in another event."""

    source: int
    target: int
    windowed: bool = False


_Copies = list[CopyBlock | CopyState]


class Scheduler:
    """The caller alternates `schedule` and `apply`. Every other call may also come while a step runs."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self.ledger = Ledger(config)
        self.preemptions = 0
        self.step_decodes = 0  # In the running step, which they lead.
        self._policy = POLICIES[config.policy](config)
        self._step: dict[Sequence, Slice] = {}
        self._step_started_s = 0.0
        self._step_prefills = False
        self._last_prefill_s = 0.0

    def reconfigure(self, config: SchedulerConfig) -> None:
        """Only while it has no sequence, and with the same pools."""
        self.config, self._policy = config, POLICIES[config.policy](config)
        self.ledger.reconfigure(config)

    @property
    def step_sequences(self) -> list[Sequence]:
        """The sequences of the running step, in the order of its slices."""
        return list(self._step)

    def is_in_step(self, sequence: Sequence) -> bool:
        return sequence in self._step

    def computed_after_step(self, sequence: Sequence) -> int:
        return piece.stop if (piece := self._step.get(sequence)) else sequence.computed

    def release(self, sequence: Sequence) -> None:
        """End a sequence, in any state and any number of times."""
        if sequence.state not in (State.LEAVING, State.DONE):
            self.ledger.move(sequence, State.LEAVING if sequence in self._step else State.DONE)

    def grant(self) -> list[Sequence]:
        """Give blocks to the asks that pass the gate. The caller also does this just before `schedule`.

        With priorities, this first makes room for the head of the queue, be it an ask or a prompt.
        """
        if not self.config.has_priorities:
            return self._grant_what_fits()
        granted: list[Sequence] = []
        while head := self.ledger.prefill_queue.head():
            self._make_room_for(head)
            granted += self._grant_what_fits()
            if head.state is not State.GRANTED:
                break
        return granted

    def _make_room_for(self, head: Sequence) -> None:
        """Between steps, preempt less urgent sequences until it fits, unless all of them would not be enough."""
        ledger, priority = self.ledger, head.priority
        victims = [each for each in self._preemptible() if each.priority > priority]
        if not victims:
            return
        # They are its room to grow. One that was preempted only for the margin would come straight back.
        head.needs_margin = False
        if self._step or ledger.may_admit(ledger.gate(), head):
            return
        (at_best := ledger.gate()).relieve(victims)
        if ledger.may_admit(at_best, head):
            victims.sort(key=_ORDER)
            if (slots := ledger.gate().adapters) and (adapter := slots.to_free(head, victims)):
                victims.sort(key=lambda each: each.request.adapter == adapter)
            while victims and not ledger.may_admit(ledger.gate(), head):
                self._preempt(victims.pop())

    def _grant_what_fits(self) -> list[Sequence]:
        """Grant in the queue's order, up to the first sequence that does not fit.

        An ask uses no budget, so it may pass an older prompt that only waits for some. That prompt's footprint is set
        aside first, so it cannot starve. It pins nothing yet, so its cache hit counts in full.
        """
        ledger = self.ledger
        asks = len(ledger.by_state[State.ASKING])
        granted: list[Sequence] = []
        if asks:
            gate = ledger.gate()
            for sequence in ledger.prefill_queue:
                is_ask = sequence.state is State.ASKING
                if len(granted) == asks or not (ledger.admit(gate, sequence) if is_ask else gate.reserve(sequence)):
                    break
                if is_ask:
                    granted.append(sequence)
        for sequence in granted:
            ledger.move(sequence, State.GRANTED)
            fits = ledger.grow(sequence, len(sequence.tokens) + 1)
            assert fits, "the gate promised blocks that are not free"
        return granted

    def schedule(self, now: float) -> list[Slice]:
        """Choose the next step. When it is empty, nothing can run until another event."""
        assert not self._step, "the last step has not been applied"
        self._step_started_s, self._step_prefills, self.step_decodes = now, False, 0
        while True:
            preemptions = self.preemptions
            self._policy.fill(self)
            # A victim's blocks may be just what a chunk that sat out was short of.
            if self._step or preemptions == self.preemptions:
                break
        if self.ledger.states:
            for sequence, piece in self._step.items():
                piece.state_from, piece.state_to = sequence.current_state, sequence.state_slot
        return list(self._step.values())

    def apply(self, now: float) -> None:
        """Record that the running step's KV has been computed. A draft's counts only once `append` confirms it."""
        step, self._step = self._step, {}
        ledger, size = self.ledger, self.config.block_size
        if self._step_prefills:
            self._last_prefill_s = now - self._step_started_s
        for sequence, piece in step.items():
            sequence.computed, sequence.draft = piece.stop - len(piece.draft), ()
            if piece.scored:
                sequence.unscored = sequence.unscored[len(piece.scored) :]
            if sequence.computed // size > piece.start // size:
                ledger.cache_full_blocks(sequence)
            if ledger.states:
                ledger.states.stepped(sequence)
        for sequence in list(ledger.by_state[State.LEAVING]):
            ledger.move(sequence, State.DONE)

    def append(self, sequence: Sequence, token: int) -> None:
        """Give a decoding sequence its next token, which may end it. A step's further ones each accept a draft."""
        request, tokens = sequence.request, sequence.tokens
        if sequence.computed < len(tokens):
            sequence.computed += 1
            if not sequence.computed % self.config.block_size:
                self.ledger.cache_full_blocks(sequence)
        tokens.append(token)
        if request.finish_reason(token, len(tokens) - len(request.prompt)):
            self.ledger.move(sequence, State.DONE)

    def start_decoding(self, root: Sequence, first: dict[int, Sample]) -> tuple[list[Sequence], _Copies]:
        """Continue each choice of a sequence whose KV is complete. Return the new forks, and the copies they need."""
        ledger, length = self.ledger, root.output_len + 1
        root.computed = len(root.tokens)
        ledger.cache_full_blocks(root)
        going = [choice for choice in root.choices if not root.request.finish_reason(first[choice].token, length)]
        if not going:
            ledger.move(root, State.DONE)
            return [], []
        ledger.move(root, State.DECODING)
        copies: _Copies = []
        forks = [self._fork(root, choice, first[choice].token, copies) for choice in going[1:]]
        root.choices = (going[0],)
        root.tokens.append(first[going[0]].token)
        return forks, copies

    def add_decodes(self) -> int:
        size, decoding, step = self.config.block_size, self.ledger.decoding, self._step
        for sequence in sorted([each for each in decoding if each.computed == len(each.blocks) * size], key=_ORDER):
            self._find_block(sequence)
        for each in decoding:
            start, request = each.computed, each.request
            if start < len(each.blocks) * size:
                step[each] = Slice(
                    each.tokens,
                    start,
                    start + 1,
                    each.blocks,
                    len(request.prompt),
                    request.sampling,
                    each.choices,
                    each.guide,
                    adapter=request.adapter,
                )
        if self.ledger.windows:
            for sequence, piece in step.items():
                piece.window_blocks = sequence.window_blocks
        self.step_decodes = len(step)
        return len(step) + (self._add_drafts() if self.config.speculation else 0)

    def _add_drafts(self) -> int:
        room = left = self.config.draft_room(self.step_decodes)
        for sequence, piece in self._step.items():
            if draft := sequence.draft[:left]:
                piece.draft, piece.stop = draft, piece.stop + len(draft)
                left -= len(draft)
        return room - left

    def add_prefills(self, budget: int) -> tuple[int, int]:
        """A step's prompts have one priority, since any others would lengthen the step that the urgent wait for."""
        if not self.config.has_priorities:
            return self._add_prefills_of(0, budget)
        candidates = *self.ledger.chunk_queue, self.ledger.prefill_queue.head()
        for priority in sorted({each.priority for each in candidates if each}):
            added, fresh = self._add_prefills_of(priority, budget)
            if added or fresh:
                return added, fresh
        return 0, 0

    def _add_prefills_of(self, priority: int, budget: int) -> tuple[int, int]:
        ledger, before, fresh = self.ledger, len(self._step), 0
        for sequence in ledger.chunk_queue:
            if sequence.priority == priority:
                budget -= self._add_chunk(sequence, budget)
        if self._delays_prefills():
            return len(self._step) - before, 0
        whole_prompts, gate, hit_blocks = self.config.chunk_size is None, None, 0
        while head := ledger.prefill_queue.head(skip_long=whole_prompts and fresh > 0):
            # Without chunks, a step's first prompt always runs.
            needed = (len(head.tokens) if fresh else budget) if whole_prompts else 1
            if head.state is State.ASKING or needed > budget or head.priority != priority:
                break
            gate = gate or ledger.gate()
            if hit_blocks >= _HIT_BLOCKS_PER_STEP or not ledger.admit(gate, head):
                break
            hit_blocks += len(head.blocks)
            ledger.move(head, State.PREFILLING)
            if head.cached_tokens is None:
                head.cached_tokens = min(head.computed, len(head.request.prompt))
            budget -= self._add_chunk(head, len(head.tokens) if whole_prompts else budget)
            fresh += 1
        return len(self._step) - before, fresh

    def _add_chunk(self, sequence: Sequence, budget: int) -> int:
        """Add as much of a prompt as the budget allows, unless it is short of a block. Return the tokens added."""
        request, start, total = sequence.request, sequence.computed, len(sequence.tokens)
        stop = min(total, start + min(budget, self.config.chunk_size or total))
        if self.ledger.states:
            stop = self.ledger.states.cut(sequence, stop)
        if stop <= start or not self.ledger.grow(sequence, stop):
            return 0
        choices = sequence.choices if stop == total else ()
        piece = Slice(sequence.tokens, start, stop, sequence.blocks, len(request.prompt), request.sampling, choices)
        piece.guide, piece.scored = (
            sequence.guide,
            range(sequence.unscored.start, min(sequence.unscored.stop, stop + 1)),
        )
        piece.window_blocks, piece.adapter = sequence.window_blocks, request.adapter
        self._step[sequence] = piece
        self._step_prefills = True
        return stop - start

    def _delays_prefills(self) -> bool:
        if not self.config.delay_factor or not self.ledger.decoding:
            return False
        head = self.ledger.prefill_queue.head()
        delay_s = self.config.delay_factor * self._last_prefill_s
        return head is not None and self._step_started_s - head.arrival_s <= delay_s

    def _find_block(self, sequence: Sequence) -> None:
        """Preempt the last in order until a decode has its next block, is the victim, or has to sit the step out."""
        ledger = self.ledger
        while sequence.state is State.DECODING and not ledger.grow(sequence, sequence.computed + 1):
            outranks_a_grant = any(grant.order > sequence.order for grant in ledger.by_state[State.GRANTED])
            if outranks_a_grant and not self.config.has_priorities:
                return
            victim = max(self._preemptible(), key=_ORDER)
            if outranks_a_grant and victim.priority == sequence.priority:
                return
            self._preempt(victim)

    def _preemptible(self) -> list[Sequence]:
        return [*(each for each in self.ledger.chunk_queue if not each.is_sent), *self.ledger.decoding]

    def _preempt(self, victim: Sequence) -> None:
        victim.needs_margin = False
        self.preemptions += 1
        self.ledger.move(victim, State.WAITING)

    def _fork(self, root: Sequence, choice: int, token: int, copies: _Copies) -> Sequence:
        ledger = self.ledger
        full, partial = divmod(root.computed, self.config.block_size)
        order = (*root.order[:3], choice)
        fork = replace(
            root, tokens=[*root.tokens, token], choices=(choice,), order=order, blocks=[], state=State.PENDING
        )
        fork.window_blocks, fork.state_slot, fork.snapshot, fork.answer_snapshot = [], None, None, None
        has_room = ledger.has_free_slot() and (ledger.free_blocks > 0 or not partial)
        ledger.enter(fork)
        if not has_room:
            self._preempt(fork)
            return fork
        fork.blocks = root.blocks[:full]
        ledger.pool.share(fork.blocks)
        if ledger.windows:
            ledger.windows.fork(root, fork, full)
        if ledger.states:
            copies.append(ledger.states.fork(root, fork))
        if partial:
            ledger.grow(fork, root.computed)
            copies.append(CopyBlock(root.blocks[full], fork.blocks[full]))
            if ledger.windows:
                copies.append(CopyBlock(root.window_blocks[full], fork.window_blocks[full], windowed=True))
        ledger.move(fork, State.DECODING)
        return fork
