"""Moves of running attempts between decode nodes, as their controller leads them. Pure code.

The source offers an attempt. The target gets a dispatch of its own, and once it is ready the source sends it the KV.
The source then says that all has landed, after its last token and on the same stream. Until the controller has heard
that, the attempt is the source's, and any trouble only cancels the move. From then on it is the target's.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from baton.core import Request
from baton.protocol import NodeRecord
from baton.protocol import node_pb2 as pb
from controller._backoff import PairBackoff
from controller._budget import DPBudget, Estimate
from controller._routing import Route, least_pool

# A node that is merely full gives a sequence only to one that then still has this share of its pool free.
_SPARE_SHARE = 0.25


class Move(NamedTuple):
    source_number: int  # Of the attempt as it runs.
    number: int  # Of the attempt that it becomes.
    source: str
    target: NodeRecord
    max_tokens: int


class Moves:
    def __init__(self, budget: DPBudget, send: Callable[[str, pb.Command], None]) -> None:
        self.by_number: dict[int, Move] = {}
        self.by_source_number: dict[int, Move] = {}
        self._budget = budget
        self._send = send
        self._backoff = PairBackoff()

    def route(
        self, source: str, offer: pb.MoveNews, request: Request, outputs: list[list[int]], max_tokens: int, now: float
    ) -> Route | None:
        """Choose a target for an attempt that may come to `max_tokens` where it is.

        A target that refuses is rested for ever longer, so none is tried that is known to be full.
        """
        output_len = max(map(len, outputs))
        pool = min(request.kv_tokens, least_pool(request, 2 * output_len if offer.is_forced else max_tokens))
        excluded = {source, *self._backoff.resting(source, now)}
        for node in self._budget.ready("decode"):
            needed = offer.kv_tokens + (0 if offer.is_forced else _SPARE_SHARE * node.capacity)
            has_slots = node.report.running + len(node.unreported) + len(outputs) <= node.report.effort.max_num_seqs
            if node.id not in excluded and node.capacity >= pool and has_slots and _room(node) >= needed:
                return Route(None, node, min(request.max_tokens, node.capacity + 1 - len(request.prompt)))
        return None

    def decline(self, source: str, source_number: int) -> None:
        self._order(source, source_number, pb.MoveOrder.STAY)

    def begin(self, move: Move) -> None:
        """The target has been sent its dispatch."""
        self.by_number[move.number] = self.by_source_number[move.source_number] = move

    def hear(self, news: pb.MoveNews, now: float) -> Move | None:
        """Return the move if it has landed. The caller then finishes it."""
        if (move := self.by_number.get(news.number)) is None:
            return None
        if news.kind == pb.MoveNews.READY:
            receiver = pb.Receiver(address=move.target.address, incarnation=move.target.incarnation)
            send = pb.MoveOrder(
                number=move.source_number, kind=pb.MoveOrder.SEND, move_number=move.number, receiver=receiver
            )
            self._send(move.source, pb.Command(move=send))
        elif news.kind == pb.MoveNews.FAILED:
            self.fail(move.number, now, blames_target=bool(news.reason))
        return move if news.kind == pb.MoveNews.LANDED else None

    def finish(self, move: Move, choices: Iterable[int]) -> None:
        """The caller then aborts the attempt on its source."""
        self._forget(move)
        self._backoff.succeeded((move.source, move.target.id))
        resume = pb.MoveOrder(number=move.number, kind=pb.MoveOrder.RESUME, choices=choices)
        self._send(move.target.id, pb.Command(move=resume))
        self._order(move.source, move.source_number, pb.MoveOrder.LET_GO)

    def fail(self, number: int, now: float, *, blames_target: bool = True) -> None:
        if move := self.by_number.get(number):
            if blames_target:
                self._backoff.failed((move.source, move.target.id), now)
            self._cancel(move)

    def attempt_ended(self, source_number: int) -> None:
        if move := self.by_source_number.get(source_number):
            self._cancel(move)

    def target_lost(self, node_id: str) -> None:
        for move in [each for each in self.by_number.values() if each.target.id == node_id]:
            self._cancel(move)

    def _cancel(self, move: Move) -> None:
        self._forget(move)
        self.decline(move.source, move.source_number)
        self._send(move.target.id, pb.Command(abort=pb.Abort(number=move.number)))

    def _forget(self, move: Move) -> None:
        del self.by_number[move.number], self.by_source_number[move.source_number]

    def _order(self, node_id: str, number: int, kind: "pb.MoveOrder.Kind") -> None:
        self._send(node_id, pb.Command(move=pb.MoveOrder(number=number, kind=kind)))


def _room(node: Estimate) -> int:
    """The tokens of its pool that are neither held nor about to be."""
    coming = node.report.prefill_tokens + sum(charge.tokens for charge in node.unreported)
    return node.capacity - node.report.blocks_held * node.record.block_size - coming
