"""The sending end of transfer streams."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Protocol

import grpc

from baton.cluster import Network
from baton.core import AttemptId, KVStore, Shard
from baton.protocol import transfer_pb2 as pb
from baton.tasks import Tasks
from kv_transfer._frames import Piece, Sent, Source, Tail, frame_bytes
from kv_transfer._lanes import Endpoint, lanes
from kv_transfer._states import StateSource, state_lanes
from kv_transfer.link import _wire
from kv_transfer.link._channels import Channels
from kv_transfer.link._progress import StepProgress
from kv_transfer.link._transport import Packer, Read, Transport

# A step's KV leaves in parts. Each takes both nodes' time, so finer ones would cost more than the last one's wait.
_MOST_PARTS, _LEAST_PART_MIB = 8, 1
_ONLY_RANK = Shard()

_Outbox = asyncio.Queue[Callable[[], Awaitable[None]]]


class Listener(Protocol):
    def answered(self, attempt: AttemptId, answer: pb.Answer) -> None: ...

    def broke(self, attempt: AttemptId, reason: str) -> None: ...

    def sent(self, attempt: AttemptId, sent: Sent) -> None: ...


class _Stream(NamedTuple):
    call: "grpc.aio.StreamStreamCall[bytes, pb.Answer]"
    untaken: deque[Callable[[], None]]  # What to call as each staged frame is taken, oldest first.

    def close(self) -> None:
        self.call.cancel()
        while self.untaken:
            self.untaken.popleft()()


class _Lane(NamedTuple):
    heads: range
    streams: list[_Stream]
    outbox: _Outbox
    pack: Packer


@dataclass(slots=True)
class _Transfer:
    incarnation: str = ""
    main: tuple[_Stream, _Outbox] | None = None  # Of the stream that asks and commits, which only rank 0 has.
    lanes: list[_Lane] = field(default_factory=list)
    endpoints: Sequence[Endpoint] = ()
    cancels: list[Callable[[], object]] = field(default_factory=list)


class _BusyClock:
    """Runs while any frame is being read or is on its way."""

    def __init__(self) -> None:
        self._frames = 0
        self._since_s = self._busy_s = 0.0

    def add(self, frames: int) -> None:
        now = time.monotonic()
        self._busy_s += (now - self._since_s) * bool(self._frames)
        self._frames, self._since_s = self._frames + frames, now

    def take_s(self) -> float:
        self.add(0)
        busy_s, self._busy_s = self._busy_s, 0.0
        return busy_s


class Sender:
    def __init__(
        self,
        store: KVStore,
        transport: Transport,
        heads: range,
        listener: Listener,
        network: Network,
        tasks: Tasks,
        shard: Shard = _ONLY_RANK,
    ) -> None:
        """`heads` are those that this rank sends: all that are in `store`, or none."""
        self._store = store
        self._transport = transport
        self._heads = heads
        self._shard = shard
        self._listener = listener
        self._network = network
        self._tasks = tasks
        self._channels = Channels(network, tasks)
        self._transfers: dict[AttemptId, _Transfer] = {}
        self._busy = _BusyClock()

    def open(self, attempt: AttemptId, address: str, ask: pb.Ask) -> None:
        transfer = self._transfers[attempt] = _Transfer()
        stream, outbox = transfer.main = self._stream(attempt, address, _wire.TRANSFER), self._outbox(transfer)
        outbox.put_nowait(partial(stream.call.write, _wire.encode(ask)))

    def open_lanes(self, attempt: AttemptId, incarnation: str, endpoints: Sequence[Endpoint]) -> None:
        transfer = self._transfers.setdefault(attempt, _Transfer())
        transfer.incarnation, transfer.endpoints = incarnation, endpoints
        transfer.lanes = [self._open_lane(attempt, *lane) for lane in lanes(self._heads, endpoints)]

    def send_kv(
        self, attempt: AttemptId, blocks: list[int], tokens: range, progress: StepProgress, tail: Tail | None = None
    ) -> None:
        """`progress` is of the step that computes the tokens."""
        transfer, sums_words = self._transfers[attempt], self._transport.sums_words
        source = Source(self._store, blocks, attempt, transfer.incarnation, self._heads.start, sums_words, tail)
        for lane in transfer.lanes:
            lane.outbox.put_nowait(partial(self._send_layers, lane, source, tokens, progress))

    def send_state(self, attempt: AttemptId, slot: int, length: int, progress: StepProgress) -> None:
        """Once for a transfer, after its last `send_kv`. The slot will have the state of `length` tokens."""
        transfer, states = self._transfers[attempt], self._store.states
        assert states
        source = StateSource(states, slot, length, attempt, transfer.incarnation, self._transport.sums_words)
        for heads, ranks in state_lanes(self._shard, states.shape, len(transfer.endpoints)):
            lane = self._open_lane(attempt, heads, ranks)
            lane.outbox.put_nowait(partial(self._send_state, lane, source, progress))

    def commit(self, attempt: AttemptId, commit: pb.Commit) -> None:
        main = self._transfers[attempt].main
        assert main, "only rank 0 commits"
        main[1].put_nowait(partial(main[0].call.write, _wire.encode(commit)))

    def close(self, attempt: AttemptId) -> None:
        """Nothing of the attempt is sent after this: its writers are cancelled before they can run again."""
        if transfer := self._transfers.pop(attempt, None):  # Other ranks than 0 know only of granted attempts.
            for cancel in transfer.cancels:
                cancel()

    def _open_lane(self, attempt: AttemptId, heads: range, ranks: list[int]) -> _Lane:
        transfer = self._transfers[attempt]
        # What goes from rank 0 to rank 0 takes the main stream, and so stays ahead of the commit.
        main = transfer.main if ranks[0] == 0 else None
        streams = [self._stream(attempt, transfer.endpoints[rank].address, _wire.LANE) for rank in ranks[bool(main) :]]
        streams, outbox = ([main[0], *streams], main[1]) if main else (streams, self._outbox(transfer))
        # A node's ranks freeze together, so they count as one peer.
        return _Lane(heads, streams, outbox, self._transport.packer(transfer.incarnation))

    async def _send_state(self, lane: _Lane, source: StateSource, progress: StepProgress) -> None:
        await progress.reach(self._store.shape.layers + 1)  # Only the step's end is past its last layer of KV.
        for piece in source.pieces(lane.heads, self._transport.frame_bytes):
            await self._send_frame(lane, source.attempt, partial(source.read, piece), source.nbytes(piece))

    async def _send_layers(self, lane: _Lane, source: Source, tokens: range, progress: StepProgress) -> None:
        """Each turn takes all the layers that are ready, so frames grow larger as the link falls behind."""
        shape, start = self._store.shape, 0
        lane_bytes = len(tokens) * shape.token_bytes * len(lane.heads) // shape.heads
        parts = max(1, min(_MOST_PARTS, lane_bytes // frame_bytes(_LEAST_PART_MIB)))
        while start < shape.layers:
            await progress.reach(min(shape.layers, start - (-shape.layers // parts)))
            stop = int(min(shape.layers, progress.layers))
            for piece in source.pieces(Piece(tokens, range(start, stop), lane.heads), self._transport.frame_bytes):
                await self._send_frame(lane, source.attempt, partial(source.read, piece), piece.nbytes(shape))
            start = stop

    async def _send_frame(self, lane: _Lane, attempt: AttemptId, read: Read, size: int) -> None:
        holders, release = 1, None

        def let_go() -> None:
            nonlocal holders
            if not (holders := holders - 1):
                self._busy.add(-1)
                if release:
                    release()

        self._busy.add(1)
        try:
            message, release = await lane.pack(read, size)
            tokens = size / self._store.shape.token_bytes
            self._listener.sent(attempt, Sent(size * len(lane.streams), tokens, self._busy.take_s()))
            for stream in lane.streams:
                if release and not stream.call.done():
                    holders += 1
                    stream.untaken.append(let_go)
                await stream.call.write(message)
        except asyncio.CancelledError:
            self._busy.take_s()  # It may have waited for a frozen receiver, which says nothing of the link.
            raise
        finally:
            let_go()

    def _stream(self, attempt: AttemptId, address: str, method: str) -> _Stream:
        peer = self._channels.to(address)
        path, metadata = f"/{_wire.SERVICE}/{method}", self._network.metadata
        stream = _Stream(peer.channel.stream_stream(path, None, pb.Answer.FromString)(metadata=metadata), deque())
        peer.add_reader(reader := self._tasks.spawn(self._read(stream, attempt)))
        self._transfers[attempt].cancels += reader.cancel, stream.close
        return stream

    def _outbox(self, transfer: _Transfer) -> _Outbox:
        outbox: _Outbox = asyncio.Queue()
        transfer.cancels.insert(0, self._tasks.spawn(self._write(outbox)).cancel)
        return outbox

    async def _write(self, outbox: _Outbox) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # The stream's reader learns why.
            while True:
                await (await outbox.get())()

    async def _read(self, stream: _Stream, attempt: AttemptId) -> None:
        reason = "the stream ended early"
        try:
            async for answer in stream.call:
                if not answer.HasField("taken"):
                    self._listener.answered(attempt, answer)
                elif stream.untaken:
                    stream.untaken.popleft()()
        except grpc.aio.AioRpcError as error:
            reason = f"{error.code().name}: {error.details()}"
        stream.close()
        self._listener.broke(attempt, reason)
