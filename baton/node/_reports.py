"""What a node tells its controllers: tokens, scores, progress and failures, with a load report on every reply."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from baton.core import AttemptId, Sample
from baton.protocol import node_pb2 as pb
from baton.protocol import write_top
from baton.scheduling import Level, Sequence


class SendReply(NamedTuple):
    controller: str
    reply: pb.Reply


@dataclass(slots=True)
class _Stream:
    """What the node knows of one controller."""

    wants_cache_changes: bool
    last_dispatch: int = 0
    reported: object = None  # What the last report said.
    reply: pb.Reply = field(default_factory=pb.Reply)  # Grows until it is taken.
    cache_changes: dict[int, bool] = field(default_factory=dict)


class Reports:
    def __init__(self, incarnation: str) -> None:
        self._incarnation = incarnation
        self._streams: dict[str, _Stream] = {}
        self._serials = count(1)

    def start_afresh(self, incarnation: str) -> None:
        self._incarnation, self._streams = incarnation, {}

    def connect(self, hello: pb.Hello, cached: Iterable[int]) -> None:
        """`cached` has the hashes of the blocks that are cached now."""
        stream = self._streams[hello.controller] = _Stream(hello.wants_cache_changes)
        if stream.wants_cache_changes:
            stream.cache_changes = dict.fromkeys(cached, True)

    def disconnect(self, controller: str) -> None:
        self._streams.pop(controller, None)

    def dispatched(self, attempt: AttemptId) -> None:
        self._streams[attempt.controller].last_dispatch = attempt.number

    def was_dispatched(self, attempt: AttemptId) -> bool:
        """Dispatch numbers only go up, so no record is needed of the attempts that have ended."""
        stream = self._streams.get(attempt.controller)
        return stream is not None and attempt.number <= stream.last_dispatch

    def heartbeat(self) -> None:
        for stream in self._streams.values():
            stream.reported = None

    def failure(self, attempt: AttemptId, code: "pb.Failure.Code", reason: str) -> None:
        self._streams[attempt.controller].reply.failures.add(number=attempt.number, code=code, reason=reason)

    def progress(self, attempt: AttemptId, phase: "pb.Progress.Phase") -> None:
        self._streams[attempt.controller].reply.progress.add(number=attempt.number, phase=phase)

    def move(self, attempt: AttemptId, **news: Any) -> None:
        self._streams[attempt.controller].reply.moves.add(number=attempt.number, **news)

    def token(self, sequence: Sequence, choice: int, sample: Sample) -> None:
        message = self._streams[sequence.attempt.controller].reply.tokens.add(
            number=sequence.attempt.number,
            choice=choice,
            position=sequence.output_len,
            token=sample.token,
            logprob=sample.logprob,
            cached_tokens=sequence.cached_tokens,
        )
        if sample.top:
            write_top(message, sample)

    def scores(self, attempt: AttemptId, positions: range, samples: list[Sample]) -> None:
        scores, number = self._streams[attempt.controller].reply.scores, attempt.number
        for position, sample in zip(positions, samples, strict=False):
            write_top(scores.add(number=number, position=position, token=sample.token, logprob=sample.logprob), sample)

    def take(
        self,
        load: Mapping[str, Any],
        extras: Mapping[str, Any],
        cache_changes: dict[int, bool],
        levels: Callable[[], list[Level]],
    ) -> list[SendReply]:
        """`load` and `extras` are fields of a load report. A change of `load` is worth a reply of its own."""
        replies = []
        for controller, stream in self._streams.items():
            reply, changes, news = stream.reply, stream.cache_changes, (load, stream.last_dispatch)
            if stream.wants_cache_changes:
                changes.update(cache_changes)
            has_items = reply.tokens or reply.scores or reply.failures or reply.progress or reply.moves
            if has_items or changes or news != stream.reported:
                report = reply.report
                report.incarnation, report.serial = self._incarnation, next(self._serials)
                report.last_dispatch = stream.last_dispatch
                report.MergeFrom(pb.LoadReport(**load, **extras))
                for level in levels():
                    report.levels.add(**level._asdict())
                for digest, added in changes.items():
                    (report.cache_added if added else report.cache_evicted).append(digest)
                replies.append(SendReply(controller, reply))
                stream.reply, stream.cache_changes, stream.reported = pb.Reply(), {}, news
        return replies
