"""Writes tiny GGUF files of each architecture, with the gguf package.

Their metadata is what llama.cpp's converter wrote for the same checkpoints, and `convert.py` records it. With LLAMA_CPP
set to llama.cpp's source, a test checks that this file still writes what the converter does.
"""

import functools
import json
import re
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

from tests.checkpoints import tiny_checkpoint
from tests.families import FAMILIES, RECURRENT_FAMILIES
from tests.tokenizer import PLAIN_TEMPLATE, VOCAB_SIZE, byte_tokenizer

RECORDED = Path(__file__).with_name("recorded.json")

_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_YARN = {"rope_type": "yarn", "rope_theta": 5e3, "factor": 128.0, "original_max_position_embeddings": 16}
_GEMMA = {"query_pre_attn_scalar": 16}
_HYBRID = {"linear_value_head_dim": 32, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
# As `FAMILIES`, less what GGUF has no key for.
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True},
    "llama3": {"rope_parameters": _LLAMA3 | {"rope_type": "llama3", "rope_theta": 500.0}},
    "mixtral": FAMILIES["mixtral"],
    "mistral3": FAMILIES["ministral3"]
    | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 0.6}},
    "qwen2": {"family": "qwen2", "rope_parameters": _YARN},
    "qwen3": {"family": "qwen3", "head_dim": 32},
    "qwen3moe": FAMILIES["qwen3-moe"] | {"moe_intermediate_size": 32},
    "gemma2": FAMILIES["gemma2"] | _GEMMA,
    "gemma3": FAMILIES["gemma3"] | _GEMMA | {"num_hidden_layers": 6, "layer_types": None},
    "gemma4": FAMILIES["gemma4-shared-kv"]
    | {"attention_bias": False, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCAB_SIZE},
    "gemma4-moe": FAMILIES["gemma4-moe-vision"] | {"within": None, "moe_intermediate_size": 32},
    "qwen35": RECURRENT_FAMILIES["qwen3.5"] | {"linear_value_head_dim": 32, "attention_bias": False},
    "qwen35moe": RECURRENT_FAMILIES["qwen3.5-moe-vision"] | _HYBRID | {"within": None},
    "qwen3next": RECURRENT_FAMILIES["qwen3-next"] | _HYBRID | {"norm_topk_prob": True, "mlp_only_layers": []},
    "phi3": FAMILIES["phi3"],
    "phi4-mini": FAMILIES["phi4-mini"],
    "granite": FAMILIES["granite"],
    "granitemoe": FAMILIES["granite-moe"],
    "olmo2": FAMILIES["olmo2"],
    "smollm3": FAMILIES["smollm3"],
    "gpt-oss": FAMILIES["gpt-oss"] | {"swiglu_limit": 7.0},
}
_SIZES = {"vocab_size": VOCAB_SIZE, "intermediate_size": 96}
_INTERLEAVING = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
_RESPELT = {
    r"(sinks|layer_scalar|\d\.experts\.\w+_proj)$": r"\1.weight",
    r"dt_bias": "dt_proj.bias",
    r"router\.scale": "router.proj.scale",
    r"router\.per_expert_scale": "experts.down_proj.scale",
}
_MIXTRAL = {"w1": "gate", "w2": "down", "w3": "up"}


def source_checkpoint(tmp_path_factory, name):
    """The folder of one of `ARCHITECTURES`. It is written once in a process, so do not change it."""
    return written(tmp_path_factory.getbasetemp() / f"gguf-source-{name}", name)


@functools.cache
def written(folder, name):
    return tiny_checkpoint(folder, **ARCHITECTURES[name] | _SIZES)


def tokenizer_keys():
    vocabulary = byte_tokenizer().get_vocab()
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": sorted(vocabulary, key=vocabulary.get), "merges": ["E N"]}
    keys |= {"token_type": [3] * 3 + [1] * (VOCAB_SIZE - 3), "bos_token_id": 1, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {"tokenizer.chat_template": PLAIN_TEMPLATE}


def contents(folder, name):
    """The metadata and the tensors that stand for the checkpoint in `folder`."""
    recorded = json.loads(RECORDED.read_text())[name]
    metadata, architecture = recorded["metadata"], recorded["metadata"]["general.architecture"]
    number = next(number for number, each in gguf.MODEL_ARCH_NAMES.items() if each == architecture)
    names = gguf.get_tensor_name_map(number, metadata[f"{architecture}.block_count"])
    tensors = {key: torch.tensor(values) for key, values in recorded["tensors"].items()}
    stored = _with_stacked_experts(load_file(folder / "model.safetensors"))
    if f"{architecture}.ssm.group_count" in metadata:
        stored = dict(pair for key, tensor in stored.items() for pair in _of_hybrid(metadata, key, tensor))
    for key, tensor in stored.items():
        if architecture in _INTERLEAVING and (side := re.search(r"([qk])_proj", key)):
            heads = metadata[f"{architecture}.attention.head_count{'_kv' * (side[1] == 'k')}"]
            tensor = tensor.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
        if architecture in ("gemma2", "gemma3") and key.endswith("norm.weight"):
            tensor = tensor + 1
        for pattern, replacement in _RESPELT.items():
            key = re.sub(pattern, replacement, key)
        tensors[names.get_name(key, try_suffixes=(".weight", ".bias", ".scale"))] = tensor
    for key in [key for key in tensors if name == "qwen35" and key.endswith(("attn_qkv.weight", "ssm_beta.weight"))]:
        second, both = ("attn_gate", "attn_qkv_gate") if "qkv" in key else ("ssm_alpha", "ssm_beta_alpha")
        layer = key.rsplit(".", 2)[0]
        tensors[f"{layer}.{both}.weight"] = torch.cat([tensors.pop(key), tensors.pop(f"{layer}.{second}.weight")])
    return metadata | tokenizer_keys(), {key: tensor.contiguous().numpy() for key, tensor in tensors.items()}


def _of_hybrid(metadata, key, tensor):
    architecture = metadata["general.architecture"]
    sizes = ("group_count", "time_step_rank", "inner_size", "state_size")
    keys, heads, width, key_dim = (metadata[f"{architecture}.ssm.{name}"] for name in sizes)
    tensor = -tensor.exp() if "A_log" in key else tensor.squeeze() if "conv1d" in key else tensor
    if key.endswith("norm.weight"):
        return [(key, tensor if "linear_attn" in key else tensor + 1)]
    if "qkvz" in key:
        parts = tensor.unflatten(0, (keys, -1)).split([key_dim] * 2 + [width // keys] * 2, dim=1)
        *qkv, z = (part.flatten(0, 1) for part in parts)
        return [(key.replace("qkvz", "qkv"), torch.cat(qkv)), (key.replace("qkvz", "z"), z)]
    if "linear_attn" not in key or architecture == "qwen3next":
        return [(key, tensor)]
    rows = tensor.T if "out_proj" in key else tensor
    first = max(0, len(rows) - width)
    tiled = rows[first:].unflatten(0, (keys, heads // keys, -1)).transpose(0, 1).flatten(0, 2)
    rows = torch.cat([rows[:first], tiled])
    return [(key, rows.T if "out_proj" in key else rows)]


def _with_stacked_experts(tensors):
    result, stacks = {}, {}
    for key, tensor in tensors.items():
        layer, part = ".".join(key.split(".")[:3]), "bias" if key.endswith("bias") else "weight"
        if found := re.search(r"experts\.(\d+)\.(w\d|gate|up|down)", key):
            stack = f"{layer}.mlp.experts.{_MIXTRAL.get(found[2], found[2])}_proj.weight"
            stacks.setdefault(stack, {})[int(found[1])] = tensor
            continue
        if "mlp.experts." in key and part == "weight":  # gpt-oss's.
            tensor = tensor.mT
        if "input_linear" in key or "mlp.experts.gate_up" in key:
            parts = tensor.chunk(2, dim=1) if "input_linear" in key else (tensor[:, ::2], tensor[:, 1::2])
            result[f"{layer}.mlp.experts.gate_proj.{part}"], result[f"{layer}.mlp.experts.up_proj.{part}"] = parts
        else:
            is_down = "output_linear" in key or "mlp.experts.down" in key
            result[f"{layer}.mlp.experts.down_proj.{part}" if is_down else key] = tensor
    return result | {key: torch.stack([each[at] for at in sorted(each)]) for key, each in stacks.items()}


def write_gguf(path, metadata, tensors, types=lambda key: "F32", *, parts=1):
    """Return the first file. `types` gives each matrix's type. A tensor of bytes is in blocks of that type already."""
    per_part = -(-len(tensors) // parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], split_max_tensors=per_part)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, tensor in tensors.items():
        kind = gguf.GGMLQuantizationType[types(key) if is_matrix(key) else "F32"]
        writer.add_tensor(key, tensor if tensor.dtype == np.uint8 else gguf.quantize(tensor, kind), raw_dtype=kind)
    first = writer.format_shard_names(Path(path))[0]
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return first


def is_matrix(key):
    """Of those that llama.cpp quantises."""
    return key.endswith(".weight") and not re.search("norm|rope|sinks|gate_inp|conv1d|scale", key)
