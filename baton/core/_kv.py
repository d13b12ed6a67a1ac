"""The shape of a model's KV, and a paged cache of it as others see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, NamedTuple, Protocol

from baton.core._state import StateShape, StateStore
from baton.core._tensor_parallel import Shard

KVDtype = Literal["auto", "fp8", "int8"]  # auto is the dtype of the model.


class Window(NamedTuple):
    """The layers in which a query sees only the last `tokens` tokens, itself included."""

    tokens: int
    layers: frozenset[int]

    @property
    def most_kept(self) -> int:
        """The furthest that `start` lies behind a length."""
        return self.tokens + 2 * (self._step - 1)

    def start(self, length: int) -> int:
        """Where the KV starts that is kept, or handed off, of a sequence of this length.

        It is rounded down twice, so that the usual block sizes get whole blocks, and the whole window of a cache hit.
        """
        step = self._step
        return max(0, (length - 1) // step * step + 1 - self.tokens) // step * step

    @property
    def _step(self) -> int:
        return min(64, 1 << max(0, self.tokens.bit_length() - 3))


class OtherHeads(NamedTuple):
    """The layers whose KV heads are fewer than the rest's, in a number that divides theirs, or of another size."""

    layers: frozenset[int]
    heads: int
    head_dim: int


@dataclass(frozen=True, slots=True)
class KVShape:
    """The KV of one token: a key and a value for each layer and KV head.

    Ranks and frames number the heads of every layer up to `heads`. In a layer with fewer, several numbers in a row
    stand for one head, and a range has each head that any of its numbers stands for.
    """

    layers: int
    heads: int
    head_dim: int
    item_bytes: int  # Of the model's dtype.
    window: Window | None = None  # If those layers have a pool of their own.
    kv_dtype: KVDtype = "auto"
    state: StateShape | None = None  # Of the recurrent layers, which are not among `layers`.
    other: OtherHeads | None = None

    def is_windowed(self, layer: int) -> bool:
        return self.window is not None and layer in self.window.layers

    def by_pool(self, layers: range) -> list[range]:
        """Cut a range wherever the next layer is in the other pool, or has other heads."""
        if self.window is None and self.other is None:
            return [layers]
        other = self.other.layers if self.other else ()
        runs = (list(run) for _, run in groupby(layers, lambda layer: (self.is_windowed(layer), layer in other)))
        return [range(run[0], run[-1] + 1) for run in runs]

    def pool_bytes(self, slots: int, window_slots: int) -> int:
        """The size of pools with room for so many tokens."""
        counts = (window_slots if self.is_windowed(layer) else slots for layer in range(self.layers))
        return sum(count * self.of_layer(layer).layer_bytes for layer, count in enumerate(counts))

    @property
    def state_tokens(self) -> int:
        """So many tokens have as much KV as a sequence has state."""
        return -(-self.state.slot_bytes // self.token_bytes) if self.state else 0

    def of_layer(self, layer: int) -> "KVShape":
        """A shape in which every layer has this one's heads."""
        if self.other is None or layer not in self.other.layers:
            return self
        return replace(self, heads=self.other.heads, head_dim=self.other.head_dim, other=None)

    def stored_heads(self, layer: int, heads: range) -> range:
        """The layer's own heads that these numbers stand for."""
        each = self.heads // self.of_layer(layer).heads
        return range(heads.start // each, -(-heads.stop // each))

    def part_bytes(self, layers: range, heads: range) -> int:
        """For one token, in layers that `by_pool` does not cut."""
        return 2 * len(layers) * len(self.stored_heads(layers.start, heads)) * self.of_layer(layers.start).row_bytes

    def sharded(self, shard: Shard) -> "KVShape":
        """What one rank holds."""
        other = self.other and self.other._replace(heads=len(shard.kv_heads(self.other.heads)))
        state = self.state and replace(self.state, heads=len(shard.part(self.state.heads)))
        return replace(self, heads=len(shard.kv_heads(self.heads)), other=other, state=state)

    @property
    def row_bytes(self) -> int:
        """One head's key or value. In 8 bits it ends with its own float32 scale, so it can be moved as mere bytes."""
        return self.head_dim * self.item_bytes if self.kv_dtype == "auto" else -(-self.head_dim // 4) * 4 + 4

    @property
    def layer_bytes(self) -> int:
        return 2 * self.heads * self.row_bytes

    @property
    def token_bytes(self) -> int:
        if not (self.other and (places := self.other.layers)):
            return self.layers * self.layer_bytes
        return (self.layers - len(places)) * self.layer_bytes + len(places) * self.of_layer(min(places)).layer_bytes


class DeviceBytes(Protocol):
    """Memory on the device of a pool."""

    @property
    def nbytes(self) -> int: ...

    @property
    def address(self) -> int: ...

    @property
    def gpu(self) -> int | None:
        """None where a CPU stands in for one."""

    def __getitem__(self, part: slice) -> "DeviceBytes": ...

    def sum_words(self) -> int:
        """Add up the signed 64-bit words, wrapping around."""


KVBytes = memoryview | DeviceBytes


class KVStore(Protocol):
    """A paged KV cache, seen from outside. It may be used while a step runs, on KV that the step does not write.

    Bytes are laid out as [layer, key or value, head, token, head_dim], whatever the block size or kernel.
    `tokens` counts from the start of the sequence whose block table is `blocks`. `heads` counts within this cache's
    own, and None is all of them. `layers` are all in one pool and have the same heads, and `blocks` are of that pool.
    """

    @property
    def shape(self) -> KVShape: ...

    @property
    def states(self) -> StateStore | None:
        """None unless the model has recurrent layers."""

    @property
    def allocate_on_device(self) -> Callable[[int], DeviceBytes] | None:
        """None for a pool in the host's memory, which takes only memoryviews."""

    def read_into(self, out: KVBytes, blocks: Sequence[int], tokens: range, layers: range, heads: range) -> None: ...

    def write(
        self, blocks: Sequence[int], tokens: range, layers: range, data: KVBytes, heads: range | None = None
    ) -> None: ...

    def copy_block(self, source: int, target: int, windowed: bool = False) -> None: ...

    def expect(self, blocks: Sequence[int], windowed: bool = False) -> None:
        """A hint that these blocks will soon be written. It returns at once."""
