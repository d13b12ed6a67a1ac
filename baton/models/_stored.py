"""Holds a config against the files of weights. It reads their headers, and needs no torch."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from baton.core import StartupError
from baton.models._header import AGAIN, FLOATS, StoredTensor, read_header
from baton.models._sizes import stored_sizes
from baton.models._spec import ModelSpec
from baton.models._tensors import EMBEDDING, HEAD, stored_shapes
from baton.models._weight_files import read_index, weight_files
from baton.models.gguf import Gguf, Part, linked_files, tensors_of
from baton.models.quantisation import Quantisation, assemble, weight_name

_PIECE_BYTES = 1 << 20
# Where the text model lies beside a vision tower, as one or another release of transformers writes it.
_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(model\.)?")
# What reads images or sound or drafts tokens, what older releases stored and now compute, an 8-bit KV cache's scales,
# and a trainer's state.
_SKIPPED = re.compile(
    r"(model\.)?(vision_tower|multi_modal_projector|mm_projector|visual|mtp)\..*"
    r"|(model\.)?(audio_tower|embed_audio|embed_vision|vision_embedder)\..*"
    r"|.*\.(rotary_emb\..*|[qkv]+_(scale|zero_point)|_extra_state)"
)
_BESIDE_DECODER = re.compile(r"model\.\w*(head|score|vision|visual|audio|projector)")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")

_Tensors = Mapping[str, StoredTensor | None]  # An index of shards has only their names.


def stored_tensors(folder: Path, quantisation: Quantisation | None) -> dict[str, StoredTensor]:
    """By the names that they would have in an unquantised model of text alone."""
    if parts := linked_files(folder):
        return tensors_of(Gguf.read(map(Part.local, parts)))
    stored = {key: tensor for path in weight_files(folder) for key, tensor in read_header(path).items()}
    if quantisation:
        stored = assemble({key: each for key, each in stored.items() if not _SKIPPED.fullmatch(key)}, quantisation)
    return {plain_name(key): tensor for key, tensor in stored.items()}


def as_stored(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Raise StartupError unless the files hold the model that `spec` describes, and correct what they decide.

    As in transformers, embeddings that the config ties are untied if the files hold two that differ.
    """
    tensors = stored_tensors(folder, spec.quantisation)
    spec = _with_stored_names(spec, tensors)
    shapes = _wanted_shapes(spec, tensors, folder)
    for name, shape in shapes.items():
        _check_tensor(name, tensors[name], shape)
    tables = [tensors[name] for name in (EMBEDDING, HEAD) if name in tensors]
    is_tied = spec.tied_embeddings and (len(tables) < 2 or _are_equal(*tables))
    spec = replace(spec, tied_embeddings=is_tied, checkpoint_dtype=plain_dtype(tensors[name] for name in shapes))
    quantisation = spec.quantisation and spec.quantisation._replace(stored_sizes=stored_sizes(spec, tensors))
    return replace(spec, quantisation=quantisation)


def plain_dtype(tensors: Iterable[StoredTensor]) -> str:
    """One that holds all the matrices that are not quantised."""
    dtypes = {tensor.dtype for tensor in tensors if len(tensor.shape) > 1 and not tensor.scheme}
    return "bfloat16" if dtypes <= {"BF16"} else "float16" if dtypes == {"F16"} else "float32"


def check_index(spec: ModelSpec, folder: Path) -> None:
    """Raise StartupError for what the names in an index of shards show, which needs none of the shards."""
    if index := read_index(folder):
        names = dict.fromkeys(plain_name(weight_name(key) if spec.quantisation else key) for key in index)
        _refuse_unknown(_with_stored_names(spec, names), names)


def unused_tensors(spec: ModelSpec, tensors: _Tensors) -> set[str]:
    unread = tensors.keys() - stored_shapes(spec).keys() - {HEAD}
    if spec.quantisation:  # AutoGPTQ gives a bias of zeros to each projection that has none.
        biases = {name: tensors[name] for name in unread if name.endswith(".bias")}
        unread -= {name for name, bias in biases.items() if not bias or not bias.read_bytes().strip(b"\0")}
    # Layers that read another's KV may still be stored with the weights for their own.
    readers = (index for index, layer in enumerate(spec.layers) if layer.attention.kv_from is not None)
    idle = tuple(f"model.layers.{index}.self_attn.{side}_" for index in readers for side in "kv")
    return {name for name in unread if not (_SKIPPED.fullmatch(name) or name.startswith(idle))}


def is_skipped(key: str) -> bool:
    return bool(_SKIPPED.fullmatch(key))


def plain_name(key: str) -> str:
    return _TEXT_MODEL.sub("model.", key).replace("model.lm_head.", "lm_head.")


def _with_stored_names(spec: ModelSpec, names: Collection[str]) -> ModelSpec:
    if not (other := spec.other_names):
        return spec
    first = other.expert_down.modules[0].format(expert=0) + other.expert_down.weight
    return replace(spec, names=other) if any(_LAYER.sub("", name) == first for name in names) else spec


def _wanted_shapes(spec: ModelSpec, names: _Tensors, folder: Path) -> dict[str, tuple[int, ...]]:
    shapes = stored_shapes(replace(spec, tied_embeddings=False))
    if len(absent := [name for name in (EMBEDDING, HEAD) if name not in names]) == 1:
        if not spec.tied_embeddings:
            # It may as well have lost its head, and tying would then give wrong tokens. transformers makes one up.
            raise StartupError(
                f"The checkpoint in {folder} lacks the tensor {absent[0]}. If the model has one table for both, set "
                "tie_word_embeddings to true in its config.json. Otherwise download it again."
            )
        del shapes[absent[0]]
    if missing := next((name for name in shapes if name not in names), None):
        raise StartupError(f"The checkpoint in {folder} lacks the tensor {missing}. {AGAIN}")
    _refuse_unknown(spec, names)
    return shapes


def _refuse_unknown(spec: ModelSpec, names: _Tensors) -> None:
    """An unused tensor is harmless in a layer that the config drops, or outside the decoder, as a reward head is."""
    for name in sorted(unused_tensors(spec, names)):
        is_dropped = (layer := _LAYER.match(name)) and int(layer[1]) >= len(spec.layers)
        if name.startswith(("model.", "lm_head.")) and not is_dropped and not _BESIDE_DECODER.match(name):
            raise StartupError(
                f"The checkpoint holds the tensor {name}, which is no part of the {spec.family} model that its "
                "config.json describes. Without it, the tokens may be wrong. Correct config.json, or remove the tensor."
            )


def _check_tensor(name: str, tensor: StoredTensor, shape: tuple[int, ...]) -> None:
    if tensor.dtype not in FLOATS and not tensor.scheme:
        raise StartupError(
            f"The tensor {name} is stored as {tensor.dtype}, but is not quantised in a way that Baton reads: it has no "
            "scales, or config.json has no quantization_config. Use another release of the model."
        )
    if tensor.shape != shape:
        raise StartupError(
            f"The tensor {name} has the shape {list(tensor.shape)}, but config.json implies {list(shape)}. {AGAIN}"
        )


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if first.scheme or (first.dtype, first.shape, first.size) != (second.dtype, second.shape, second.size):
        return False
    with first.path.open("rb") as one, second.path.open("rb") as other:
        one.seek(first.start)
        other.seek(second.start)
        lengths = (min(left, _PIECE_BYTES) for left in range(first.size, 0, -_PIECE_BYTES))
        return all(one.read(length) == other.read(length) for length in lengths)
