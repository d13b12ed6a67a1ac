"""Which files hold a checkpoint's weights."""

import os
from pathlib import Path

from baton.core import StartupError
from baton.models._config import read_json_object
from baton.models.gguf import linked_files

_SINGLE = "model.safetensors"


def weight_files(folder: Path) -> list[Path]:
    """They need not exist."""
    if parts := linked_files(folder):
        return list(parts)
    index = read_index(folder)
    return [folder / _SINGLE] if index is None else sorted({folder / str(name) for name in index.values()})


def read_index(folder: Path) -> dict[str, object] | None:
    """Each tensor's file, if the checkpoint is in shards. As in transformers, a single file comes before an index."""
    index = folder / f"{_SINGLE}.index.json"
    if os.path.isfile(folder / _SINGLE) or not os.path.isfile(index):
        return None
    files = read_json_object(index).get("weight_map")
    if not isinstance(files, dict):
        raise StartupError(f"{index} has no weight_map. Download the model again.")
    return files
