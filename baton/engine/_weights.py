"""Where the model's tensors come from: safetensors or GGUF files, or a seed."""

import ctypes
import logging
import zlib
from functools import partial
from pathlib import Path
from typing import Protocol, cast

import torch
from torch import Tensor

from baton.core import StartupError
from baton.engine.backends import Matrix
from baton.engine.quantised import Coded, from_gguf, from_safetensors, gguf_floats, quantised_matrix, rounded
from baton.models import EMBEDDING, HEAD, ModelSpec, StoredTensor, Weight, stored_tensors, unused_tensors, weight_files
from baton.models.gguf import linked_files
from baton.models.quantisation import Form

_log = logging.getLogger(__name__)

# The copies that are made of each tensor leave holes in the heap, which would stay resident. Only glibc has this.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)

_DTYPES = {
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.uint8,  # Exponents, which other files store as U8.
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}

_Part = tuple[int | slice, ...]


class Source(Protocol):
    def read(self, name: str, *shape: int, part: _Part = ()) -> Tensor:
        """A part of the tensor of that name and shape, in the dtype that it is stored in. Copy it to keep it."""

    def coded(self, name: str) -> Coded | None:
        """The tensor of that name, if it is stored quantised. Then `read` gives its values in float32."""


def open_matrix(
    source: Source, weight: Weight, dtype: torch.dtype, rounding: Form | None, plain: bool = False
) -> Matrix:
    """What is stored unquantised is held by `dtype`, or takes the form of `rounding`. A `plain` one has no codes."""
    (outputs, inputs), names = weight.shape, tuple(dict.fromkeys(piece.name for piece in weight.pieces))
    found = [source.coded(piece.name) for piece in weight.pieces]
    if rounding and not plain and not any(found):
        reads = (partial(_read_rows, source, name, shape, weight.transposed) for name, shape, _ in weight.pieces)
        found = [rounded(read, rounding, transposed=weight.transposed) for read in reads]
    if not plain and all(found) and (quantised := quantised_matrix(weight, cast(list[Coded], found))):
        return Matrix(names, (outputs, inputs), torch.float32, partial(quantised.values, inputs), quantised)
    if any(found) and not plain:
        _log.warning("%s are quantised too differently to be fused, so they are widened.", " and ".join(names))
    dtype = torch.float32 if any(found) else dtype
    return Matrix(names, (outputs, inputs), dtype, partial(read_weight, source, weight))


def _read_rows(
    source: Source, name: str, shape: tuple[int, ...], transposed: bool, stack: tuple[int, ...], rows: slice
) -> Tensor:
    if transposed:
        return source.read(name, *shape, part=(*stack, slice(None), rows)).T
    return source.read(name, *shape, part=(*stack, rows))


def read_weight(source: Source, weight: Weight) -> Tensor:
    pieces = [source.read(name, *shape, part=part) for name, shape, part in weight.pieces]
    pieces = [piece.T for piece in pieces] if weight.transposed else pieces
    whole = torch.cat(pieces) if len(pieces) > 1 else pieces[0].contiguous()
    return whole[list(weight.order)] if weight.order else whole


class Checkpoint:
    """`as_stored` checks its tensors' names, shapes and dtypes."""

    def __init__(self, folder: Path) -> None:
        if (single := folder / "model.safetensors") in weight_files(folder) and not single.exists():
            raise StartupError(
                f"{folder} has neither {single.name} nor an index of shards. "
                "Use a checkpoint in safetensors, or --load-format dummy for random weights."
            )
        self._tensors = stored_tensors(folder, ModelSpec.read(folder).quantisation)
        self._is_gguf = bool(linked_files(folder))

    def read(self, name: str, *shape: int, part: _Part = ()) -> Tensor:
        if not (coded := self.coded(name)):
            if self._is_gguf:
                return gguf_floats(self._find(name), cast(tuple[slice, ...], part))
            return _mapped(self._find(name))[part]  # Still a view of the file, of which only the pages used get read.
        stack, sides = cast(tuple[int, ...], part[: len(shape) - 2]), part[len(shape) - 2 :]
        values = coded.read(stack, slice(None)).values(coded.scheme.form, coded.groups)
        return (values.T if coded.scheme.transposed else values)[sides]

    def coded(self, name: str) -> Coded | None:
        if not (scheme := (stored := self._find(name)).scheme):
            return None
        return from_gguf(stored, scheme) if self._is_gguf else from_safetensors(stored, scheme, _mapped)

    def _find(self, name: str) -> StoredTensor:
        """A tied table may be stored under either name."""
        return self._tensors[HEAD if name == EMBEDDING and name not in self._tensors else name]

    def warn_of_unused(self, spec: ModelSpec) -> None:
        """transformers passes over these too, as when a config drops layers on purpose."""
        if unused := unused_tensors(spec, self._tensors):
            _log.warning(
                "The model that config.json describes does not use %d of the stored tensors, such as %s. "
                "If it should, its tokens will be wrong: correct config.json.",
                len(unused),
                min(unused),
            )


class DummyWeights:
    """Random weights that depend only on the seed and the config, so that every node makes the same ones."""

    def __init__(self, spec: ModelSpec, seed: int) -> None:
        self._dtype = torch.bfloat16 if spec.checkpoint_dtype == "bfloat16" else torch.float32
        self._seed = seed
        self._last = "", torch.empty(0)  # A matrix may take a piece of one tensor for each of its heads.

    def read(self, name: str, *shape: int, part: _Part = ()) -> Tensor:
        if name.endswith("norm.weight"):
            return torch.ones(shape)[part]
        if part and isinstance(part[0], int):  # One expert of a stack, whose others need not be made.
            name, shape, part = f"{name} {part[0]}", shape[1:], part[1:]
        if (self._last[0], self._last[1].shape) != (name, shape):
            _malloc_trim(0)
            generator = torch.Generator().manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
            # Whole numbers, since torch's random floats differ with the processor.
            self._last = name, torch.randint(-127, 128, shape, dtype=torch.int8, generator=generator)
        return self._last[1][part].to(self._dtype).mul_(shape[-1] ** -0.5 / 64)  # About unit gain.

    def coded(self, name: str) -> None:
        return None


def _mapped(stored: StoredTensor) -> Tensor:
    """A mapping for each tensor: one kept open would hold every page read so far, a second copy of the model.

    safetensors would parse the header each time, which takes hours in all for a file with thousands of experts.
    """
    _malloc_trim(0)
    try:
        dtype, shape = _DTYPES[stored.dtype], stored.codes_shape or stored.shape
        data = torch.from_file(str(stored.path), size=stored.start + stored.size, dtype=torch.uint8)[stored.start :]
        return (data.clone() if stored.start % dtype.itemsize else data).view(dtype).view(shape)
    except (KeyError, RuntimeError) as error:
        fault = f"{stored.path} is missing, truncated or damaged at {stored.key}: {error}"
        raise StartupError(f"{fault}. Download the model again.") from error
