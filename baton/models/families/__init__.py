"""Each file here describes a family's decoder from its config. The defaults are those of transformers."""

from collections.abc import Callable
from typing import NamedTuple

from baton.core import StartupError
from baton.models._config import Config
from baton.models._decoder import Decoder
from baton.models.families import (
    _gemma,
    _gemma4,
    _gpt_oss,
    _granite,
    _llama,
    _mistral,
    _olmo,
    _phi,
    _qwen,
    _qwen_hybrid,
    _smollm,
)


class Family(NamedTuple):
    model_type: str
    architecture: str
    describe: Callable[[Config], Decoder]
    own_keys: tuple[str, ...] = ()  # Those that it reads or refuses itself, and that no other family may set.


FAMILIES = (
    Family("llama", "LlamaForCausalLM", _llama.llama),
    Family("qwen2", "Qwen2ForCausalLM", _qwen.qwen2),
    Family("qwen3", "Qwen3ForCausalLM", _qwen.qwen3),
    Family("qwen3_moe", "Qwen3MoeForCausalLM", _qwen.qwen3_moe),
    Family("qwen3_next", "Qwen3NextForCausalLM", _qwen_hybrid.qwen3_next),
    Family("qwen3_5_text", "Qwen3_5ForCausalLM", _qwen_hybrid.qwen3_5),
    Family("qwen3_5", "Qwen3_5ForConditionalGeneration", _qwen_hybrid.qwen3_5_with_vision),
    Family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", _qwen_hybrid.qwen3_5_moe),
    Family("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", _qwen_hybrid.qwen3_5_moe_with_vision),
    Family("mistral", "MistralForCausalLM", _mistral.mistral),
    Family("ministral", "MinistralForCausalLM", _mistral.mistral),
    Family("ministral3", "Ministral3ForCausalLM", _mistral.ministral3),
    Family("mistral3", "Mistral3ForConditionalGeneration", _mistral.mistral3_with_vision),
    Family("mixtral", "MixtralForCausalLM", _mistral.mixtral),
    Family("gemma2", "Gemma2ForCausalLM", _gemma.gemma2),
    Family("gemma3_text", "Gemma3ForCausalLM", _gemma.gemma3),
    Family("gemma3", "Gemma3ForConditionalGeneration", _gemma.gemma3_with_vision),
    Family("gemma4_text", "Gemma4ForCausalLM", _gemma4.gemma4, _gemma4.OWN_KEYS),
    Family("gemma4", "Gemma4ForConditionalGeneration", _gemma4.gemma4_with_vision, _gemma4.OWN_KEYS),
    Family("gemma4_unified_text", "Gemma4UnifiedForCausalLM", _gemma4.unified, _gemma4.OWN_KEYS),
    Family("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", _gemma4.unified_with_vision, _gemma4.OWN_KEYS),
    Family("phi3", "Phi3ForCausalLM", _phi.phi3),
    Family("granite", "GraniteForCausalLM", _granite.granite),
    Family("granitemoe", "GraniteMoeForCausalLM", _granite.granite_moe),
    Family("olmo2", "Olmo2ForCausalLM", _olmo.olmo2),
    Family("smollm3", "SmolLM3ForCausalLM", _smollm.smollm3),
    Family("gpt_oss", "GptOssForCausalLM", _gpt_oss.gpt_oss),
)


def find_family(config: Config) -> Family:
    if names := config.get("architectures"):
        name = str(names[0] if isinstance(names, list) else names)
        known = {family.architecture: family for family in FAMILIES}
    else:
        name = str(config.get("model_type", "(unnamed)"))
        known = {family.model_type: family for family in FAMILIES}
    if name not in known:
        supported = ", ".join(family.architecture for family in FAMILIES)
        raise StartupError(f"The architecture {name} is not supported. Use a model of {supported}.")
    return known[name]
