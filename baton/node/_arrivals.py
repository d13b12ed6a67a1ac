"""The target's side of moves: it takes rounds of KV, and runs the sequences once the controller says so. Pure code."""

from collections import abc
from typing import NamedTuple

from baton.core import AttemptId, KVShape
from baton.node._attempt import Attempt, Phase
from baton.protocol import node_pb2 as pb
from baton.protocol import transfer_pb2 as transfer_pb
from baton.scheduling import Scheduler, Sequence, State, adopt, make_room
from decode_node import ExpectKV, Grant, ReceivingWork, Revoke, SendAnswer
from kv_transfer import Endpoint

_ENDED = "the move has ended"


class _Part(NamedTuple):
    sequence: Sequence
    grant: Grant


class Arrivals:
    def __init__(self, scheduler: Scheduler, shape: KVShape) -> None:
        self.sequences_moved = 0
        self.transfers: dict[AttemptId, _Part] = {}
        self._scheduler = scheduler
        self._shape = shape
        self._work: list[ReceivingWork] = []

    def ask(self, ask: transfer_pb.Ask, attempt: Attempt | None, endpoints: abc.Sequence[Endpoint]) -> None:
        """This never waits, or two full nodes could wait for each other."""
        transfer, wanted = AttemptId(ask.controller, ask.number), ask.round
        sequences = attempt.sequences if attempt and attempt.phase is Phase.ARRIVING else []
        sequence = next((each for each in sequences if each.choices == (wanted.choice,)), None)
        if sequence is None or sequence.state is State.DONE:
            self._refuse(transfer, _ENDED)
            return
        prompt, output = len(sequence.request.prompt), list(wanted.output)
        sibling = next((each for each in sequences if each.computed >= prompt), None)
        if len(output) >= sequence.request.max_tokens or not make_room(
            self._scheduler, sequence, output, sibling, wanted.window_start, is_last=wanted.is_last
        ):
            self._refuse(transfer, "it has no room")
            return
        tokens = range(sequence.computed, len(sequence.tokens) - 1)
        window = (sequence.window_blocks, wanted.window_start) if wanted.is_last else ([], tokens.stop)
        slot = sequence.state_slot if wanted.is_last else None
        expectation = ExpectKV(transfer, ask.incarnation, sequence.blocks, tokens, *window, slot)
        self.transfers[transfer] = _Part(sequence, grant := Grant(sequence, expectation, self._shape, endpoints))
        if grant.landing.complete:
            self.landed(transfer)
        else:
            self._work += expectation, *grant.announce()

    def landed(self, transfer: AttemptId) -> None:
        sequence, grant = self.transfers.pop(transfer)
        sequence.computed = grant.expectation.tokens.stop
        self._work.append(SendAnswer(transfer, transfer_pb.Answer(acknowledgement={})))

    def broke(self, transfer: AttemptId, reason: str) -> None:
        """Either the choice has ended, or the source will give the move up."""
        sequence, _ = self.transfers.pop(transfer)
        self._work.append(Revoke(transfer))
        self._refuse(transfer, reason)
        self._scheduler.release(sequence)

    def obey(self, attempt: Attempt, order: pb.MoveOrder) -> None:
        assert order.kind == pb.MoveOrder.RESUME, "only a source gets other orders"
        attempt.move(Phase.RUNNING)
        attempt.is_served = True
        for sequence in attempt.sequences:
            if sequence.choices[0] in order.choices:
                adopt(self._scheduler.ledger, sequence)
                self.sequences_moved += 1
            else:
                self._scheduler.release(sequence)

    def advance(self) -> list[ReceivingWork]:
        """The caller does this after every event, so a grant is revoked before its blocks are given out again."""
        for transfer in [key for key, part in self.transfers.items() if part.sequence.state is State.DONE]:
            self.broke(transfer, _ENDED)
        work, self._work = self._work, []
        return work

    def _refuse(self, transfer: AttemptId, reason: str) -> None:
        self._work.append(SendAnswer(transfer, transfer_pb.Answer(refusal=reason)))
