"""The KV pool on a GPU. Its copies go through pinned memory on a side stream, so they overlap the running step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from baton.core import KVBytes, KVShape
from baton.engine._cache import PagedCache
from baton.engine.backends.cuda._device import Device


@dataclass(frozen=True)
class DeviceBuffer:
    """`DeviceBytes`. NIXL reads and writes them outside torch's streams, so every use here ends before it returns."""

    tensor: Tensor  # Of uint8.
    device: Device

    @property
    def nbytes(self) -> int:
        return len(self.tensor)

    @property
    def address(self) -> int:
        return self.tensor.data_ptr()

    @property
    def gpu(self) -> int | None:
        return self.tensor.device.index if self.tensor.is_cuda else None

    def __getitem__(self, part: slice) -> "DeviceBuffer":
        return DeviceBuffer(self.tensor[part], self.device)

    def sum_words(self) -> int:
        with self.device.beside_steps():
            return int(self.device.download(self.tensor.view(torch.int64).sum()))


class DeviceCache(PagedCache):
    """A read sees every step that has returned, and a step every write that has, on whichever thread."""

    def __init__(
        self, shape: KVShape, block_size: int, num_blocks: int, device: Device, window_blocks: int = 0
    ) -> None:
        super().__init__(shape, block_size, num_blocks, device.where, window_blocks)
        self._device = device
        self.allocate_on_device = self._allocate

    def read(self, blocks: Sequence[int], tokens: range, layers: range, heads: range | None = None) -> memoryview:
        index = self._places(blocks, tokens, layers, heads)
        with self._device.beside_steps():
            return (
                self._device.download(self._rows(layers).index_select(0, self._device.upload(index))).reshape(-1).data
            )

    def read_into(self, out: KVBytes, blocks: Sequence[int], tokens: range, layers: range, heads: range) -> None:
        if isinstance(out, memoryview):
            np.copyto(np.frombuffer(out, np.uint8), self.read(blocks, tokens, layers, heads))  # Without the GIL.
            return
        assert isinstance(out, DeviceBuffer)
        index = self._places(blocks, tokens, layers, heads)
        with self._device.beside_steps():
            torch.index_select(self._rows(layers), 0, self._device.upload(index), out=out.tensor.view(len(index), -1))
            self._device.wait()

    def write(
        self, blocks: Sequence[int], tokens: range, layers: range, data: KVBytes, heads: range | None = None
    ) -> None:
        index, width = self._places(blocks, tokens, layers, heads), self.shape.of_layer(layers.start).row_bytes
        if data.nbytes != (size := len(index) * width):
            raise ValueError(f"{len(tokens)} tokens of {len(layers)} layers take {size} bytes, not {data.nbytes}")
        with self._device.beside_steps():
            if isinstance(data, DeviceBuffer):
                self._rows(layers).index_copy_(0, self._device.upload(index), data.tensor.view(len(index), width))
                self._device.wait()
            else:
                assert isinstance(data, memoryview)
                rows = self._device.upload(np.frombuffer(data, np.uint8).reshape(len(index), width))
                self._rows(layers).index_copy_(0, self._device.upload(index), rows)

    def copy_block(self, source: int, target: int, windowed: bool = False) -> None:
        with self._device.beside_steps():
            for layers in self._layers_in(windowed):
                rows = self._rows(layers)
                planes = rows.view(-1, self._blocks[layers.start], self.block_size * rows.shape[1])
                planes[:, target] = planes[:, source]

    def _allocate(self, size: int) -> DeviceBuffer:
        with self._device.beside_steps():
            return DeviceBuffer(torch.empty(size, dtype=torch.uint8, device=self._device.where), self._device)
