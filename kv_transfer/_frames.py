"""KV frames: how a range of tokens is cut into them, and the checks that one passes before it is written. Pure code.

A frame names tokens, layers and heads, never blocks, so the two ends need not share a block size or a kernel.
"""

from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import xxhash

from baton.core._request import AttemptId
from baton.core._step import KVShape, KVStore

FRAME_BYTES = 1 << 20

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


class Frame(NamedTuple):
    header: Header
    data: memoryview


def read_frames(
    store: KVStore, blocks: list[int], tokens: range, attempt: AttemptId, incarnation: str
) -> Iterator[Frame]:
    """Read each frame only when it is wanted, so that a transfer holds about one in memory."""
    shape = store.shape
    frame_tokens = max(1, FRAME_BYTES // shape.layer_bytes)
    for start in range(tokens.start, tokens.stop, frame_tokens):
        span = start, min(start + frame_tokens, tokens.stop)
        frame_layers = max(1, frame_tokens // (span[1] - start))
        for layer in range(0, shape.layers, frame_layers):
            layers = layer, min(layer + frame_layers, shape.layers)
            data = store.read(blocks, range(*span), range(*layers))
            yield Frame(
                Header(attempt, incarnation, span, layers, (0, shape.heads), xxhash.xxh3_64_intdigest(data)), data
            )


class Landing:
    """Follows one grant's KV as it arrives. Each layer fills from left to right, once."""

    def __init__(self, shape: KVShape, attempt: AttemptId, incarnation: str, tokens: range) -> None:
        self._shape = shape
        self._addressee = attempt, incarnation
        self._stop = tokens.stop
        self._filled = [tokens.start] * shape.layers

    @property
    def complete(self) -> bool:
        return all(filled == self._stop for filled in self._filled)

    def accept(self, frame: Frame) -> None:
        header, shape = frame.header, self._shape
        (start, stop), (first, last) = header.tokens, header.layers
        if (header.attempt, header.incarnation) != self._addressee:
            raise TransferRefused("a frame names another attempt or incarnation")
        if not 0 <= first < last <= shape.layers or header.heads != (0, shape.heads):
            raise TransferRefused(f"a frame's shape is wrong: layers {header.layers}, heads {header.heads}")
        if not start < stop <= self._stop or any(filled != start for filled in self._filled[first:last]):
            raise TransferRefused(f"a frame's tokens {header.tokens} are not the next that the grant covers")
        size = (stop - start) * (last - first) * shape.layer_bytes
        if frame.data.nbytes != size:
            raise TransferRefused(f"a frame's shape is wrong: it has {frame.data.nbytes} bytes instead of {size}")
        if xxhash.xxh3_64_intdigest(frame.data) != header.checksum:
            raise TransferRefused("a frame's checksum is wrong")
        self._filled[first:last] = [stop] * (last - first)
