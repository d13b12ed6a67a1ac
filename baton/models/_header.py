"""Where each tensor lies in a safetensors file."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from baton.core import StartupError

if TYPE_CHECKING:
    from baton.models.quantisation import Scheme

AGAIN = "Download the model again."
FLOATS = ("F32", "BF16", "F16")

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


class StoredTensor(NamedTuple):
    """Of a quantised matrix, `shape` is that of its values, and the rest is of its codes."""

    path: Path
    key: str  # Its name in that file.
    dtype: str
    shape: tuple[int, ...]
    start: int
    size: int
    scheme: "Scheme | None" = None
    codes_shape: tuple[int, ...] = ()
    scales: "StoredTensor | None" = None
    zeros: "StoredTensor | None" = None
    groups: "StoredTensor | None" = None  # Of each input, where a group's inputs need not be neighbours.
    row_order: tuple[int, ...] = ()  # Where each row lies in a GGUF file, if not in turn.
    column_order: tuple[int, ...] = ()

    def read_bytes(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.size)


def read_header(path: Path) -> dict[str, StoredTensor]:
    try:
        with path.open("rb") as file:
            if (length := int.from_bytes(file.read(8), "little")) > _MAX_HEADER_BYTES:
                raise ValueError("it does not start as a safetensors file does")
            header = json.loads(file.read(length))
        tensors = {}
        for name in header.keys() - {"__metadata__"}:
            entry = header[name]
            start, end = (8 + length + int(offset) for offset in entry["data_offsets"])
            tensors[name] = StoredTensor(path, name, str(entry["dtype"]), tuple(entry["shape"]), start, end - start)
        size = path.stat().st_size
        if not all(0 <= tensor.start <= tensor.start + tensor.size <= size for tensor in tensors.values()):
            raise ValueError("its header names bytes that it does not have")
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        raise StartupError(f"{path} is missing, truncated or damaged: {error}. {AGAIN}") from error
    return tensors
