"""The source's side of moves: it offers attempts, and sends their KV in rounds while they decode. Pure code.

Each round of each choice is a transfer of its own, with an ask, a grant, frames and a commit, as in a hand-off. Only
for the last round do the sequences stop, so that round carries all that changes with each token, such as a window
or a recurrent state. They go on here unless the controller says that they have gone.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from baton.core import AttemptId, KVShape
from baton.node._attempt import Attempt, Phase
from baton.node._reports import Reports
from baton.protocol import node_pb2 as pb
from baton.protocol import transfer_pb2 as transfer_pb
from baton.scheduling import Scheduler, Sequence, State, steps_left, steps_until_full
from kv_transfer import Tail
from prefill_node import CloseTransfer, OpenLanes, OpenTransfer, SendCommit, SendingWork, SendKV, endpoints_of, refused

_MOST_AT_ONCE = 8  # More would only share the link, and lengthen each other's pauses.
# With no more than these unsent for each, the sequences stop for the rest. A round before that costs them nothing.
_LAST_ROUND_TOKENS = 8
_MOST_ROUNDS = 5  # A link that is slower than decoding would never catch up.


class _Part(NamedTuple):
    """One choice's share of a round."""

    sequence: Sequence
    stop: int
    tail: Tail | None


@dataclass(slots=True, eq=False)
class _Departure:
    attempt: Attempt
    order: pb.MoveOrder
    rounds: int = 0
    is_paused: bool = False
    has_landed: bool = False
    sent: dict[Sequence, int] = field(default_factory=dict)  # The tokens whose KV the target has acknowledged.
    parts: dict[AttemptId, _Part] = field(default_factory=dict)  # Those in flight, by their transfers.


class Departures:
    def __init__(self, scheduler: Scheduler, shape: KVShape, reports: Reports) -> None:
        self.sequences_moved = 0
        self.transfers: dict[AttemptId, _Departure] = {}
        self._scheduler = scheduler
        self._shape = shape
        self._reports = reports
        self._departures: dict[AttemptId, _Departure] = {}
        self._offered: dict[AttemptId, Attempt] = {}
        self._resting: set[AttemptId] = set()  # Their moves were declined, or failed, in this heartbeat.
        self._work: list[SendingWork] = []

    def heartbeat(self) -> None:
        self._resting.clear()

    def offer_all(self, attempts: Iterable[Attempt]) -> None:
        """The node is to be emptied."""
        for attempt in attempts:
            if len(self._offered) + len(self._departures) >= _MOST_AT_ONCE:
                return
            if not any(attempt.id in each for each in (self._resting, self._offered, self._departures)):
                self._offer(attempt, is_forced=True)

    def offer_victim(self, attempts: dict[AttemptId, Attempt]) -> None:
        """Offer the attempt that would be preempted, if one soon would."""
        if self._offered or self._departures or self._resting:
            return
        if (steps := steps_until_full(self._scheduler)) is not None:
            lasting = (each for each in self._scheduler.ledger.decoding if steps_left(each) > steps + 1)
            if victim := max(lasting, key=attrgetter("order"), default=None):
                self._offer(attempts[victim.attempt], is_forced=False)

    def obey(self, attempt: Attempt, order: pb.MoveOrder) -> None:
        self._offered.pop(attempt.id, None)
        if order.kind == pb.MoveOrder.SEND:
            self._departures[attempt.id] = _Departure(attempt, order)
        elif order.kind == pb.MoveOrder.LET_GO:  # An abort follows.
            self.sequences_moved += len(_open_sequences(attempt))
        else:
            self._stay(attempt)

    def answer(self, transfer: AttemptId, answer: transfer_pb.Answer) -> None:
        departure = self.transfers[transfer]
        sequence, stop, tail = departure.parts[transfer]
        if answer.HasField("refusal"):
            self.broke(transfer, refused(answer))
        elif answer.HasField("acknowledgement"):
            departure.sent[sequence] = stop
            self._close(transfer)
        else:
            tokens = range(answer.grant.held_tokens, stop)
            slot = sequence.current_state if departure.is_paused else None
            self._work += (
                OpenLanes(transfer, departure.order.receiver.incarnation, endpoints_of(answer.grant)),
                SendKV(transfer, sequence.blocks, tokens, tail, is_computed=True, state_slot=slot),
                SendCommit(transfer, transfer_pb.Commit()),
            )

    def broke(self, transfer: AttemptId, reason: str) -> None:
        self._give_up(self.transfers[transfer], reason)

    def advance(self) -> list[SendingWork]:
        """The caller does this after every event, so no transfer outlives the blocks that it reads."""
        if self._offered:
            self._offered = {key: each for key, each in self._offered.items() if each.phase is not Phase.ENDED}
        for departure in list(self._departures.values()):
            sequences = _open_sequences(departure.attempt)
            if not sequences:
                self._stay(departure.attempt)
            elif any(each.state not in (State.DECODING, State.MOVING) for each in sequences):
                self._give_up(departure, "")
            else:
                for transfer, part in list(departure.parts.items()):
                    if part.sequence not in sequences:
                        self._close(transfer)
                if not (departure.parts or departure.has_landed):
                    self._next_round(departure, sequences)
        work, self._work = self._work, []
        return work

    def _offer(self, attempt: Attempt, *, is_forced: bool) -> None:
        sequences = _open_sequences(attempt)
        if attempt.phase is Phase.RUNNING and all(each.state is State.DECODING for each in sequences):
            self._offered[attempt.id] = attempt
            tokens = len(sequences[0].request.prompt) + sum(each.output_len for each in sequences)
            self._reports.move(attempt.id, kind=pb.MoveNews.OFFER, kv_tokens=tokens, is_forced=is_forced)

    def _next_round(self, departure: _Departure, sequences: list[Sequence]) -> None:
        if departure.is_paused:
            departure.has_landed = True
            self._tell(departure, pb.MoveNews.LANDED)
            return
        unsent = max(each.computed - departure.sent.get(each, len(each.request.prompt)) for each in sequences)
        if not any(each in departure.sent for each in sequences):
            sequences = sequences[:1]  # It brings the prompt, which the others then share.
        elif unsent <= _LAST_ROUND_TOKENS or departure.rounds + 1 >= _MOST_ROUNDS:
            if any(map(self._scheduler.is_in_step, sequences)):
                return
            departure.is_paused = True
            for sequence in sequences:
                self._scheduler.ledger.move(sequence, State.MOVING)
        departure.rounds += 1
        for sequence in sequences:
            self._ask(departure, sequence)

    def _ask(self, departure: _Departure, sequence: Sequence) -> None:
        order, controller, stop = departure.order, sequence.attempt.controller, sequence.computed
        (choice,) = sequence.choices
        window_start, tail = 0, None
        if window := self._shape.window:
            window_start = max(sequence.window_start, window.start(stop))
            tail = Tail(sequence.window_blocks, window_start if departure.is_paused else stop, is_whole=True)
        transfer = AttemptId(f"{controller} round {departure.rounds} of choice {choice}", order.move_number)
        self.transfers[transfer], departure.parts[transfer] = departure, _Part(sequence, stop, tail)
        this_round = transfer_pb.Round(
            controller=controller,
            choice=choice,
            output=sequence.tokens[len(sequence.request.prompt) :],
            window_start=window_start,
            is_last=departure.is_paused,
        )
        ask = transfer_pb.Ask(
            controller=transfer.controller,
            number=transfer.number,
            incarnation=order.receiver.incarnation,
            round=this_round,
        )
        self._work.append(OpenTransfer(transfer, order.receiver.address, ask))

    def _give_up(self, departure: _Departure, reason: str) -> None:
        """With no `reason`, the target is not to blame."""
        if departure.attempt.phase is not Phase.ENDED:
            self._tell(departure, pb.MoveNews.FAILED, reason)
        self._stay(departure.attempt)

    def _stay(self, attempt: Attempt) -> None:
        if attempt.phase is not Phase.ENDED:
            self._resting.add(attempt.id)
        if departure := self._departures.pop(attempt.id, None):
            for transfer in list(departure.parts):
                self._close(transfer)
            for sequence in attempt.sequences:
                if sequence.state is State.MOVING:
                    self._scheduler.ledger.move(sequence, State.DECODING)

    def _close(self, transfer: AttemptId) -> None:
        del self.transfers.pop(transfer).parts[transfer]
        self._work.append(CloseTransfer(transfer))

    def _tell(self, departure: _Departure, kind: "pb.MoveNews.Kind", reason: str = "") -> None:
        move = AttemptId(departure.attempt.id.controller, departure.order.move_number)
        self._reports.move(move, kind=kind, reason=reason)


def _open_sequences(attempt: Attempt) -> list[Sequence]:
    return [each for each in attempt.sequences if each.state not in (State.LEAVING, State.DONE)]
