"""Grants as a rank other than 0 sees them, and what it tells rank 0 of them."""

from typing import NamedTuple

from baton.core import AttemptId, KVShape
from decode_node._grant import NO_GRANT, ExpectKV
from kv_transfer import Frame, Landing, TransferRefused


class Expecting(NamedTuple):
    """The answer to `ExpectKV`."""

    attempt: AttemptId


class Landed(NamedTuple):
    """All of one rank's KV has been written."""

    attempt: AttemptId


class FollowerGrants:
    def __init__(self, shape: KVShape, first_head: int, rank: int) -> None:
        """`shape` is of this rank's own heads."""
        self._shape = shape
        self._first_head = first_head
        self._rank = rank
        self.grants: dict[AttemptId, tuple[Landing, ExpectKV]] = {}

    def expect(self, work: ExpectKV) -> Expecting:
        landing = work.landing(self._shape, self._first_head, self._rank)
        self.grants[work.attempt] = landing, work
        return Expecting(work.attempt)

    def revoke(self, attempt: AttemptId) -> None:
        self.grants.pop(attempt, None)

    def frame(self, attempt: AttemptId, frame: Frame) -> list[int]:
        """Return the block table through which to write a frame, or raise TransferRefused. Queue the write at once."""
        if attempt not in self.grants:
            raise TransferRefused(NO_GRANT)
        landing, expectation = self.grants[attempt]
        landing.accept(frame)
        return expectation.table(self._shape, frame)

    def frame_written(self, attempt: AttemptId) -> bool:
        """Return whether it was the last."""
        if attempt not in self.grants:
            return False
        landing, _ = self.grants[attempt]
        landing.written()
        if landing.complete:
            del self.grants[attempt]
        return landing.complete
