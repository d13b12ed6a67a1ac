"""Quantises a checkpoint with each format's own package, and keeps beside it the values that the package reads back."""

import json
import re
import shutil
from functools import partial
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

_PROJECTION = re.compile(r"model\.layers\..*(_proj|\.w\d)\.weight")


def compressed(kind, **arguments):
    arguments = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments, format=kind)
    compressor = BaseCompressor.get_value_from_registry(kind)

    def write(weight):
        rows, columns = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        block = weight.shape if arguments.strategy == "tensor" else (rows, columns)
        most, least = (sign * functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (1, -1))
        if arguments.strategy == "tensor":
            most, least = most[0], least[0]
        scale, zero = calculate_qparams(least, most, arguments)
        stored = compressor.compress({"weight": weight, "weight_scale": scale, "weight_zero_point": zero}, scheme)
        return stored, compressor.decompress(stored, scheme)["weight"]

    config = QuantizationConfig(config_groups={"group_0": scheme}, format=kind, quantization_status="compressed")
    return config.model_dump(mode="json"), write


def block_fp8():
    quantiser = SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(16, 32)))

    def write(weight):
        stored = Fp8Quantize(quantiser).convert({"a.weight": weight})
        values = Fp8Dequantize(quantiser)._dequantize_one(*stored.values(), torch.float32)
        return {key.removeprefix("a."): each for key, each in stored.items()}, values

    return json.loads(quantiser.quantization_config.to_json_string()), write


def _asymmetric(weight, bits, groups):
    """Codes of [inputs, outputs], and zeros and scales of [groups, outputs]. The first zero is 0."""
    parts = [weight.T[groups == group] for group in groups.unique()]
    scales = torch.stack([2 * part.abs().amax(0) for part in parts]).div((1 << bits) - 1).half()
    zeros = torch.randint(-2, 3, scales.shape, generator=torch.Generator().manual_seed(0)) + (1 << bits - 1)
    zeros[0, 0] = 0
    return (weight.T / scales[groups] + zeros[groups]).round().clamp(0, (1 << bits) - 1).long(), zeros, scales


def _words(codes, bits, places=None):
    codes = codes.unflatten(-1, (-1, 32 // bits))
    return (codes[..., places or slice(None)] << torch.arange(0, 32, bits)).sum(-1).int()


def awq():
    """AutoAWQ does not install beside this torch, so compressed-tensors reads these back."""
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    scheme = QuantizationScheme(
        targets=["Linear"], weights=QuantizationArgs(num_bits=4, group_size=32, symmetric=False)
    )

    def write(weight):
        codes, zeros, scales = _asymmetric(weight, 4, torch.arange(weight.shape[1]) // 32)
        words = partial(_words, bits=4, places=[0, 2, 4, 6, 1, 3, 5, 7])
        stored = {"qweight": words(codes), "qzeros": words(zeros), "scales": scales}
        converted = AutoAWQConverter.from_autoawq_config(config).process({f"a.{k}": v for k, v in stored.items()})
        converted = {key.removeprefix("a."): each for key, each in converted.items()}
        converted["weight_scale"] = converted["weight_scale"].float()
        return stored, BaseCompressor.get_value_from_registry("pack-quantized").decompress(converted, scheme)["weight"]

    return config, write


def gptq(bits, group_size, version="gptq", desc_act=False):
    """Nor does GPTQModel. `tests/engine/written` has what the two packages themselves wrote."""

    def write(weight):
        inputs = weight.shape[1]
        places = (
            torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if desc_act else torch.arange(inputs)
        )
        groups = places // (inputs if group_size < 0 else group_size)
        codes, zeros, scales = _asymmetric(weight, bits, groups)
        qzeros = _words(zeros, bits) - _words(torch.ones_like(zeros), bits) * (version == "gptq")
        stored = {"qweight": _words(codes.T, bits).T, "qzeros": qzeros, "scales": scales, "g_idx": groups.int()}
        return stored, ((codes - zeros[groups]) * scales[groups].float()).T

    config = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "checkpoint_format": version}
    return config | {"quant_method": "gptq"}, write


_MX = {"num_bits": 4, "type": "float", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
FORMATS = {
    "awq": awq,
    "gptq": partial(gptq, 4, 64),
    "gptq in act-order": partial(gptq, 4, 32, desc_act=True),
    "gptq 2, 8 bits, one group": partial(gptq, 8, -1, "gptq_v2"),
    "4 bits packed": partial(compressed, "pack-quantized", num_bits=4, group_size=32),
    "4 bits packed, asymmetric": partial(compressed, "pack-quantized", num_bits=4, group_size=16, symmetric=False),
    "8 bits packed": partial(compressed, "pack-quantized", num_bits=8, strategy="channel"),
    "int8": partial(compressed, "int-quantized", strategy="channel"),
    "int8, asymmetric": partial(compressed, "int-quantized", strategy="channel", symmetric=False),
    "fp8 by tensor": partial(compressed, "float-quantized", type="float", strategy="tensor"),
    "fp8 by row": partial(compressed, "float-quantized", type="float", strategy="channel"),
    "fp8 by ragged block": partial(
        compressed, "float-quantized", type="float", strategy="block", block_structure=[48, 48]
    ),
    "block fp8": block_fp8,
    "mxfp4": partial(compressed, "mxfp4-pack-quantized", **_MX),
}


def quantise(plain, packed, config, write, wanted=_PROJECTION.fullmatch):
    """Write `packed`, and put into `plain` the values that it stands for."""
    shutil.copytree(plain, packed)
    tensors, values = load_file(plain / "model.safetensors"), {}
    for name in list(filter(wanted, tensors)):
        stored, values[name] = write(tensors.pop(name).float())
        tensors |= {name.removesuffix("weight") + suffix: each.contiguous() for suffix, each in stored.items()}
    values = {name: each.float().contiguous() for name, each in values.items()}
    save_file(load_file(plain / "model.safetensors") | values, plain / "model.safetensors", {"format": "pt"})
    save_file(tensors, packed / "model.safetensors")
    stated = json.loads((plain / "config.json").read_text())
    (packed / "config.json").write_text(json.dumps(stated | {"quantization_config": config}))
    return packed
