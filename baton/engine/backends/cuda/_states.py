"""The pool of recurrent states on a GPU. It copies on the side stream, as the KV pool does."""

import numpy as np

from baton.core import KVBytes, StateShape
from baton.engine._states import StatePool
from baton.engine.backends.cuda._cache import DeviceBuffer
from baton.engine.backends.cuda._device import Device


class DeviceStates(StatePool):
    def __init__(self, shape: StateShape, slots: int, device: Device) -> None:
        super().__init__(shape, slots, device.where)
        self._device = device

    def read_into(self, out: KVBytes, slot: int, layers: range, heads: range) -> None:
        part = self._part(slot, layers, heads, out)
        with self._device.beside_steps():
            if isinstance(out, DeviceBuffer):
                out.tensor.view(part.shape).copy_(part)
                self._device.wait()
            else:
                assert isinstance(out, memoryview)
                np.copyto(np.frombuffer(out, np.uint8).reshape(part.shape), self._device.download(part))

    def write(self, slot: int, layers: range, heads: range, data: KVBytes) -> None:
        part = self._part(slot, layers, heads, data)
        with self._device.beside_steps():
            if isinstance(data, DeviceBuffer):
                part.copy_(data.tensor.view(part.shape))
                self._device.wait()
            else:
                assert isinstance(data, memoryview)
                part.copy_(self._device.upload(np.frombuffer(data, np.uint8).reshape(part.shape)))

    def copy(self, source: int, target: int) -> None:
        with self._device.beside_steps():
            self._slot(target).copy_(self._slot(source))
