"""The compiled CPU kernels. They take bare addresses, so every shape is checked here or in `Batch`."""

import torch
from torch import Tensor

from baton.core._model_spec import ModelSpec
from baton.engine import _kernels
from baton.engine._backend import Attention, HeadNorms, Linear
from baton.engine._batch import Batch, Span
from baton.engine._cache import PagedCache

# The queries of one attention task: enough to repay reading the keys, and few enough to stay in the L2 cache.
_TASK_QUERIES = 192


class PackedLinear:
    """float32 arithmetic on weights in float32 or bfloat16. Widening is exact, so bfloat16 only halves the reading.

    The outputs are cut into panels two vectors wide, and each panel is stored input by input, in the order that the
    kernel reads it. In bfloat16 the two vectors are interleaved, so that a shift and a mask widen them.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, variant: str, threads: int) -> None:
        self._call = (variant, threads)
        self._outputs, self._inputs = weight.shape
        self._bias = None if bias is None else bias.to(torch.float32, copy=True)
        self._bfloat16 = weight.dtype == torch.bfloat16
        self._lanes = lanes = _kernels.lanes(variant)
        panels = -(-self._outputs // (2 * lanes))
        self._columns = panels * 2 * lanes
        if self._columns != self._outputs:
            weight = torch.nn.functional.pad(weight, (0, 0, 0, self._columns - self._outputs))
        if self._bfloat16:
            packed = torch.empty(panels, self._inputs, lanes, 2, dtype=torch.bfloat16).permute(0, 3, 2, 1)
        else:
            packed = torch.empty(panels, self._inputs, 2, lanes, dtype=torch.float32).permute(0, 2, 3, 1)
        self._packed = packed.copy_(weight.view(packed.shape))  # Indexed as [panel, vector, lane, input].

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.shape[0]
        out = x.new_empty(rows, self._columns)
        operands = (out.data_ptr(), _address(x, rows, self._inputs), self._packed.data_ptr())
        _kernels.matmul(*self._call, *operands, self._bfloat16, rows, self._columns, self._inputs)
        if self._columns != self._outputs:
            out = out[:, : self._outputs].contiguous()
        return out if self._bias is None else out.add_(self._bias)

    def lookup(self, rows: Tensor) -> Tensor:
        vectors = rows // self._lanes
        return self._packed[vectors // 2, vectors % 2, rows % self._lanes].float().contiguous()


class OneDnnLinear:
    """oneDNN on prepacked weights, in their dtype, for processors that multiply bfloat16 in hardware."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._dtype = weight.dtype
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight)
        self._bias = None if bias is None else bias.to(weight.dtype, copy=True)
        self._outputs = weight.shape[0]

    def __call__(self, x: Tensor) -> Tensor:
        if not x.shape[0]:
            return x.new_empty(0, self._outputs)
        out: Tensor = torch.ops.mkldnn._linear_pointwise(x.to(self._dtype), self._packed, self._bias, "none", [], "")
        return out.float()


class NativeBackend:
    """With `matmul_dtype` bfloat16, the layers' projections go to oneDNN. All else is float32 arithmetic."""

    def __init__(
        self, spec: ModelSpec, cache: PagedCache, matmul_dtype: torch.dtype, variant: str, threads: int
    ) -> None:
        self._spec = spec
        self._cache = cache
        self._matmul_dtype = matmul_dtype
        self._call = (variant, threads)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if self._matmul_dtype == torch.bfloat16:
            return OneDnnLinear(weight.to(torch.bfloat16), bias)
        return PackedLinear(self._stored(weight), bias, *self._call)

    def table(self, weight: Tensor) -> PackedLinear:
        return PackedLinear(self._stored(weight), None, *self._call)

    def add_norm(self, stream: Tensor, delta: Tensor | None, weight: Tensor) -> Tensor:
        rows, width = stream.shape
        out = stream.new_empty(rows, width)
        operands = (_address(stream, rows, width), _address(delta, rows, width), _address(weight, width))
        _kernels.norm(*self._call, out.data_ptr(), *operands, rows, width, self._spec.norm_eps)
        return out

    def swiglu(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        out = gate_up.new_empty(rows, width)
        _kernels.swiglu(*self._call, out.data_ptr(), _address(gate_up, rows, 2 * width), rows, width)
        return out

    def attention(self, batch: Batch, cos: Tensor, sin: Tensor) -> Attention:
        spec, cache = self._spec, self._cache
        rows, dim = len(batch.tokens), spec.head_dim
        limit = max(2, _TASK_QUERIES * spec.kv_heads // spec.heads)
        spans = torch.tensor(
            [
                Span(span.row + done, min(limit, span.length - done), span.position + done, span.table)
                for span in batch.spans
                for done in range(0, span.length, limit)
            ]
        )
        sizes = (len(spans), spec.heads, spec.kv_heads, dim, cache.block_size, cache.block_size * cache.num_blocks)
        bfloat16 = cache.pages.dtype == torch.bfloat16

        def attend(layer: int, qkv: Tensor, norms: HeadNorms | None) -> Tensor:
            out = qkv.new_empty(rows, spec.heads * dim)
            _kernels.attention(
                *self._call,
                out.data_ptr(),
                _address(qkv, rows, (spec.heads + 2 * spec.kv_heads) * dim),
                cache.pages[layer].data_ptr(),
                _address(norms.query, dim) if norms else 0,
                _address(norms.key, dim) if norms else 0,
                _address(cos, rows, dim // 2),
                _address(sin, rows, dim // 2),
                spans.data_ptr(),
                batch.blocks.data_ptr(),
                *sizes,
                bfloat16,
                spec.norm_eps,
            )
            return out

        return attend

    def _stored(self, weight: Tensor) -> Tensor:
        return weight if weight.dtype == torch.bfloat16 else weight.to(self._cache.pages.dtype)


def _address(tensor: Tensor | None, *shape: int) -> int:
    if tensor is None:
        return 0
    if tensor.shape != shape or tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise ValueError(f"a kernel needs contiguous float32 of shape {shape}, not {tensor.dtype} of {tensor.shape}")
    return tensor.data_ptr()
