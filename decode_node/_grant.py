"""Blocks that wait for one attempt's KV, as rank 0 sees them, and the work that each stage of that takes."""

from collections import abc
from typing import NamedTuple

from baton.core import AttemptId, KVShape, Sample
from baton.protocol import read_sample
from baton.protocol import transfer_pb2 as pb
from baton.scheduling import Sequence
from kv_transfer import Endpoint, Frame, Landing, LandingWithState, TransferRefused

NO_GRANT = "the attempt holds no grant"


class SendAnswer(NamedTuple):
    """Anything but a grant also ends the attempt's transfer stream."""

    attempt: AttemptId
    answer: pb.Answer


class ExpectKV(NamedTuple):
    """For every rank, as is `Revoke`."""

    attempt: AttemptId
    incarnation: str
    blocks: list[int]
    tokens: range
    window_blocks: list[int]
    tail_start: int | None = None  # In a round of a move: where the windowed layers' tokens start.
    state_slot: int | None = None  # If a recurrent state follows the KV.

    @classmethod
    def of_prompt(cls, sequence: Sequence, incarnation: str) -> "ExpectKV":
        missing = range(sequence.computed, len(sequence.tokens))
        return cls(
            sequence.attempt, incarnation, sequence.blocks, missing, sequence.window_blocks, None, sequence.state_slot
        )

    def landing(self, shape: KVShape, first_head: int = 0, rank: int = 0) -> Landing:
        kv = shape, self.attempt, self.incarnation, self.tokens, first_head, self.tail_start
        if not shape.state or self.state_slot is None:
            return Landing(*kv)
        (landing := LandingWithState(*kv)).expect_state(shape.state, rank)
        return landing

    def table(self, shape: KVShape, frame: Frame) -> list[int]:
        if frame.header.is_state and self.state_slot is not None:
            return [self.state_slot]
        return self.window_blocks if shape.is_windowed(frame.header.layers[0]) else self.blocks


class Revoke(NamedTuple):
    """No write to the blocks may be queued after this, and those before it must end before the next step starts."""

    attempt: AttemptId


ReceivingWork = SendAnswer | ExpectKV | Revoke


class Grant:
    def __init__(
        self, sequence: Sequence, expectation: ExpectKV, shape: KVShape, endpoints: abc.Sequence[Endpoint]
    ) -> None:
        """`sequence` has just been given its blocks. `shape` is of rank 0's own heads."""
        self.expectation = expectation
        self.landing = expectation.landing(shape)
        self.commit: pb.Commit | None = None
        # The followers that do not expect the KV yet, and those that do not have all of theirs.
        self.unready = self.unlanded = len(endpoints) - 1
        self._sequence = sequence
        self._endpoints = endpoints

    @property
    def is_complete(self) -> bool:
        """The commit has come, and every rank has all of its heads."""
        return self.commit is not None and not self.unlanded and self.landing.complete

    def announce(self) -> list[SendAnswer]:
        """The sender hears nothing until every rank expects the KV, since a frame could outrun rank 0's word."""
        if self.unready:
            return []
        answer = pb.Answer(grant={"held_tokens": self.expectation.tokens.start})
        for address, heads in self._endpoints:
            answer.grant.endpoints.add(address=address, first_head=heads.start, heads=len(heads))
        return [SendAnswer(self.expectation.attempt, answer)]

    def take_commit(self, commit: pb.Commit) -> None:
        # Head 0 comes on the commit's own stream. Others may still be on their way, in lanes.
        if not self.landing.has_first_head:
            raise TransferRefused("the commit came before all of the KV")
        self.commit = commit

    def first_tokens(self) -> dict[int, Sample]:
        """Narrow the sequence to the choices that both nodes have open, and return the first token of each."""
        assert self.commit is not None, "the grant is not complete"
        sequence, first = self._sequence, {token.choice: read_sample(token) for token in self.commit.tokens}
        sequence.choices = tuple(choice for choice in sequence.choices if choice in first)
        sequence.cached_tokens = self.commit.cached_tokens
        return {choice: first[choice] for choice in sequence.choices}
