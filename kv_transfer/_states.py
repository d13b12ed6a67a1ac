"""Frames of a recurrent state, which follows a transfer's KV once the last step has ended. Pure code.

Such a frame names layers and heads of the state, and its tokens are all those that have gone into it. Ranks hold equal
shares of the heads, in order, so a head's place in a rank's pool is its number modulo that share.
"""

from collections.abc import Iterator
from typing import NamedTuple

from baton.core import AttemptId, KVBytes, Shard, StateShape, StateStore
from kv_transfer._frames import Frame, Header, Landing, Piece, TransferRefused, checksum, frame_bytes
from kv_transfer._lanes import Endpoint, Lane, lanes


def state_lanes(shard: Shard, own: StateShape, receivers: int) -> list[Lane]:
    """These differ from the KV's, since no two ranks hold the same head of a state."""
    total = own.heads * shard.size
    return lanes(shard.part(total), [Endpoint("", Shard(rank, receivers).part(total)) for rank in range(receivers)])


class StateSource(NamedTuple):
    """The state of the first `length` tokens, and whom it is for."""

    store: StateStore
    slot: int
    length: int
    attempt: AttemptId
    incarnation: str
    sums_words: bool = False

    def pieces(self, heads: range, most_bytes: int) -> Iterator[Piece]:
        """A piece has several layers if they fit, and else some of the heads of one."""
        layers, most_heads = range(self.store.shape.layers), max(1, most_bytes // self.store.shape.head_bytes)
        most_layers = max(1, most_heads // len(heads))
        for layer in range(0, len(layers), most_layers):
            for head in range(0, len(heads), most_heads):
                yield Piece(range(self.length), layers[layer : layer + most_layers], heads[head : head + most_heads])

    def nbytes(self, piece: Piece) -> int:
        return len(piece.layers) * len(piece.heads) * self.store.shape.head_bytes

    def read(self, piece: Piece, data: KVBytes) -> Frame:
        first = piece.heads.start % self.store.shape.heads
        self.store.read_into(data, self.slot, piece.layers, range(first, first + len(piece.heads)))
        tokens, layers, heads = ((each.start, each.stop) for each in piece)
        digest = checksum(data, self.sums_words)
        header = Header(self.attempt, self.incarnation, tokens, layers, heads, digest, self.sums_words, is_state=True)
        return Frame(header, data)

    def frames(self) -> Iterator[Frame]:
        """All of the store's heads. Each frame is read only when it is wanted."""
        for piece in self.pieces(range(self.store.shape.heads), frame_bytes(1)):
            yield self.read(piece, memoryview(bytearray(self.nbytes(piece))))


class LandingWithState(Landing):
    """It also waits for each layer of each head of a state, once."""

    def expect_state(self, shape: StateShape, rank: int) -> None:
        """`shape` is of this rank's own heads."""
        self._state = shape
        heads = range(rank * shape.heads, (rank + 1) * shape.heads)
        self._missing = {(layer, head) for layer in range(shape.layers) for head in heads}

    @property
    def complete(self) -> bool:
        return not self._missing and super().complete

    def _accept_state(self, frame: Frame) -> None:
        header, shape = frame.header, self._state
        (first, last), (low, high) = header.layers, header.heads
        if header.tokens != (0, self._stop):
            raise TransferRefused(f"a state is of the tokens {header.tokens}, but the grant ends at {self._stop}")
        fits = 0 < last - first <= shape.layers and 0 < high - low <= shape.heads
        if not fits or frame.data.nbytes != (last - first) * (high - low) * shape.head_bytes:
            raise TransferRefused(f"a state's shape is wrong: layers {header.layers}, heads {header.heads}")
        parts = {(layer, head) for layer in range(first, last) for head in range(low, high)}
        if not parts <= self._missing:
            raise TransferRefused(f"the layers {header.layers} and heads {header.heads} of a state are not awaited")
        self._missing -= parts
