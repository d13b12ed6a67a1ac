"""Random LoRA adapters that peft writes, and peft in float32 as the reference for their logprobs."""

import warnings
from pathlib import Path

import peft
import torch

from baton.models import AdapterStore, ModelSpec
from tests.checkpoints import reference_model

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
# Between them: every projection, a rank that is no multiple of 4, both scalings, both patterns, and some layers only.
KINDS = {
    "whole": {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"},
    "scaled": {"r": 5, "lora_alpha": 3, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "patterned": {
        "r": 4,
        "target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"],
        "layers_to_transform": [1],
        "rank_pattern": {"up_proj": 20},
        "alpha_pattern": {r"layers\.1\.self_attn\.k_proj": 2},
    },
}
MAX_RANK = 20


def tiny_adapter(folder, base, seed=0, stored_as=torch.float32, gain=0.3, **config):
    """Write an adapter for the checkpoint in `base`. `config` is peft's."""
    model = peft.get_peft_model(reference_model(base, keep=False), peft.LoraConfig(**config))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if ".lora_" in name and parameter.ndim == 2:
                noise = torch.randn(parameter.shape, generator=generator) / parameter.shape[-1] ** 0.5
                parameter.copy_(noise * (gain if "lora_B" in name else 1))
    model.to(stored_as).save_pretrained(folder, save_embedding_layers=False)
    return Path(folder)


def three_adapters(folder, base):
    dtypes = torch.float32, torch.bfloat16, torch.float16
    return {
        name: tiny_adapter(Path(folder, name), base, seed, dtypes[seed], **config)
        for seed, (name, config) in enumerate(KINDS.items())
    }


def peft_model(base, adapter):
    """For the functions of `tests.checkpoints`. With no `adapter`, it is the base."""
    model = reference_model(base, keep=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # As peft tells of tensors that it has not found.
        return peft.PeftModel.from_pretrained(model, adapter).get_base_model().eval() if adapter else model


def store_of(folder, base, *adapters, max_rank=MAX_RANK):
    """A store, and the digests of the adapters in it."""
    store = AdapterStore(Path(folder, "store"), ModelSpec.read(base), max_rank)
    return store, [store.add(each) for each in adapters]
