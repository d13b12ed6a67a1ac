"""Tiny random checkpoints, and transformers in float32 as the reference for their tokens."""

import copy
import functools
import inspect
import warnings
from dataclasses import replace
from pathlib import Path

import torch
import transformers

from baton.models import ModelSpec

NEAR_TIE = 1e-4

# One (position, gap) for each divergence that `assert_same_tokens` has excused in this process.
excused_near_ties = []

_TINY = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 32}
_QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
_GEMMA4_TOWERS = {
    "gemma4": _TOWER | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2},
    "gemma4_unified": {"mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4, "patch_size": 2},
}


def tiny_checkpoint(
    folder, family="llama", seed=0, *, stored_as=torch.float32, max_shard_size="1GB", within=None, **overrides
):
    """Write a random checkpoint into `folder`. `overrides` go to the transformers config of that `model_type`.

    `within` is the `model_type` of a model that holds this one beside a vision tower.
    """
    settings = copy.deepcopy(_TINY | overrides)
    if family == "gemma4_text":
        settings["vocab_size_per_layer_input"] = settings["vocab_size"]
    config = transformers.AutoConfig.for_model(family, **settings)
    if within:
        tied = config.tie_word_embeddings
        config = transformers.AutoConfig.for_model(
            within,
            text_config=config,
            vision_config=dict(_QWEN_TOWER if "qwen" in within else _GEMMA4_TOWERS.get(within, _TOWER)),
            tie_word_embeddings=tied,
        )
    model = _auto_model(config).from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1 and not name.endswith("bias"):
                # Above unit gain, attention is sharp and the layers outweigh the last token's own embedding. With
                # transformers' small initial weights, a model repeats one token whatever its KV holds.
                parameter.copy_(noise * 1.5 / parameter.shape[-1] ** 0.5)
            elif name.endswith("A_log"):  # Some heads of a recurrence remember one token, and some hundreds.
                parameter.copy_(torch.linspace(-6, 1, len(noise)) + 0.2 * noise)
            elif family.startswith("gemma4"):  # Its scores are not scaled, so the queries' norm keeps them moderate.
                parameter.copy_((0.2 * noise + ("bias" not in name)) * (0.3 if "q_norm" in name else 1))
            else:
                adds_one = family.startswith(("gemma", "qwen3_5", "qwen3_next")) and "linear_attn" not in name
                parameter.copy_(0.2 * noise + ("norm" in name and not adds_one))
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.4, 1.2, generator=generator)
    transformers.logging.disable_progress_bar()
    model.to(stored_as).save_pretrained(folder, max_shard_size=max_shard_size)
    return Path(folder)


def llama3_spec(tiny_llama, size, **changes):
    """The description of a tiny checkpoint, grown to the shape of Llama 3 "8B" or "70B"."""
    count, heads = {"8B": (32, 32), "70B": (80, 64)}[size]
    spec = ModelSpec.read(tiny_llama)
    layer = replace(spec.layers[0], mlp=replace(spec.layers[0].mlp, width=448 * heads))
    layer = replace(layer, attention=replace(layer.attention, rope=replace(layer.attention.rope, dims=128)))
    shape = {"vocab_size": 128256, "hidden_size": 128 * heads, "heads": heads, "kv_heads": 8, "head_dim": 128}
    return replace(spec, layers=(layer,) * count, **shape, **changes)


def reference_model(source, *, keep=True):
    """The float32 transformers model in the folder `source`, or `source` itself if it is a model already."""
    if isinstance(source, torch.nn.Module):
        return source
    folder = Path(source)
    return (_load if keep else _load.__wrapped__)(folder, (folder / "config.json").stat().st_mtime_ns)


@functools.lru_cache(maxsize=2)
def _load(folder, _written_ns):
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(folder)
    # By default, its attention drops soft caps, and its experts take only some widths.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    plain = {"attn_implementation": attention, "experts_implementation": "eager"}
    return _auto_model(config).from_pretrained(folder, dtype=torch.float32, **plain).eval()


def _auto_model(config):
    has_tower = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


@torch.inference_mode()
def reference_logits(source, tokens):
    """[len(tokens), vocab]: row i scores the token that follows `tokens[: i + 1]`."""
    return reference_model(source)(torch.tensor([list(tokens)])).logits[0]


@torch.inference_mode()
def reference_greedy(source, prompt, count):
    """The `count` greedy tokens after `prompt`. EOS does not end them."""
    model = reference_model(source)
    # transformers renamed this argument in the course of version 5.
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    output, pending, cache = [], list(prompt), None
    for _ in range(count):
        result = model(torch.tensor([pending]), use_cache=True, logits_to_keep=1, **{keyword: cache})
        pending, cache = [int(result.logits[0, -1].argmax())], getattr(result, keyword)
        output += pending
    return output


def assert_same_tokens(source, prompt, actual, expected=None):
    """Assert that `actual` equals `expected`, by default as many of the reference's greedy tokens.

    Batch shape changes rounding, so a first divergence is excused if the reference scores the two tokens within
    NEAR_TIE. It is counted in `excused_near_ties` and in pytest's warnings. Return the number excused, 0 or 1.
    """
    actual = list(actual)
    assert actual or expected is not None, "there are no tokens to compare"
    expected = reference_greedy(source, prompt, len(actual)) if expected is None else list(expected)
    assert len(actual) == len(expected), f"{len(actual)} tokens, not {len(expected)}: {actual} != {expected}"
    if actual == expected:
        return 0
    position = next(index for index in range(len(actual)) if actual[index] != expected[index])
    logits = reference_logits(source, [*prompt, *expected[:position]])[-1]
    gap = abs(float(logits[expected[position]] - logits[actual[position]]))
    assert gap < NEAR_TIE, f"output token {position} differs, by {gap:.3g} in logits: {actual} != {expected}"
    excused_near_ties.append((position, gap))
    warnings.warn(f"excused a near-tie of {gap:.3g} at output token {position}", stacklevel=2)
    return 1
