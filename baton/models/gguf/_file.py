"""Reads the headers of a GGUF model's files, which may be on the hub.

The gguf package's reader needs a whole local file, and takes seconds for a small vocabulary, so it is not used.
"""

import math
import os
import re
import struct
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from baton.core import StartupError

_MAGIC = b"GGUF"
_AGAIN = "Download it again."
_MOST_HEADER_BYTES = 1 << 27  # Eight times the largest vocabulary's.
_MOST_VALUES = 1 << 22  # In all its arrays. Three times the largest vocabulary's.
_MOST_NAMES = 1 << 16
_PIECE_BYTES = 1 << 22
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)
_LINK = "gguf-part-"


class Part(NamedTuple):
    """One file of a model."""

    path: Path
    size: int
    read: Callable[[int, int], bytes]  # From a start, so many bytes.

    @classmethod
    def local(cls, path: Path) -> Self:
        def read(start: int, size: int) -> bytes:
            with path.open("rb") as file:
                return os.pread(file.fileno(), size, start)

        try:
            read(0, 1)
            return cls(path, path.stat().st_size, read)
        except OSError as error:
            raise StartupError(f"The GGUF file {path} cannot be read: {error.strerror}.") from error


class Entry(NamedTuple):
    part: Part
    type: str  # Such as Q4_K.
    shape: tuple[int, ...]  # In torch's order, which is the reverse of the file's.
    start: int
    size: int


class Gguf(NamedTuple):
    name: str
    metadata: dict[str, Any]
    entries: dict[str, Entry]

    @classmethod
    def read(cls, parts: Iterable[Part]) -> Self:
        """Raise StartupError unless the parts are whole, and are all the parts of one model, in order."""
        first, *others = each = [_read_part(part) for part in parts]
        for number, own in enumerate(each):
            place = own.metadata.get("split.no", 0), own.metadata.get("split.count") or 1
            if place != (number, len(each)):
                raise StartupError(
                    f"{own.name} is part {place[0] + 1} of {place[1]} of a model, but is named as part {number + 1} of "
                    f"{len(each)}. Keep all the parts in one folder, with names that end as in -00001-of-00002.gguf."
                )
        entries = {key: entry for own in each for key, entry in own.entries.items()}
        if others and len(entries) != first.metadata.get("split.tensors.count"):
            raise StartupError(f"{first.name} and the parts after it are not of one model. Download them again.")
        return cls(first.name, first.metadata, entries)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", "(unnamed)"))

    def own(self, key: str) -> Any:
        """A key of its architecture, or else 0."""
        return self.metadata.get(f"{self.architecture}.{key}", 0)

    def floats(self, key: str) -> list[float]:
        entry = self.entries[key]
        if entry.type != "F32" or entry.size > _PIECE_BYTES:
            raise ValueError(f"{key} is not a short vector in F32")
        return list(struct.unpack(f"<{entry.size // 4}f", entry.part.read(entry.start, entry.size)))


def is_gguf_file(path: Path) -> bool:
    """Ollama keeps its files under their hashes, so the content counts as well as the name."""
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return path.suffix.lower() == ".gguf" and not os.path.isdir(path)
    return path.suffix.lower() == ".gguf" or Part.local(path).read(0, 4) == _MAGIC


def part_names(name: str) -> list[str]:
    """Of all the files of the model that has a file of this name."""
    if not ((split := _SPLIT.fullmatch(name)) and int(split[2])):
        return [name]
    return [f"{split[1]}-{number:05}-of-{split[2]}.gguf" for number in range(1, int(split[2]) + 1)]


def link_name(number: int) -> str:
    """What a part is called in the folder that stands for a GGUF model."""
    return f"{_LINK}{number:05}"


def linked_files(folder: Path) -> Sequence[Path]:
    """The files that such a folder links to. Any other folder has none."""
    return [link.readlink() if link.is_symlink() else link for link in sorted(folder.glob(f"{_LINK}*"))]


class _Cursor:
    def __init__(self, part: Part) -> None:
        self._part = part
        self._data = bytearray()
        self._values = 0
        self.at = 0

    def take(self, size: int) -> bytearray:
        start, self.at = self.at, self.at + size
        if self.at > (held := len(self._data)):
            self.expect(0)
            wanted = min(max(self.at, held + _PIECE_BYTES), self._part.size)
            self._data += self._part.read(held, wanted - held)
            if len(self._data) != wanted:
                raise ValueError("its size changed while it was read")
        return self._data[start : self.at]

    def expect(self, size: int) -> None:
        if self.at + size > self._part.size:
            raise ValueError("it ends within its header")
        if self.at + size > _MOST_HEADER_BYTES:
            raise ValueError(f"its header is over the limit of {_MOST_HEADER_BYTES >> 20} MiB")

    def whole(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self) -> int:
        self.expect(count := self.whole(8))
        return count

    def text(self) -> str:
        return self.take(self.whole(8)).decode(errors="replace")

    def numbers(self, kind: int, count: int) -> list[Any]:
        if kind not in _NUMBERS:
            raise ValueError(f"it has a value of the unknown kind {kind}")
        data = self.take(count * struct.calcsize(_NUMBERS[kind]))
        return list(struct.unpack(f"<{count}{_NUMBERS[kind]}", data))

    def value(self) -> Any:
        if (kind := self.whole(4)) != _ARRAY:
            return self.text() if kind == _STRING else self.numbers(kind, 1)[0]
        kind, count = self.whole(4), self.count()
        self._values += count
        if self._values > _MOST_VALUES:
            raise ValueError(f"its header is over the limit of {_MOST_VALUES:,} values")
        return [self.text() for _ in range(count)] if kind == _STRING else self.numbers(kind, count)


def _read_part(part: Part) -> Gguf:
    cursor = _Cursor(part)
    try:
        if cursor.take(4) != _MAGIC:
            raise ValueError("it does not start as a GGUF file does")
        if (version := cursor.whole(4)) not in (2, 3):
            kind = f"of GGUF version {version}" if version < 1 << 24 else "big-endian"
            raise StartupError(f"{part.path} is {kind}. Use a little-endian file of version 2 or 3.")
        tensor_count, key_count = cursor.count(), cursor.count()
        if max(tensor_count, key_count) > _MOST_NAMES:
            raise ValueError(f"its header is over the limit of {_MOST_NAMES:,} tensors or keys")
        metadata = {cursor.text(): cursor.value() for _ in range(key_count)}
        listed = {cursor.text(): _read_entry(cursor, part) for _ in range(tensor_count)}
        if not all(type(value) is int for key, value in metadata.items() if key.startswith("split.")):
            raise ValueError("its place among the parts is not a number")
        if type(alignment := metadata.get("general.alignment", 32)) is not int or alignment < 1:
            raise ValueError("general.alignment is not a positive whole number")
        first = cursor.at + -cursor.at % alignment
        # Ollama writes an empty tensor for what a model lacks.
        entries = {key: each._replace(start=first + each.start) for key, each in listed.items() if all(each.shape)}
        _check_places(entries, first, alignment)
        if (end := max((entry.start + entry.size for entry in entries.values()), default=0)) > part.size:
            raise ValueError(f"it has {part.size:,} of its {end:,} bytes")
    except (ValueError, struct.error) as error:
        raise StartupError(f"{part.path} is truncated or damaged: {error}. {_AGAIN}") from error
    return Gguf(str(part.path), metadata, entries)


def _check_places(entries: dict[str, Entry], start: int, alignment: int) -> None:
    """There is no checksum, but a damaged offset or type leaves a gap or an overlap."""
    for key, entry in sorted(entries.items(), key=lambda item: item[1].start):
        if entry.start != start:
            raise ValueError(f"the tensor {key:.100} does not start where the one before it ends")
        if not entry.size:  # Of an unknown type, which is refused by name.
            return
        start += entry.size + -entry.size % alignment


def _read_entry(cursor: _Cursor, part: Part) -> Entry:
    from gguf import GGML_QUANT_SIZES  # Late, since most starts do not need it.

    if not 1 <= (axes := cursor.whole(4)) <= 4:
        raise ValueError(f"a tensor has {axes} axes")
    shape, number, start = tuple(cursor.whole(8) for _ in range(axes))[::-1], cursor.whole(4), cursor.whole(8)
    for kind, (block, block_bytes) in GGML_QUANT_SIZES.items():
        if kind == number:
            if shape[-1] % block:
                raise ValueError(f"a tensor of the shape {list(shape)} is not made of {kind.name} blocks")
            return Entry(part, kind.name, shape, start, math.prod(shape) // block * block_bytes)
    return Entry(part, f"number {number}", shape, start, 0)
