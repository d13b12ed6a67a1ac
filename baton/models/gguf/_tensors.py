"""Names a GGUF file's tensors as transformers does, and says how they lie in it."""

import re
from dataclasses import replace
from itertools import pairwise

from baton.core import StartupError
from baton.models._decoder import Decoder, Names
from baton.models._header import FLOATS, StoredTensor
from baton.models._tensors import stored_shapes
from baton.models.gguf._file import Gguf
from baton.models.gguf._orders import betas_and_alphas, in_usual_order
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
_OUTER = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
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
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    # Gemma 4's.
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_PHI = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
_GEMMA = {"ffn_norm": "pre_feedforward_layernorm"}
_OTHERWISE = {"gemma2": _GEMMA, "gemma3": _GEMMA, "gemma4": _GEMMA, "phi3": _PHI}
# Newer files hold these two as one. The key has the rows of the second.
_JOINED = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight", "ssm.inner_size"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight", "ssm.time_step_rank"),
}
_IN_BLOCK = re.compile(r"blk\.(\d{1,9})\.(.*)")
_IN_CONFIG = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
_MOST_EXPERTS = 4096


def as_in_gguf(model: Decoder) -> Decoder:
    """All families' experts lie alike in GGUF, and norms have their 1 added already."""
    usual = Names()
    names = model.names._replace(
        router=usual.router, expert_gate_up=usual.expert_gate_up, expert_down=usual.expert_down
    )
    return replace(model, names=names, norm_offset=0.0)


def tensors_of(model: Gguf) -> dict[str, StoredTensor]:
    """Each expert of a stack is a tensor. One that has no name in transformers keeps its own."""
    in_layer, tensors = _IN_LAYER | _OTHERWISE.get(model.architecture, {}), {}
    for key, (part, kind, shape, start, size) in model.entries.items():
        scheme = Scheme("gguf", _FORMS[kind]) if kind in _FORMS else None
        tensor = StoredTensor(part.path, key, kind, shape, start, size, scheme)
        if not (found := _IN_BLOCK.fullmatch(key)):
            named = [] if key in _IN_CONFIG else [(_renamed(key, _OUTER) or key, tensor)]
        elif _is_unused(model, int(found[1]), found[2]):
            named = []
        else:
            own = ((_renamed(name, in_layer), each) for name, each in _parts(model, found[2], tensor))
            named = [(f"model.layers.{found[1]}.{name}" if name else key, each) for name, each in own]
        for name, each in named:
            tensors[key if name in tensors else name] = each
    return tensors


def _renamed(key: str, names: dict[str, str]) -> str | None:
    """A stack's key has its expert's number after a slash."""
    key, _, expert = key.partition("/")
    module, dot, suffix = key.partition(".")
    name = names.get(key) or (names[module] + dot + suffix if module in names else None)
    return name and name.replace("{expert}", expert)


def _is_unused(model: Gguf, layer: int, key: str) -> bool:
    """The blocks for multi-token prediction, and the projections of layers that read an earlier layer's KV."""
    from_end = model.own("block_count") - layer
    if 0 < from_end <= model.own("nextn_predict_layers"):
        return True
    return 0 < from_end <= model.own("attention.shared_kv_layers") and key.startswith(("attn_k", "attn_v"))


def _parts(model: Gguf, key: str, tensor: StoredTensor) -> list[tuple[str, StoredTensor]]:
    """The tensors that one of a block's stands for."""
    count, *others = tensor.shape
    if key == "ssm_ba.weight":
        return list(zip(("ssm_beta.weight", "ssm_alpha.weight"), betas_and_alphas(model, tensor), strict=True))
    if key in _JOINED:
        (first, second, last_rows), width = _JOINED[key], tensor.size // count
        edges = 0, max(0, count - model.own(last_rows)), count
        halves = (
            tensor._replace(
                shape=(stop - start, *others), start=tensor.start + start * width, size=(stop - start) * width
            )
            for start, stop in pairwise(edges)
        )
        return [(name, in_usual_order(model, name, half)) for name, half in zip((first, second), halves, strict=True)]
    if not re.fullmatch(r"ffn_\w+_exps\.(weight|bias)", key) or not others or count > _MOST_EXPERTS:
        return [(key, in_usual_order(model, key, tensor))]
    keys = [key.replace("gate_up", half) for half in ("gate", "up")] if "gate_up" in key else [key]
    each = tensor._replace(shape=(others[0] // len(keys), *others[1:]), size=tensor.size // count // len(keys))
    names = (f"{name}/{expert}" for expert in range(count) for name in keys)
    return [(name, each._replace(start=each.start + place * each.size)) for place, name in enumerate(names)]


def check_tensors(model: Gguf, described: Decoder) -> None:
    """Raise StartupError unless the file holds what its metadata describes, and no more, in known types."""
    tensors, shapes = tensors_of(model), stored_shapes(described)
    for name, tensor in tensors.items():
        if name not in shapes:
            raise StartupError(
                f"{model.name} holds the tensor {tensor.key}, which is no part of the {model.architecture} model that "
                "Baton would run. Without it, the tokens may be wrong. Use the model's safetensors release."
            )
        if tensor.dtype not in (_TYPES if len(tensor.shape) == 2 else FLOATS):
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
