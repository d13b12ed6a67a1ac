"""Finds a model, or its description alone, for those that start no cluster."""

from pathlib import Path

import huggingface_hub

from baton.core import StartupError
from baton.launch._download import find_model
from baton.launch._gguf import GgufModel, is_gguf
from baton.launch._hub import download
from baton.models import ModelSpec


def find_spec(name: str) -> ModelSpec:
    """`name` is a folder, a config or GGUF file, or a model on the hub, of which no weights are fetched."""
    if is_gguf(name):
        model = GgufModel(name, needs_tokenizer=False)
        return ModelSpec.read(model.cached(None, False) or model.download(None, False, lambda _: None))
    if (path := Path(name).expanduser()).exists():
        return ModelSpec.read(path) if path.is_dir() else ModelSpec.read_config(path)
    if name.startswith(("/", ".", "~")) or name.endswith(".json"):
        raise StartupError(f"{name} does not exist. Name a model's config.json, its folder, or its name on the hub.")
    return ModelSpec.read_config(download(name, None, lambda: huggingface_hub.hf_hub_download(name, "config.json")))


def find_folder(name: str) -> Path:
    """With its weights."""
    return find_model(name, None, needs_weights=True, for_chat=False)[0]
