"""Names a GGUF file's tensors as transformers does, and says how they lie in it."""

import re
from dataclasses import replace

from baton.core import StartupError
from baton.models._decoder import Decoder, Names
from baton.models._header import FLOATS, StoredTensor
from baton.models._tensors import stored_shapes
from baton.models.gguf._file import Gguf
from baton.models.quantisation import Form, Scheme

# The form that holds each type's values exactly. The levels of IQ4 are uneven, so they take 8 bits.
_FORMS = {
    "Q8_0": Form("int", 8, 32),
    "Q6_K": Form("int", 6, 16),
    "Q5_K": Form("int", 5, 32, has_offsets=True),
    "Q5_1": Form("int", 5, 32, has_offsets=True),
    "Q5_0": Form("int", 5, 32),
    "Q4_K": Form("int", 4, 32, has_offsets=True),
    "Q4_1": Form("int", 4, 32, has_offsets=True),
    "Q4_0": Form("int", 4, 32),
    "Q3_K": Form("int", 4, 16),
    "Q2_K": Form("int", 4, 16, has_offsets=True),
    "IQ4_NL": Form("int", 8, 32),
    "IQ4_XS": Form("int", 8, 32),
    "MXFP4": Form("fp4", 4, 32),
}
_TYPES = (*FLOATS, *_FORMS)
_OUTER = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks": "self_attn.sinks",
    "attn_output": "self_attn.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{expert}.gate_proj",
    "ffn_up_exps": "mlp.experts.{expert}.up_proj",
    "ffn_down_exps": "mlp.experts.{expert}.down_proj",
}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_OTHERWISE = {"gemma2": _GEMMA, "gemma3": _GEMMA, "phi3": {"ffn_up": "mlp.gate_up_proj"}}
_INTERLEAVING = ("llama", "mistral3", "granite", "granitemoe", "smollm3")
_KEY = re.compile(r"(?:blk\.(\d{1,9})\.)?(\w+)(\.weight|\.bias)")
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_MOST_EXPERTS = 4096


def as_in_gguf(model: Decoder) -> Decoder:
    """All families' experts lie alike in GGUF, and Gemma's norms have their 1 added already."""
    usual = Names()
    names = model.names._replace(
        router=usual.router, expert_gate_up=usual.expert_gate_up, expert_down=usual.expert_down
    )
    return replace(model, names=names, norm_offset=0.0)


def tensors_of(model: Gguf) -> dict[str, StoredTensor]:
    """Each expert of a stack is a tensor. One that has no name in transformers keeps its own."""
    architecture, tensors = model.architecture, {}
    in_layer, heads = _IN_LAYER | _OTHERWISE.get(architecture, {}), {}
    if architecture in _INTERLEAVING:
        queries = model.metadata.get(f"{architecture}.attention.head_count", 0)
        heads = {"attn_q": queries, "attn_k": model.metadata.get(f"{architecture}.attention.head_count_kv", queries)}
    for key, (part, kind, shape, start, size) in model.entries.items():
        if key in _IN_CONFIG:
            continue
        layer, module, suffix = found.groups() if (found := _KEY.fullmatch(key)) else (None, "", "")
        scheme = Scheme("gguf", _FORMS[kind]) if kind in _FORMS else None
        tensor = StoredTensor(part.path, key, kind, shape, start, size, scheme, interleaved_heads=heads.get(module, 0))
        if layer and module in in_layer:
            name = f"model.layers.{layer}.{in_layer[module]}{suffix}".replace("sinks.weight", "sinks")
        else:
            name = _OUTER[module] + suffix if module in _OUTER and not layer else key
        if name in tensors:
            name = key
        if "{expert}" in in_layer.get(module, "") and shape[0] <= _MOST_EXPERTS:
            each = size // shape[0]
            for expert in range(shape[0]):
                own = tensor._replace(shape=shape[1:], start=start + expert * each, size=each)
                tensors[name.format(expert=expert)] = own
        else:
            tensors[name] = tensor
    return tensors


def check_tensors(model: Gguf, described: Decoder) -> None:
    """Raise StartupError unless the file holds what its metadata describes, and no more, in known types."""
    tensors, shapes = tensors_of(model), stored_shapes(described)
    for name, tensor in tensors.items():
        if name not in shapes:
            raise StartupError(
                f"{model.name} holds the tensor {tensor.key}, which is no part of the {model.architecture} model that "
                "Baton would run. Without it, the tokens may be wrong. Use the model's safetensors release."
            )
        if tensor.dtype not in (_TYPES if len(tensor.shape) > 1 else FLOATS):
            raise StartupError(
                f"The GGUF type {tensor.dtype} is not supported, and {model.name} has it in {tensor.key}. "
                f"Use a file such as Q4_K_M or Q8_0. Baton reads: {', '.join(_TYPES)}."
            )
        if tensor.shape != shapes[name]:
            raise StartupError(
                f"The tensor {tensor.key} of {model.name} has the shape {list(tensor.shape)}, but the file's metadata "
                f"implies {list(shapes[name])}. Download it again."
            )
    if missing := next((name for name in shapes if name not in tensors), None):
        raise StartupError(f"{model.name} lacks the tensor that transformers calls {missing}. Download it again.")
