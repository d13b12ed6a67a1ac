"""KV frames: how a range of tokens is cut into them, and the checks that one passes before it is written. Pure code.

A frame names tokens, layers and heads, never blocks, so the two ends need not share a block size or a kernel. Heads
are numbered as in the model, and a rank's store holds those from its `first_head`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from baton.core import AttemptId, KVBytes, KVShape, KVStore

FRAME_BYTES = 1 << 20  # A transport's largest frame is a multiple of this.
_ROUND_TOKENS = 64  # The usual block sizes divide this, and whole blocks are copied fastest.

Span = tuple[int, int]


class TransferRefused(Exception):
    """Something on a transfer stream is wrong. Only that transfer fails."""


class Header(msgspec.Struct, frozen=True):
    attempt: AttemptId
    incarnation: str  # The receiver's.
    tokens: Span
    layers: Span
    heads: Span
    checksum: int
    sums_words: bool = False  # The checksum is the sum of the 64-bit words, which a GPU can take too. Else XXH3.
    is_state: bool = False  # It has part of a recurrent state in place of KV. _states.py has the rest.


class Frame(NamedTuple):
    header: Header
    data: KVBytes


class Sent(NamedTuple):
    """What one frame adds to a node's figures."""

    kv_bytes: int  # For all of its readers together.
    tokens: float  # So many tokens have as much KV, on this rank.
    busy_s: float  # For how long the rank's link has been at work since the last frame.


class Piece(NamedTuple):
    """What one frame holds."""

    tokens: range
    layers: range
    heads: range

    def nbytes(self, shape: KVShape) -> int:
        return len(self.tokens) * shape.part_bytes(self.layers, self.heads)


def frame_bytes(mebibytes: int) -> int:
    return mebibytes * FRAME_BYTES


def cut(whole: Piece, shape: KVShape, most_bytes: int) -> Iterator[Piece]:
    """Layer after layer. A piece has several layers if they fit, and else some of the tokens of one."""
    tokens, layers, heads = whole
    most_tokens = max(1, most_bytes // shape.part_bytes(layers[:1], heads))
    most_layers = max(1, most_tokens // len(tokens))
    if most_tokens > _ROUND_TOKENS and len(tokens) > most_tokens:
        most_tokens -= most_tokens % _ROUND_TOKENS
    for layer in range(0, len(layers), most_layers):
        for token in range(0, len(tokens), most_tokens):
            yield Piece(tokens[token : token + most_tokens], layers[layer : layer + most_layers], heads)


class Tail(NamedTuple):
    """All that a hand-off carries of the windowed layers: the tokens from `start` on, in these blocks."""

    blocks: list[int]
    start: int
    is_whole: bool = False  # It goes all at once, even if it starts before the tokens of the other layers.


class Source(NamedTuple):
    """Where one attempt's frames come from, and whom they are for."""

    store: KVStore
    blocks: list[int]
    attempt: AttemptId
    incarnation: str
    first_head: int = 0
    sums_words: bool = False
    tail: Tail | None = None

    def pieces(self, whole: Piece, most_bytes: int) -> Iterator[Piece]:
        shape, tokens = self.store.shape, whole.tokens
        for layers in shape.by_pool(whole.layers):
            start = tokens.start
            if self.tail and shape.is_windowed(layers.start):
                start = self.tail.start if self.tail.is_whole else max(start, self.tail.start)
            if wanted := range(start, tokens.stop):
                yield from cut(Piece(wanted, layers, whole.heads), shape, most_bytes)

    def read(self, piece: Piece, data: KVBytes) -> Frame:
        tokens, layers, heads = piece
        own = range(heads.start - self.first_head, heads.stop - self.first_head)
        blocks = self.tail.blocks if self.tail and self.store.shape.is_windowed(layers.start) else self.blocks
        self.store.read_into(data, blocks, tokens, layers, own)
        spans = (tokens.start, tokens.stop), (layers.start, layers.stop), (heads.start, heads.stop)
        digest = checksum(data, self.sums_words)
        return Frame(Header(self.attempt, self.incarnation, *spans, digest, self.sums_words), data)


def read_frames(
    store: KVStore,
    blocks: list[int],
    tokens: range,
    attempt: AttemptId,
    incarnation: str,
    room: Callable[[int], memoryview] = lambda size: memoryview(bytearray(size)),
    tail: Tail | None = None,
) -> Iterator[Frame]:
    """All of a store's layers and heads. Each frame is read only when it is wanted, into memory that `room` gives."""
    source, shape = Source(store, blocks, attempt, incarnation, tail=tail), store.shape
    for piece in source.pieces(Piece(tokens, range(shape.layers), range(shape.heads)), FRAME_BYTES):
        yield source.read(piece, room(piece.nbytes(shape)))


def write_frame(store: KVStore, blocks: list[int], frame: Frame, first_head: int = 0) -> None:
    """Only a frame that its landing has accepted. A wrong checksum raises TransferRefused, and writes nothing.

    For a frame of a state, `blocks` is just its slot.
    """
    header = frame.header
    if checksum(frame.data, header.sums_words) != header.checksum:
        raise TransferRefused("a frame's checksum is wrong")
    (low, high), layers = header.heads, range(*header.layers)
    if header.is_state:
        assert store.states
        first = low % store.states.shape.heads
        store.states.write(blocks[0], layers, range(first, first + high - low), frame.data)
    else:
        store.write(blocks, range(*header.tokens), layers, frame.data, range(low - first_head, high - first_head))


def checksum(data: KVBytes, sums_words: bool) -> int:
    if not isinstance(data, memoryview):
        return data.sum_words()
    return int(np.frombuffer(data, np.int64).sum()) if sums_words else xxhash.xxh3_64_intdigest(data)


class Landing:
    """Follows one grant's KV as it arrives at one rank. Each layer of each head fills from left to right, once."""

    def __init__(
        self,
        shape: KVShape,
        attempt: AttemptId,
        incarnation: str,
        tokens: range,
        first_head: int = 0,
        tail_start: int | None = None,
    ) -> None:
        """`tail_start` is where the windowed layers' tokens start, if not as in a hand-off."""
        self._shape = shape
        self._first_head = first_head
        self._addressee = attempt, incarnation
        self._stop = tokens.stop
        self._unwritten = 0
        if tail_start is None:
            tail_start = max(tokens.start, shape.window.start(tokens.stop)) if shape.window else 0
        starts = [tail_start if shape.is_windowed(layer) else tokens.start for layer in range(shape.layers)]
        self._filled = [list(starts) for _ in range(shape.heads)]

    @property
    def complete(self) -> bool:
        return not self._unwritten and all(min(layers) == self._stop for layers in self._filled)

    @property
    def has_first_head(self) -> bool:
        return min(self._filled[0]) == self._stop

    def written(self) -> None:
        """A frame that was accepted is now in the pool. If one never is, the landing is never complete."""
        self._unwritten -= 1

    def accept(self, frame: Frame) -> None:
        if (frame.header.attempt, frame.header.incarnation) != self._addressee:
            raise TransferRefused("a frame names another attempt or incarnation")
        (self._accept_state if frame.header.is_state else self._accept_kv)(frame)
        self._unwritten += 1

    def _accept_state(self, frame: Frame) -> None:
        raise TransferRefused("a frame has a state, which the grant does not cover")

    def _accept_kv(self, frame: Frame) -> None:
        header, shape = frame.header, self._shape
        (start, stop), (first, last) = header.tokens, header.layers
        low, high = (head - self._first_head for head in header.heads)
        if not 0 <= first < last <= shape.layers or not 0 <= low < high <= shape.heads:
            raise TransferRefused(f"a frame's shape is wrong: layers {header.layers}, heads {header.heads}")
        if len(shape.by_pool(range(first, last))) > 1:
            raise TransferRefused(f"a frame's shape is wrong: the layers {header.layers} differ in window or heads")
        heads = self._filled[low:high]
        if not start < stop <= self._stop or any(filled != start for layers in heads for filled in layers[first:last]):
            raise TransferRefused(f"a frame's tokens {header.tokens} are not the next that the grant covers")
        size = (stop - start) * shape.part_bytes(range(first, last), range(low, high))
        if frame.data.nbytes != size:
            raise TransferRefused(f"a frame's shape is wrong: it has {frame.data.nbytes} bytes instead of {size}")
        for layers in heads:
            layers[first:last] = [stop] * (last - first)
