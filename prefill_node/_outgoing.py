"""One attempt's KV on its way out, and the work that each stage of that takes."""

from dataclasses import dataclass
from typing import NamedTuple

from baton.core import AttemptId, KVShape, Sample
from baton.protocol import node_pb2, write_top
from baton.protocol import transfer_pb2 as pb
from baton.scheduling import Sequence
from kv_transfer import Endpoint, Tail


class OpenTransfer(NamedTuple):
    attempt: AttemptId
    address: str
    ask: pb.Ask


class OpenLanes(NamedTuple):
    """For every rank, as are `SendKV` and `CloseTransfer`."""

    attempt: AttemptId
    incarnation: str
    endpoints: list[Endpoint]


class SendKV(NamedTuple):
    """It comes as the step that computes the tokens starts, so each layer must wait until that step has passed it.

    The blocks stay valid until the attempt's `CloseTransfer`. Nothing that is read after that may be sent.
    """

    attempt: AttemptId
    blocks: list[int]
    tokens: range
    tail: Tail | None = None
    is_computed: bool = False  # Earlier steps have computed the tokens, so nothing waits.
    state_slot: int | None = None  # With a transfer's last tokens: the slot of the recurrent state that they end in.


class SendCommit(NamedTuple):
    attempt: AttemptId
    commit: pb.Commit


class CloseTransfer(NamedTuple):
    attempt: AttemptId


SendingWork = OpenTransfer | OpenLanes | SendKV | SendCommit | CloseTransfer


def refused(answer: pb.Answer) -> str:
    return f"the decode node refused it: {answer.refusal}"


def endpoints_of(grant: pb.Grant) -> list[Endpoint]:
    return [Endpoint(each.address, range(each.first_head, each.first_head + each.heads)) for each in grant.endpoints]


@dataclass(slots=True, eq=False)
class Outgoing:
    sequence: Sequence
    receiver: node_pb2.Receiver
    sent_tokens: int = 0  # Those that the receiver holds, or that a `SendKV` has named.
    tail_start: int | None = None  # If the model has windowed layers.
    share: float = 1  # Of the full KV of the tokens that the receiver lacks, the part that is sent.
    state_tokens: int = 0  # The size of the recurrent state, in tokens of KV.

    def ask(self) -> OpenTransfer:
        attempt, receiver = self.sequence.attempt, self.receiver
        ask = pb.Ask(controller=attempt.controller, number=attempt.number, incarnation=receiver.incarnation)
        return OpenTransfer(attempt, receiver.address, ask)

    def take_grant(self, grant: pb.Grant, shape: KVShape) -> OpenLanes:
        self.sent_tokens, length = grant.held_tokens, len(self.sequence.tokens)
        self.state_tokens = shape.state_tokens
        if window := shape.window:
            self.tail_start = window.start(length)
            if (skipped := self.tail_start - self.sent_tokens) > 0:
                self.share = 1 - skipped / (length - self.sent_tokens) * len(window.layers) / shape.layers
        return OpenLanes(self.sequence.attempt, self.receiver.incarnation, endpoints_of(grant))

    def send_up_to(self, stop: int) -> list[SendKV]:
        """Nothing is sent of a prefix that the receiver has cached."""
        if stop <= self.sent_tokens:
            return []
        start, self.sent_tokens = self.sent_tokens, stop
        tail = None if self.tail_start is None else Tail(self.sequence.window_blocks, self.tail_start)
        slot = self.sequence.state_slot if stop == len(self.sequence.tokens) else None
        return [SendKV(self.sequence.attempt, self.sequence.blocks, range(start, stop), tail, state_slot=slot)]

    def commit(self, first: dict[int, Sample]) -> SendCommit:
        """`first` has each choice's first token."""
        commit = pb.Commit(cached_tokens=self.sequence.cached_tokens)
        for choice, sample in first.items():
            write_top(commit.tokens.add(choice=choice, token=sample.token, logprob=sample.logprob), sample)
        return SendCommit(self.sequence.attempt, commit)
