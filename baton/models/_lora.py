"""A LoRA adapter as PEFT saves it: which modules it changes, by how much, and whether Baton can serve it."""

import math
import re
from collections.abc import Iterator, Mapping
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from baton.core import Shard, StartupError
from baton.models._config import read_json_object
from baton.models._decoder import Decoder
from baton.models._header import StoredTensor, read_header
from baton.models._stored import is_skipped, plain_name
from baton.models._tensors import Piece, Weight, layer_weights, model_weights, weights_in

CONFIG_FILE, WEIGHTS_FILE = ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors"
RANK_STEP = 4  # The kernels take ranks in multiples of this.

_MOST_CONFIG_BYTES = 4 << 20
_MOST_ALPHA = 1e9
_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_MERGE = "Merge the adapter into the model, and serve that."
# A word's size, and the bits of its exponent. All are set in an infinity or a NaN.
_EXPONENTS = {"F32": (4, 0x7F800000), "BF16": (2, 0x7F80), "F16": (2, 0x7C00)}
# Any other key of the config must be off, so that a feature of a later PEFT is refused rather than left out.
_READ = "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern bias init_lora_weights task_type"
_CHOOSE_MODULES = "target_modules exclude_modules layers_to_transform layers_pattern"
_NOT_IN_THE_RESULT = (
    "auto_mapping peft_version base_model_name_or_path revision inference_mode lora_dropout fan_in_fan_out "
    "merge_weights megatron_core qalora_group_size eva_config runtime_config ensure_weight_tying"
)
_KNOWN = frozenset(f"{_READ} {_CHOOSE_MODULES} {_NOT_IN_THE_RESULT}".split())
_SAME_BASE = (True, False, "gaussian", "eva", "orthogonal")  # The other initialisations also change the base's weights.


class LoraPair(NamedTuple):
    """A module's output gains `scale * b @ a @ input`."""

    a: StoredTensor  # [rank, inputs]
    b: StoredTensor  # [outputs, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[0]


def padded_rank(rank: int) -> int:
    return rank + -rank % RANK_STEP


def adaptable_weights(model: Decoder) -> Iterator[Weight]:
    """The layers' matrices, but for a mixture's router and experts. Also the projection that makes layers' inputs."""
    yield from model_weights(model, Shard()).layer_inputs[1:2]
    for index, layer in enumerate(model.layers):
        weights = layer_weights(model, index, Shard())
        outside = weights._replace(router=None, gate_up=(), down=()) if layer.mlp.routing else weights
        yield from (each for each in weights_in(outside) if len(each.shape) == 2)


def by_module(weight: Weight) -> list[list[Piece]]:
    """The parts of a fused projection, each of which has an A of its own."""
    return [list(run) for _, run in groupby(weight.pieces, lambda piece: piece.name)]


def adaptable_shapes(model: Decoder) -> dict[str, tuple[int, ...]]:
    return {piece.name: piece.shape for weight in adaptable_weights(model) for piece in weight.pieces}


def adapter_values(model: Decoder, max_rank: int) -> int:
    """How many numbers an engine holds for each adapter that it has room for."""
    sides = (len(by_module(each)) * each.shape[1] + each.shape[0] for each in adaptable_weights(model))
    return padded_rank(max_rank) * sum(sides)


def read_adapter(folder: Path, shapes: Mapping[str, tuple[int, ...]], max_rank: int) -> dict[str, LoraPair]:
    """By the names of the weights that it changes, which `shapes` has. Raise StartupError unless it can be served."""
    if missing := next((name for name in ADAPTER_FILES if not (folder / name).is_file()), None):
        raise StartupError(f"{folder} has no {missing}. Name a folder that PEFT has saved, in safetensors.")
    if (folder / CONFIG_FILE).stat().st_size > _MOST_CONFIG_BYTES:
        raise StartupError(f"Its {CONFIG_FILE} is over the limit of {_MOST_CONFIG_BYTES >> 20} MiB.")
    config = read_json_object(folder / CONFIG_FILE)
    _refuse_features(config)
    pairs = {}
    for module, sides in _modules(folder / WEIGHTS_FILE).items():
        a, b = _checked_pair(module, sides, shapes)
        if (rank := a.shape[0]) > max_rank:
            raise StartupError(f"It has the rank {rank}, and --max-lora-rank is {max_rank}. Raise that.")
        pairs[plain_name(f"{module}.weight")] = LoraPair(a, b, _scale(config, module, rank))
    if not pairs:
        raise StartupError("It changes no layer of the model.")
    _check_covers_layers(config, pairs, shapes)
    return pairs


def check_values(pairs: Mapping[str, LoraPair]) -> None:
    """Refuse a file that would crash an engine, and the values that training leaves when it diverges."""
    import numpy as np  # Late, since most controllers never need these.
    from safetensors import SafetensorError, safe_open

    try:
        safe_open(next(iter(pairs.values())).a.path, "numpy")  # The engines' reader, which is stricter than ours.
    except SafetensorError as error:
        raise StartupError(f"Its {WEIGHTS_FILE} is damaged: {error!s:.200}. Save it again.") from error
    for tensor in (tensor for pair in pairs.values() for tensor in (pair.a, pair.b)):
        size, exponent = _EXPONENTS[tensor.dtype]
        words = np.fromfile(tensor.path, f"<u{size}", tensor.size // size, offset=tensor.start)
        if (words & exponent == exponent).any():
            raise StartupError(f"Its tensor {tensor.key} holds a NaN or an infinity. Train or save it again.")


def _refuse_features(config: Mapping[str, Any]) -> None:
    allowed: dict[str, tuple[object, ...]] = {
        "peft_type": ("LORA",),
        "task_type": (None, "CAUSAL_LM"),
        "bias": (None, "none"),
        "init_lora_weights": (None, *_SAME_BASE),
    }
    odd = [key for key, values in allowed.items() if config.get(key) not in values]
    if key := next(iter(odd or sorted(key for key, value in config.items() if value and key not in _KNOWN)), None):
        raise StartupError(f"Baton does not support its {key:.100} ({config.get(key)!r:.100}). {_MERGE}")


def _modules(path: Path) -> dict[str, dict[str, StoredTensor]]:
    modules: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in sorted(read_header(path).items()):
        if not (found := _KEY.fullmatch(key)):
            raise StartupError(f"Its tensor {key:.200} is not a lora_A or a lora_B of a projection. {_MERGE}")
        if not is_skipped(found[1]):  # No text passes through a vision tower.
            modules.setdefault(found[1], {})[found[2]] = tensor
    return modules


def _checked_pair(
    module: str, sides: Mapping[str, StoredTensor], shapes: Mapping[str, tuple[int, ...]]
) -> tuple[StoredTensor, StoredTensor]:
    if (shape := shapes.get(plain_name(f"{module}.weight"))) is None:
        raise StartupError(
            f"It changes {module:.200}, which is a router, an expert or no projection of this model's layers. "
            f"Either it is for another base model, or Baton cannot adapt that module. {_MERGE}"
        )
    if len(sides) < 2:
        raise StartupError(f"It has only one of lora_A and lora_B for {module}. Save it again.")
    a, b = sides["A"], sides["B"]
    for each in a, b:
        if each.dtype not in _EXPONENTS:
            raise StartupError(f"Its tensor {each.key} is {each.dtype}. Save it in float32, bfloat16 or float16.")
        is_matrix = len(each.shape) == 2 and all(type(side) is int and side > 0 for side in each.shape)
        if not is_matrix or each.size != math.prod(each.shape) * _EXPONENTS[each.dtype][0]:
            raise StartupError(f"Its tensor {each.key} is damaged, or is no matrix. Save it again.")
    if (b.shape[0], a.shape[1]) != shape or a.shape[0] != b.shape[1]:
        raise StartupError(
            f"It is for another base model: its {module} is {list(b.shape)} times {list(a.shape)}, and this model's "
            f"is {list(shape)}."
        )
    return a, b


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    def setting(key: str, patterns: str) -> Any:
        matching = (value for each, value in (config.get(patterns) or {}).items() if _matches(each, module))
        return next(matching, config.get(key, 8))  # PEFT's default for both.

    try:
        stated, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
        if not abs(alpha) <= _MOST_ALPHA:
            raise ValueError(f"lora_alpha is {alpha}")
    except (re.error, AttributeError, TypeError, ValueError, OverflowError) as error:
        raise StartupError(f"Its {CONFIG_FILE} has an alpha or a pattern that is not valid: {error}.") from error
    if stated != rank:
        raise StartupError(f"Its {CONFIG_FILE} gives {module} the rank {stated!r:.50}, and its tensors have {rank}.")
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _matches(pattern: str, module: str) -> bool:
    return bool(re.fullmatch(rf"(.*\.)?({pattern})", module))


def _check_covers_layers(config: Mapping[str, Any], pairs: Mapping[str, LoraPair], names: Mapping[str, object]) -> None:
    """An adapter for a model of the same width and fewer layers passes every other check."""
    targets = config.get("target_modules")
    if isinstance(targets, list) and not config.get("exclude_modules") and config.get("layers_to_transform") is None:
        endings = tuple(f".{target}.weight" for target in targets)
        if absent := next((name for name in names if name.endswith(endings) and name not in pairs), None):
            raise StartupError(f"It is for another base model: its target_modules name {absent}, which it lacks.")
