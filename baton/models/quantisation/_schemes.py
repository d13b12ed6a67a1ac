"""Joins the tensors that stand for one quantised matrix. Those that are present decide, not a list in the config."""

import re
import struct
from collections import defaultdict

from baton.core import StartupError
from baton.models._header import AGAIN, FLOATS, StoredTensor
from baton.models.quantisation._forms import Form, Scheme
from baton.models.quantisation._methods import Quantisation

_PARTS = {
    "codes": ("weight", "qweight", "weight_packed", "blocks"),
    "scales": ("scales", "weight_scale", "weight_scale_inv"),
    "zeros": ("qzeros", "weight_zero_point"),
    "groups": ("g_idx", "weight_g_idx"),
    "shape": ("weight_shape",),
    # Baton keeps activations in 16 bits or more.
    "unused": ("input_scale", "input_zero_point", "activation_scale", "output_scale", "output_zero_point"),
}
_PART_OF = {suffix: part for part, suffixes in _PARTS.items() for suffix in suffixes}
_OF_MODULE = re.compile(rf"(.*)\.({'|'.join(_PART_OF)})")
_OF_STACK = re.compile(r"(.*_proj)_(blocks|scales)")
_OF_OTHER_STACK = re.compile(r".*\.experts\.\w+_proj_(packed|scale|scale_inv)")
_EXPONENTS = ("U8", "F8_E8M0")

_Parts = dict[str, StoredTensor]


def weight_name(key: str) -> str:
    """The name that this tensor's matrix would have if it were not quantised."""
    return _split(key)[0]


def assemble(stored: dict[str, StoredTensor], quantisation: Quantisation) -> dict[str, StoredTensor]:
    """Raise StartupError for tensors that do not make up a matrix in a format that Baton decodes."""
    matrices: dict[str, _Parts] = defaultdict(dict)
    for key, tensor in stored.items():
        name, part = _split(key)
        if matrices[name].setdefault(part, tensor) is not tensor and part != "unused":
            raise StartupError(f"The checkpoint holds both {key} and {matrices[name][part].key}. {AGAIN}")
    whole = {}
    for name, parts in matrices.items():
        parts.pop("unused", None)
        try:
            if parts.keys() == {"codes"} and parts["codes"].key == name:
                whole[name] = parts["codes"]
            elif parts:
                whole[name] = _joined(parts, quantisation)
        except (ValueError, ArithmeticError, struct.error) as error:
            found = ", ".join(f"{each.key} ({each.dtype} {list(each.shape)})" for each in parts.values())
            raise StartupError(f"{found} cannot be read as {quantisation.method}: {error}. {AGAIN}") from error
    return whole


def _split(key: str) -> tuple[str, str]:
    if found := _OF_MODULE.fullmatch(key):
        return f"{found[1]}.weight", _PART_OF[found[2]]
    if _OF_OTHER_STACK.fullmatch(key):
        raise StartupError(
            f"Quantised experts that are stacked in one tensor, as for {key}, are not supported, except in MXFP4. "
            "Use a release that stores each expert apart, or the unquantised one with --quantization int8 or int4."
        )
    return (found[1], _PART_OF[found[2]]) if (found := _OF_STACK.fullmatch(key)) else (key, "codes")


def _joined(parts: _Parts, quantisation: Quantisation) -> StoredTensor:
    codes, scales = _need(parts, "codes"), _need(parts, "scales", *FLOATS, *_EXPONENTS)
    if codes.key.endswith("qweight"):
        reader = _awq_or_gptq
    else:
        reader = _mxfp4 if codes.dtype == "U8" else _packed if codes.dtype == "I32" else _bytes
    shape, scheme = reader(parts, quantisation)
    if "groups" in parts:
        _expect(_need(parts, "groups", "I32", "I64"), shape[-1])
    zeros, groups = parts.get("zeros"), parts.get("groups")
    return codes._replace(
        shape=shape, scheme=scheme, codes_shape=codes.shape, scales=scales, zeros=zeros, groups=groups
    )


def _awq_or_gptq(parts: _Parts, quantisation: Quantisation) -> tuple[tuple[int, ...], Scheme]:
    if quantisation.method not in ("awq", "gptq", "gptq_v2"):
        raise ValueError("only AWQ and GPTQ have a qweight")
    codes, zeros, is_awq = _need(parts, "codes", "I32"), _need(parts, "zeros", "I32"), quantisation.method == "awq"
    (groups, outputs), (rows, _), (_, words) = parts["scales"].shape, codes.shape, zeros.shape
    if (bits := words * 32 // outputs) not in ((4,) if is_awq else (4, 8)):
        raise ValueError(f"its codes have {bits} bits")
    inputs = rows if is_awq else rows * 32 // bits
    _expect(zeros, groups, outputs * bits / 32)
    _expect(codes, rows, words if is_awq else outputs)
    form = Form("int", bits, _block(inputs, groups, quantisation), has_offsets=True)
    return (outputs, inputs), Scheme(quantisation.method, form)


def _packed(parts: _Parts, quantisation: Quantisation) -> tuple[tuple[int, ...], Scheme]:
    codes, sides = parts["codes"], _need(parts, "shape", "I32", "I64")
    outputs, inputs = struct.unpack("<2q" if sides.dtype == "I64" else "<2i", sides.read_bytes())
    if not (bits := next((bits for bits in (4, 8) if codes.shape == (outputs, -(-inputs * bits // 32))), 0)):
        raise ValueError(f"they are not {outputs} by {inputs} codes of 4 or 8 bits")
    block_rows, group = _blocks((outputs, inputs), parts["scales"], quantisation)
    if "zeros" in parts:
        _expect(_need(parts, "zeros", "I32"), -(-outputs * bits // 32), -(-inputs // (group or inputs)))
    return (outputs, inputs), Scheme("packed", Form("int", bits, group, "zeros" in parts), block_rows)


def _bytes(parts: _Parts, quantisation: Quantisation) -> tuple[tuple[int, ...], Scheme]:
    codes = _need(parts, "codes", "I8", "F8_E4M3")
    block_rows, group = _blocks(codes.shape, parts["scales"], quantisation)
    if "zeros" in parts:
        _expect(parts["zeros"], *parts["scales"].shape)
    form = Form("int" if codes.dtype == "I8" else "fp8", 8, group, "zeros" in parts)
    return codes.shape, Scheme("bytes", form, block_rows)


def _mxfp4(parts: _Parts, quantisation: Quantisation) -> tuple[tuple[int, ...], Scheme]:
    """Each 32 inputs are 16 bytes, and have one scale. gpt-oss stacks its experts, and names their transposes."""
    *stack, outputs, groups = _need(parts, "scales", *_EXPONENTS).shape
    if extra := parts.keys() - {"codes", "scales", "shape"}:
        raise ValueError(f"MXFP4 has no {min(extra)}")
    transposed = parts["codes"].key.endswith("_blocks")
    _expect(parts["codes"], *stack, outputs, *((groups, 16) if transposed else (groups * 16,)))
    sides = (32 * groups, outputs) if transposed else (outputs, 32 * groups)
    return (*stack, *sides), Scheme("mxfp4", Form("fp4", 4, 32), transposed=transposed)


def _blocks(shape: tuple[int, ...], scales: StoredTensor, quantisation: Quantisation) -> tuple[int, int]:
    """The outputs and the inputs that share a scale."""
    *stack, outputs, inputs = shape
    rows, columns = (*scales.shape[len(stack) :], 1, 1)[:2]
    if len(scales.shape) > len(shape) or scales.shape[: len(stack)] != tuple(stack):
        raise ValueError("its scales are of another shape")
    return _block(outputs, rows, quantisation) or outputs, _block(inputs, columns, quantisation)


def _block(total: int, count: int, quantisation: Quantisation) -> int:
    """The size of `count` blocks, or 0 for one. The last may be short, so only the config can tell."""
    if count in (1, total):
        return int(count > 1)
    sizes = [size for size in quantisation.blocks if -(-total // size) == count]
    if len(sizes) != 1:
        raise ValueError(f"config.json names no one size that cuts {total} into {count} groups")
    return sizes[0]


def _need(parts: _Parts, part: str, *dtypes: str) -> StoredTensor:
    if part not in parts:
        raise ValueError(f"the tensor of its {part} is missing")
    if dtypes and parts[part].dtype not in dtypes:
        raise ValueError(f"{parts[part].dtype} is not supported for its {part}")
    return parts[part]


def _expect(tensor: StoredTensor, *shape: float) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{tensor.key} should have the shape [{', '.join(f'{side:.10g}' for side in shape)}]")
