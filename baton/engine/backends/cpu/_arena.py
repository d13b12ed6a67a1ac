"""Where packed weights lie: end to end in huge pages. Every step reads them all, and small pages would miss the TLB."""

import contextlib
import ctypes
import fcntl
import hashlib
import math
import mmap
import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from baton.core import StartupError
from baton.engine.backends._operations import Matrix

_MAPPING_BYTES = 256 << 20
_HUGE_PAGE_BYTES = 2 << 20
_LINE_BYTES = 64
_MAP_FIXED, _MADV_COLLAPSE = 0x10, 25  # Linux's, which Python does not name.

_libc = ctypes.CDLL(None, use_errno=True)

Fill = Callable[..., None]  # Reads a matrix into a tensor for each part. What it does not write is zero.


class Part(NamedTuple):
    """One array of a packed matrix."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Arena:
    """In this process's own memory."""

    def __init__(self) -> None:
        self._left = torch.empty(0, dtype=torch.uint8)

    def pack(self, matrix: Matrix, fill: Fill, *parts: Part) -> list[Tensor]:
        """Return a tensor for each part. They may be read once `finish` has returned."""
        size = sum(_padded(part.size) for part in parts)
        return _cut(self._place(matrix, fill, parts, size), parts)

    def finish(self) -> None:
        """Call this once every matrix has been given."""

    def _place(self, matrix: Matrix, fill: Fill, parts: tuple[Part, ...], size: int) -> Tensor:
        if size > len(self._left):
            memory = mmap.mmap(-1, max(size, _MAPPING_BYTES), flags=mmap.MAP_PRIVATE)  # It costs only what is written.
            with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._left = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._left = self._left[:size], self._left[size:]
        fill(*_cut(taken, parts))
        return taken


class SharedArena(Arena):
    """In a file in memory, which several processes fill together and then map read-only.

    All give the same matrices in the same order, and so agree on their places. Each matrix follows a mark, which is
    written last, by whoever holds the lock on it. A process that dies loses its lock, and another packs that matrix.
    """

    def __init__(self, descriptor: int, check_source: Callable[[], None]) -> None:
        """`check_source` raises if what has been read may not be the model's weights, which are then not kept."""
        super().__init__()
        self._descriptor = descriptor
        self._check_source = check_source
        self._end = 0
        self._mappings: list[_Mapping] = []
        self._busy: list[Callable[[], None]] = []  # Each waits for a matrix that another process was packing.

    def finish(self) -> None:
        while self._busy:
            self._busy.pop()()
        for mapping in self._mappings:
            mapping.use_huge_pages()

    def _place(self, matrix: Matrix, fill: Fill, parts: tuple[Part, ...], size: int) -> Tensor:
        at, self._end = self._end, self._end + _LINE_BYTES + size
        start, stop = at + _LINE_BYTES, self._end
        mark = hashlib.sha256(repr((matrix.names, matrix.shape, parts)).encode()).digest()

        def pack_once(lock: int) -> None:
            fcntl.lockf(self._descriptor, lock, 1, at)
            try:
                if not self._has(mark, at, matrix):
                    fill(*_cut(self._writable(start, stop), parts))
                    self._check_source()
                    os.pwrite(self._descriptor, mark, at)
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, at)

        try:
            if os.pread(self._descriptor, len(mark), at) != mark:
                pack_once(fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._busy.append(partial(pack_once, fcntl.LOCK_EX))
        if not self._mappings or stop > self._mappings[-1].stop:
            self._mappings.append(_Mapping(self._descriptor, start, max(stop, start + _MAPPING_BYTES), mmap.PROT_READ))
        return self._mappings[-1].take(start, stop)

    def _has(self, mark: bytes, at: int, matrix: Matrix) -> bool:
        found = os.pread(self._descriptor, len(mark), at)
        if any(found) and found != mark:
            raise StartupError(f"This host holds other weights in the place of {matrix.names[0]}. Restart the host.")
        return found == mark

    def _writable(self, start: int, stop: int) -> Tensor:
        mapping = _Mapping(self._descriptor, start, stop, mmap.PROT_READ | mmap.PROT_WRITE)
        # A huge page needs a small one to start from. Unlike ftruncate, this never shortens the file.
        for end in range(mapping.stop, mapping.start, -_HUGE_PAGE_BYTES):
            os.posix_fallocate(self._descriptor, end - 1, 1)
        taken = mapping.take(start, stop)
        mapping.use_huge_pages()
        return taken


class _Mapping:
    """Whole huge pages of a file, at an address that is a multiple of their size. It lasts as long as its tensors."""

    def __init__(self, descriptor: int, start: int, stop: int, protection: int) -> None:
        self.start, self.stop = start - start % _HUGE_PAGE_BYTES, _padded(stop, _HUGE_PAGE_BYTES)
        self._used = 0
        length = self.stop - self.start
        # Python cannot choose an address, so the file is mapped over a part of a larger mapping.
        self._memory = mmap.mmap(-1, length + _HUGE_PAGE_BYTES, flags=mmap.MAP_PRIVATE)
        whole = torch.frombuffer(self._memory, dtype=torch.uint8)
        self._skipped = -whole.data_ptr() % _HUGE_PAGE_BYTES
        self._bytes = whole[self._skipped :]
        where, flags = (ctypes.c_void_p(self._bytes.data_ptr()), ctypes.c_size_t(length)), mmap.MAP_SHARED | _MAP_FIXED
        if _libc.mmap(*where, protection, flags, descriptor, ctypes.c_int64(self.start)) == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def take(self, start: int, stop: int) -> Tensor:
        """By their places in the file."""
        self._used = _padded(stop, _HUGE_PAGE_BYTES) - self.start
        return self._bytes[start - self.start : stop - self.start]

    def use_huge_pages(self) -> None:
        """For what has been taken. Most systems ignore MADV_HUGEPAGE on shared memory, but not this."""
        with contextlib.suppress(OSError):  # Linux before 6.1, or none are free.
            self._memory.madvise(_MADV_COLLAPSE, self._skipped, self._used)


def _cut(memory: Tensor, parts: tuple[Part, ...]) -> list[Tensor]:
    pieces = memory.split([_padded(part.size) for part in parts])
    return [piece[: part.size].view(part.dtype).view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def _padded(size: int, unit: int = _LINE_BYTES) -> int:
    return size + -size % unit
