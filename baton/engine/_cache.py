"""The paged KV cache."""

import ctypes
import functools
import math
import mmap
import sys
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from baton.core import DeviceBytes, KVBytes, KVShape
from baton.engine._states import StatePool

_scatter: Callable[[NDArray[np.void], NDArray[np.int64], NDArray[np.void]], None]
try:
    from baton.kernels.native import scatter as _scatter
except ImportError:
    _scatter = np.put

_CPU = torch.device("cpu")
_MADV_POPULATE_WRITE = 23

_libc = ctypes.CDLL(None)


class PagedCache:
    """A `KVStore` over `pages`, which is [layer, key or value, head, slot, row]. A subclass copies on a GPU.

    Block b is the `block_size` slots from b * block_size, so one head's share of a block is contiguous. Nothing is
    ever cleared: whoever reads must stop at the sequence's last token.

    The layers in `shape.window` have `window_blocks` blocks instead. With those, or with layers that have other
    heads, `pages` is flat: the layers, end to end.

    `pages` always has the model's dtype. The rows of an 8-bit cache are only bytes to it: see `_kv_rows.py`.
    """

    allocate_on_device: Callable[[int], DeviceBytes] | None = None
    states: StatePool | None = None

    def __init__(
        self, shape: KVShape, block_size: int, num_blocks: int, device: torch.device = _CPU, window_blocks: int = 0
    ) -> None:
        self.shape = shape
        self.block_size = block_size
        self.num_blocks = num_blocks
        self._backed_blocks = [0, 0]
        self._blocks = [window_blocks if shape.is_windowed(layer) else num_blocks for layer in range(shape.layers)]
        self._shapes = [shape.of_layer(layer) for layer in range(shape.layers)]
        sizes = (own.layer_bytes * blocks * block_size for own, blocks in zip(self._shapes, self._blocks, strict=True))
        self._starts = list(accumulate(sizes, initial=0))  # Of each layer, in bytes.
        dtype = torch.float32 if shape.item_bytes == 4 else torch.bfloat16
        if device.type == "cpu":
            # An anonymous mapping takes memory only as it is written.
            memory = mmap.mmap(-1, self._starts[-1], flags=mmap.MAP_PRIVATE)
            self.pages = torch.frombuffer(memory, dtype=dtype)
            # Copies go through numpy, since torch would start a pool of threads for each thread that calls it.
            self._bytes = np.frombuffer(memory, np.uint8)
        else:
            self.pages = torch.empty(self._starts[-1] // shape.item_bytes, dtype=dtype, device=device)
        if not (shape.window or shape.other):
            self.pages = self.pages.view(shape.layers, 2, shape.heads, -1, shape.row_bytes // shape.item_bytes)

    def layer(self, number: int) -> torch.Tensor:
        """[key or value, head, slot, row]."""
        rows = self._rows(range(number, number + 1)).view(self.pages.dtype)
        return rows.view(2, self._shapes[number].heads, -1, rows.shape[1])

    def read(self, blocks: Sequence[int], tokens: range, layers: range, heads: range | None = None) -> memoryview:
        runs, index = self._runs(blocks, tokens, layers, heads)
        return runs.take(index).view(np.uint8).data

    def read_into(self, out: KVBytes, blocks: Sequence[int], tokens: range, layers: range, heads: range) -> None:
        assert isinstance(out, memoryview)
        runs, index = self._runs(blocks, tokens, layers, heads)
        # The index is checked, and in its default mode numpy would copy twice.
        runs.take(index, out=np.frombuffer(out, runs.dtype), mode="clip")

    def write(
        self, blocks: Sequence[int], tokens: range, layers: range, data: KVBytes, heads: range | None = None
    ) -> None:
        assert isinstance(data, memoryview)
        runs, index = self._runs(blocks, tokens, layers, heads)
        if data.nbytes != (size := len(index) * runs.itemsize):
            raise ValueError(f"{len(tokens)} tokens of {len(layers)} layers take {size} bytes, not {data.nbytes}")
        _scatter(runs, index, np.frombuffer(data, runs.dtype))

    def copy_block(self, source: int, target: int, windowed: bool = False) -> None:
        tokens = range(self.block_size)
        for layers in self._layers_in(windowed):
            self.write([target], tokens, layers, self.read([source], tokens, layers))

    def expect(self, blocks: Sequence[int], windowed: bool = False) -> None:
        """A first write to memory takes several times as long as a later one. A pool is used from block 0 upward."""
        first = self._backed_blocks[windowed]
        if self.pages.is_cpu and sys.platform == "linux" and (stop := max(blocks) + 1) > first:
            threading.Thread(target=self._back, args=(first, stop, windowed), name="pages", daemon=True).start()
            self._backed_blocks[windowed] = stop

    def _back(self, first: int, stop: int, windowed: bool) -> None:
        """This changes no byte, so it may race with anything. Linux before 5.14 refuses it, which does no harm."""
        for layers in self._layers_in(windowed):
            block_bytes = self.block_size * self._shapes[layers.start].row_bytes
            begin, end = self._starts[layers.start], self._starts[layers.stop]
            for plane in range(begin, end, self._blocks[layers.start] * block_bytes):
                start = (plane + first * block_bytes) // mmap.PAGESIZE * mmap.PAGESIZE
                address, size = self._bytes.ctypes.data + start, plane + stop * block_bytes - start
                # Through ctypes, since mmap's own method would hold the GIL.
                _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_POPULATE_WRITE)

    def _layers_in(self, windowed: bool) -> list[range]:
        runs = self.shape.by_pool(range(self.shape.layers))
        return [layers for layers in runs if self.shape.is_windowed(layers.start) == windowed]

    def _runs(
        self, blocks: Sequence[int], tokens: range, layers: range, heads: range | None
    ) -> tuple[NDArray[np.void], NDArray[np.int64]]:
        """The layers, in runs of tokens that are sure to be neighbours, and the runs wanted."""
        run = math.gcd(self.block_size, tokens.start, tokens.stop)
        index = self._places(blocks, tokens, layers, heads, run)
        own = self._bytes[self._starts[layers.start] : self._starts[layers.stop]]
        return own.view(f"V{run * self.shape.of_layer(layers.start).row_bytes}"), index

    def _rows(self, layers: range) -> torch.Tensor:
        """The bytes of layers that have the same heads, with a row for each slot of each head."""
        own = self.pages.view(-1).view(torch.uint8)[self._starts[layers.start] : self._starts[layers.stop]]
        return own.view(-1, self.shape.of_layer(layers.start).row_bytes)

    def _places(
        self, blocks: Sequence[int], tokens: range, layers: range, heads: range | None, run: int = 1
    ) -> NDArray[np.int64]:
        """Where each run of tokens of each head lies within the layers, in the order of a `KVStore`'s bytes."""
        if not 0 <= tokens.start <= tokens.stop <= len(blocks) * self.block_size:
            raise ValueError(f"tokens {tokens} lie outside a table of {len(blocks)} blocks")
        if not 0 <= layers.start <= layers.stop <= self.shape.layers:
            raise ValueError(f"layers {layers} lie outside a model of {self.shape.layers}")
        if len(self.shape.by_pool(layers)) > 1:
            raise ValueError(f"only some of the layers {layers} are windowed, or have other heads")
        heads = range(self.shape.heads) if heads is None else heads
        if not 0 <= heads.start <= heads.stop <= self.shape.heads:
            raise ValueError(f"heads {heads} lie outside a cache of {self.shape.heads}")
        first, skipped = divmod(tokens.start, self.block_size)
        table = tuple(blocks[first : -(-tokens.stop // self.block_size)])
        wanted = range(skipped // run, (skipped + len(tokens)) // run)
        num_blocks = self._blocks[layers.start] if layers else self.num_blocks
        side = self.shape.of_layer(layers.start).heads, num_blocks, self.block_size // run
        return _number_runs(table, wanted, len(layers), self.shape.stored_heads(layers.start, heads), side)


@functools.lru_cache(maxsize=16)  # A transfer asks for the same tokens of one layer after another.
def _number_runs(
    table: tuple[int, ...], runs: range, layers: int, heads: range, side: tuple[int, int, int]
) -> NDArray[np.int64]:
    """Number some runs of a table's blocks, in the first layers of a pool whose sides are [head, block, run]."""
    all_heads, num_blocks, block_runs = side
    if table and not 0 <= min(table) <= max(table) < num_blocks:
        raise ValueError(f"a block table points outside the pool of {num_blocks} blocks")
    within = (np.array(table, np.int64)[:, None] * block_runs + np.arange(block_runs)).reshape(-1)
    planes = (np.arange(2 * layers)[:, None] * all_heads + np.arange(heads.start, heads.stop)).reshape(-1, 1)
    index: NDArray[np.int64] = planes * (num_blocks * block_runs) + within[runs.start : runs.stop]
    return index.reshape(-1)
