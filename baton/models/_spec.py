"""What a checkpoint's config.json says about its model, whether Baton can run it, and the sizes that follow."""

import math
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from baton.core import MOST_RANKS, KVShape, OtherHeads, Sampling, Shard, StartupError, StateShape, Window
from baton.models._config import Config, read_json_object
from baton.models._decoder import Decoder, LayerSpec, MlpSpec
from baton.models._rope import RopeSpec
from baton.models._sizes import rank_sizes, weight_counts
from baton.models._tensors import layer_weights, model_weights, weights_in
from baton.models.families import find_family
from baton.models.gguf import MARK, as_in_gguf
from baton.models.quantisation import Kinds, Quantisation, read_quantisation, requested

_ITEM_BYTES = {"float32": 4, "bfloat16": 2}
# What generation_config.json may set, with the least and the most. Not a length: that would cut answers unasked.
_DEFAULT_RANGES = {
    "temperature": (0, 1e6),
    "top_p": (0, 1),
    "top_k": (0, 2**31),
    "min_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
}


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Decoder):
    family: str  # As transformers' `model_type`.
    eos_token_ids: frozenset[int]
    sampling: Sampling  # For the settings that a request leaves out.
    checkpoint_dtype: str  # As the config states it. `as_stored` corrects this and `tied_embeddings`.
    has_vision_tower: bool  # Which is never loaded.
    quantisation: Quantisation | None

    @classmethod
    def read(cls, folder: Path) -> "ModelSpec":
        """Raise StartupError unless the folder describes a model that Baton runs."""
        if not (path := folder / "config.json").is_file():
            raise StartupError(
                f"{folder} has no config.json. Name a model in the Hugging Face format, or its folder. "
                "For GGUF, name the file, or add its type to the hub's name, as in OWNER/MODEL:Q4_K_M."
            )
        return cls.read_config(path)

    @classmethod
    def read_config(cls, path: Path) -> "ModelSpec":
        config = read_json_object(path)
        generation_path = path.with_name("generation_config.json")
        generation = read_json_object(generation_path) if generation_path.is_file() else {}
        try:
            return cls.parse(config, generation)
        except (TypeError, ValueError, ArithmeticError) as error:
            raise StartupError(f"{path} is not valid: {error}. Correct it, or download the model again.") from error

    @classmethod
    def parse(cls, config: dict[str, Any], generation: dict[str, Any]) -> "ModelSpec":
        return _parse(Config(config), Config(generation))

    def kv_shape(self, dtype: str) -> KVShape:
        if dtype not in _ITEM_BYTES:
            raise StartupError(f"The dtype {dtype!r} is not supported. Use float32 or bfloat16.")
        places = frozenset(place for place, index in enumerate(self.kv_layers) if self.layers[index].attention.heads)
        usual, *others = self.head_kinds
        other = OtherHeads(places, *others[0]) if others else None
        return KVShape(len(self.kv_layers), *usual, _ITEM_BYTES[dtype], state=self.state_shape, other=other)

    @property
    def state_shape(self) -> StateShape | None:
        """It is float32 in either dtype, since its rounding errors would add up over a whole sequence."""
        own = self.recurrence
        return own and StateShape(len(self.recurrent_layers), own.key_heads, 4 * own.state_floats)

    @property
    def tensor_parallel_sizes(self) -> list[int]:
        """Each rank needs as many query heads as the next, and whole groups of them or a part of one group."""
        widths = (mlp.width for layer in self.layers for mlp in (layer.mlp, layer.mlp.shared) if mlp)
        most = min(self.heads, self.vocab_size, MOST_RANKS, *widths)
        dividing = (size for size in range(1, most + 1) if self.heads % size == self._key_heads % size == 0)
        return [size for size in dividing if not self._unevenly_split(size)]

    def sharded(self, shard: Shard) -> "ModelSpec":
        """The narrower model that one rank holds. Raise StartupError if this one cannot be split so."""
        if shard.size not in self.tensor_parallel_sizes:
            raise StartupError(self.why_not_split(shard.size))
        quantisation = self.quantisation
        if quantisation and shard.size > 1:
            quantisation = quantisation._replace(stored_sizes=rank_sizes(self, quantisation, shard))
        return replace(
            self,
            quantisation=quantisation,
            layers=tuple(_narrowed(layer, shard) for layer in self.layers),
            vocab_size=len(shard.part(self.vocab_size)),
            heads=self.heads // shard.size,
            kv_heads=len(shard.kv_heads(self.kv_heads)),
            recurrence=self.recurrence and self.recurrence._replace(key_heads=self._key_heads // shard.size),
        )

    def why_not_split(self, size: int) -> str:
        if self.heads % size:
            fault = f"does not divide the model's {self.heads} attention heads"
        elif self._key_heads % size:
            fault = f"does not divide the {self._key_heads} key heads of the model's recurrent layers"
        elif uneven := self._unevenly_split(size):
            fault = f"neither divides the model's {uneven[0]} KV heads nor is a multiple of them"
        else:
            fault = "leaves some rank nothing to hold"
        return f"--tensor-parallel-size {size} {fault}. Use one of: {', '.join(map(str, self.tensor_parallel_sizes))}."

    @property
    def _key_heads(self) -> int:
        return self.recurrence.key_heads if self.recurrence else 0

    def _unevenly_split(self, size: int) -> list[int]:
        return [kv_heads for kv_heads, _ in self.head_kinds if kv_heads % size and size % kv_heads]

    @property
    def windows(self) -> tuple[int | None, ...]:
        """For each layer, how many tokens a query sees, itself included. None is the whole context."""
        return tuple(layer.attention.window for layer in self.layers)

    @property
    def window(self) -> Window | None:
        """The places in the cache of the layers that have a window, and the widest of those."""
        windows = (self.layers[index].attention.window for index in self.kv_layers)
        sizes = {place: size for place, size in enumerate(windows) if size}
        return Window(max(sizes.values()), frozenset(sizes)) if sizes else None

    @property
    def ropes(self) -> list[RopeSpec]:
        """Each kind that the layers use, once."""
        return list(dict.fromkeys(layer.attention.rope for layer in self.layers))

    def quantised_as(self, flag: str | None) -> "ModelSpec":
        """Apply --quantization, or raise StartupError."""
        return replace(self, quantisation=requested(self.quantisation, flag)) if flag else self

    def weight_bytes(self, number_bytes: int) -> Kinds[int]:
        """In a back end that keeps quantised weights so, and others in `number_bytes`."""
        counts = self.weight_counts
        sizes = [size.bytes(number_bytes) for size in self.quantisation.sizes] if self.quantisation else None
        return Kinds(*(round(count * size) for count, size in zip(counts, sizes or [number_bytes] * 3, strict=True)))

    @cached_property
    def weight_counts(self) -> Kinds[int]:
        return weight_counts(self)

    @cached_property
    def parameter_count(self) -> int:
        return sum(self.weight_counts)

    @property
    def active_parameter_count(self) -> int:
        """Less the experts that one token does not use, and the table of the layers' inputs, which it only looks up."""

        def size(tree: object) -> int:
            return sum(math.prod(weight.shape) for weight in weights_in(tree))

        def layer_size(layer: LayerSpec) -> int:
            weights, routing = layer_weights(self, self.layers.index(layer), Shard()), layer.mlp.routing
            used = slice(routing.active if routing else None)
            return size(weights._replace(gate_up=weights.gate_up[used], down=weights.down[used]))

        layers = sum(count * layer_size(layer) for layer, count in Counter(self.layers).items())
        own = model_weights(self, Shard())
        return size(own._replace(layer_inputs=own.layer_inputs[1:])) + layers


def _narrowed(layer: LayerSpec, shard: Shard) -> LayerSpec:
    def narrow(mlp: MlpSpec) -> MlpSpec:
        return replace(mlp, width=len(shard.part(mlp.width)), shared=mlp.shared and narrow(mlp.shared))

    heads = layer.attention.heads
    own = heads and heads._replace(kv_heads=len(shard.kv_heads(heads.kv_heads)))
    return replace(layer, attention=replace(layer.attention, heads=own), mlp=narrow(layer.mlp))


def _parse(config: Config, generation: Config) -> ModelSpec:
    family, text = find_family(config), config.section("text_config")
    quantisation = read_quantisation(config) or read_quantisation(text)
    for each in config, text:
        _refuse_unsupported(each.with_values(dict.fromkeys(family.own_keys)))
    dtype = config.get("dtype") or config.get("torch_dtype") or ("bfloat16" if quantisation else "float32")
    decoder = family.describe(config)
    return ModelSpec(
        **vars(as_in_gguf(decoder) if MARK in config else decoder),
        family=family.model_type,
        eos_token_ids=_eos_token_ids(config) | _eos_token_ids(text) | _eos_token_ids(generation),
        sampling=_default_sampling(generation),
        checkpoint_dtype=str(dtype),
        has_vision_tower=bool(text) and config.flag("vision_config"),
        quantisation=quantisation,
    )


def _refuse_unsupported(config: Config) -> None:
    """What transformers would act on, whatever the family."""
    if config.flag("use_bidirectional_attention") or config.get("is_causal") is False:
        raise StartupError(
            "Attention that sees later tokens (use_bidirectional_attention, or is_causal set to false) is not "
            "supported. Use a model that generates text."
        )
    if config.flag("per_layer_config"):
        raise StartupError("per_layer_config is not supported. Use a model whose config.json has none.")


def _eos_token_ids(config: Config) -> frozenset[int]:
    value = config.get("eos_token_id")
    tokens = [] if value is None else value if isinstance(value, list) else [value]
    if any(type(token) is not int for token in tokens):
        raise ValueError(f"eos_token_id must be a token id or a list of them, not {value!r}")
    return frozenset(tokens)


def _default_sampling(generation: Config) -> Sampling:
    """A value that makes no sense is passed over, since requests can do without it."""
    values: dict[str, Any] = {}
    for key, (least, most) in _DEFAULT_RANGES.items():
        if type(value := generation.get(key)) in (int, float) and least <= generation[key] <= most:
            values[key] = type(getattr(Sampling(), key))(value)
    return Sampling(**values)
