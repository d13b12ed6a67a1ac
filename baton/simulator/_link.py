"""A simulated node's outgoing KV link, which all of its transfers share."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from baton.core import AttemptId, KVStore
from baton.node import NodeCore
from baton.protocol import transfer_pb2 as pb
from baton.simulator._costs import Costs
from baton.simulator._network import End, Host, Network
from kv_transfer import Frame, Sent, StateSource, read_frames
from prefill_node import SendKV

# A simulated engine has a layer or two. KV leaves as finely as from a real model, in parts of a step of this size.
_PART = 1 / 8
# A real frame takes milliseconds, so a node learns early of a slow link. A long one here tells of its progress.
_PROGRESS_S, _MOST_PROGRESS = 0.025, 16


class _Step(NamedTuple):
    start_s: float
    length_s: float


class Link:
    def __init__(self, host: Host, network: Network, costs: Costs, core: NodeCore, store: KVStore) -> None:
        self.transfers: dict[AttemptId, tuple[End, str]] = {}  # Each stream, and its receiver's incarnation.
        self.busy_s = 0.0
        self._host = host
        self._network = network
        self._costs = costs
        self._core = core
        self._store = store
        self._outbox: deque[tuple[End, Iterator[Frame | pb.Commit], _Step]] = deque()
        self._step = _Step(0, 0)
        self._free_s = float("-inf")  # When the link has had the time for all frames so far.
        self._sending = False

    def step_started(self, length_s: float) -> None:
        self._step = _Step(self._host.clock.now, length_s)

    def open(self, attempt: AttemptId, receiver: Host, ask: pb.Ask) -> None:
        end = self._network.connect(self._host, receiver, attempt)
        self.transfers[attempt] = end, ask.incarnation
        self._network.send(end, ask)

    def send_kv(self, work: SendKV) -> None:
        attempt, blocks, tokens, tail, is_computed, slot = work
        end, incarnation = self.transfers[attempt]
        for host in self._host, end.peer.host:
            host.interrupt(self._costs.handoff_s)
        frames = read_frames(self._store, blocks, tokens, attempt, incarnation, tail=tail)
        if slot is not None and self._store.states:
            frames = chain(frames, StateSource(self._store.states, slot, tokens.stop, attempt, incarnation).frames())
        self._queue(attempt, frames, _Step(self._host.clock.now, 0) if is_computed else self._step)

    def commit(self, attempt: AttemptId, commit: pb.Commit) -> None:
        self._queue(attempt, iter([commit]), self._step)

    def close(self, attempt: AttemptId) -> None:
        self._network.close(self.transfers.pop(attempt)[0])

    def _queue(self, attempt: AttemptId, messages: Iterator[Frame | pb.Commit], step: _Step) -> None:
        self._outbox.append((self.transfers[attempt][0], messages, step))
        if not self._sending:
            self._send_next()

    def _send_next(self) -> None:
        """Read a frame only when the link is free for it, as the real sender does."""
        self._sending = False
        while self._outbox and not self._sending:
            end, messages, step = self._outbox[0]
            message = next(messages, None) if end.label in self.transfers else None
            if isinstance(message, Frame):
                self._sending = True
                tokens = message.data.nbytes / self._store.shape.token_bytes
                sent = Sent(message.data.nbytes, tokens, tokens * self._costs.transfer_token_s)
                self.busy_s += sent.busy_s
                self._send(end, message, sent, self._delay_s(message, sent.busy_s, step))
            elif message is None:
                self._outbox.popleft()
            else:
                self._network.send(end, message)

    def _delay_s(self, frame: Frame, busy_s: float, step: _Step) -> float:
        """A frame counts as a few parts that take turns with those of the step's other prompts.

        It uses the link from when its first part is computed, and its last part leaves only after the last is.
        """
        now, (first, last) = self._host.clock.now, (each / self._store.shape.layers for each in frame.header.layers)
        if frame.header.is_state:  # None of it is ready before the step has ended.
            self._free_s = max(self._free_s, step.start_s + step.length_s) + busy_s
            return max(self._free_s, now) - now
        part = min(_PART, last - first)
        self._free_s = max(self._free_s, step.start_s + step.length_s * (first + part)) + busy_s
        computed_s = max(now, step.start_s + step.length_s * last)
        return max(self._free_s, computed_s + busy_s * part / (last - first)) - now

    def _send(self, end: End, frame: Frame, sent: Sent, delay_s: float) -> None:
        parts = max(1, min(_MOST_PROGRESS, int(sent.busy_s / _PROGRESS_S)))
        part = Sent(sent.kv_bytes // parts, sent.tokens / parts, sent.busy_s / parts)
        for left in range(parts - 1, 0, -1):
            self._host.after(delay_s - left * part.busy_s, partial(self._core.kv_sent, end.label, part))
        last = part._replace(kv_bytes=part.kv_bytes + sent.kv_bytes % parts)
        self._host.after(delay_s, partial(self._sent, end, frame, last))

    def _sent(self, end: End, frame: Frame, sent: Sent) -> None:
        self._core.kv_sent(end.label, sent)
        self._network.send(end, frame)
        self._send_next()
