"""Finds a model's folder, and downloads it from the Hugging Face hub if need be."""

import contextlib
import glob
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from baton.core import StartupError
from baton.launch._hub import DownloadError, download
from baton.models import HEAD, ModelSpec, as_stored, check_index, weight_files

_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.*",
    "processor_config.json",
    "additional_chat_templates/*.jinja",
]
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json"]

_Vet = Callable[[Path, ModelSpec], object]

_log = logging.getLogger(__name__)


def find_model(
    name: str,
    revision: str | None,
    *,
    needs_weights: bool,
    vet: _Vet = lambda *_: None,
    commit: str | None = None,
    for_chat: bool = True,
) -> tuple[Path, ModelSpec]:
    """A model that is cached whole is used with no call to the hub. `vet` may refuse one before it is downloaded.

    `commit` is what `revision` meant on the head.
    """
    if (path := Path(os.path.expanduser(name))).is_dir():
        if revision:
            raise StartupError(f"--revision is for models on the hub, and {name} is a folder. Drop one of them.")
        folder = path.resolve()
    elif path.exists() or name.startswith(("/", ".", "~")):
        raise StartupError(f"{name} is not a folder. Name the folder that holds the model's config.json.")
    else:
        wanted = commit or revision
        try:
            folder = _cached(name, wanted, needs_weights) or _download(name, wanted, needs_weights, vet)
        except DownloadError as error:
            if not (commit and (other := _cached(name, revision, needs_weights))):
                raise
            _log.warning("%s Trying the cached commit %s in place of the head's.", error, other.name)
            folder = other  # The fingerprint decides whether it will do.
    spec = ModelSpec.read(folder)
    if missing := _missing_file(folder, needs_weights):
        raise StartupError(f"The model {name} has no {missing}. Use one with safetensors weights and a tokenizer.json.")
    if for_chat and not (folder / "tokenizer_config.json").is_file():
        _log.warning(
            "The model %s has no tokenizer_config.json, which usually holds the chat template. "
            "With no template, every chat is refused. Add the file, or give --chat-template.",
            name,
        )
    if spec.has_vision_tower:
        _log.warning("%s has a vision tower, which is not loaded. Baton serves its text, and refuses images.", name)
    if needs_weights:
        stated, spec = spec, as_stored(spec, folder)
        if stated.tied_embeddings and not spec.tied_embeddings:
            _log.warning("%s stores its own %s, which is used though its config ties it.", name, HEAD)
    return folder, spec


def spec_at_hand(name: str, revision: str | None) -> ModelSpec | None:
    """The model's description, if that needs no download."""
    path = Path(os.path.expanduser(name))
    folder = path if path.is_dir() else _cached(name, revision, needs_weights=False)
    return ModelSpec.read(folder) if folder else None


def _missing_file(folder: Path, needs_weights: bool) -> str | None:
    needed = [folder / "config.json", folder / "tokenizer.json", *(weight_files(folder) if needs_weights else ())]
    return next((path.name for path in needed if not path.is_file()), None)


def _cached(name: str, revision: str | None, needs_weights: bool) -> Path | None:
    patterns = _SMALL_FILES + _WEIGHTS * needs_weights
    try:
        found = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, local_files_only=True
        )
    except (OSError, errors.HFValidationError):
        return None
    return None if _missing_file(Path(found), needs_weights) else Path(found)


def _download(name: str, revision: str | None, needs_weights: bool, vet: _Vet) -> Path:
    fetch = partial(huggingface_hub.snapshot_download, name)
    folder = download(name, revision, lambda: fetch(revision=revision, allow_patterns=_SMALL_FILES))
    vet(folder, spec := ModelSpec.read(folder))  # Refuse what cannot run before its weights are fetched.
    commit = folder.name  # A branch may move meanwhile.
    if needs_weights:
        download(name, revision, lambda: fetch(revision=commit, allow_patterns=_WEIGHTS))
        check_index(spec, folder)
        shards = [glob.escape(os.path.relpath(path, folder)) for path in weight_files(folder)]
        download(name, revision, lambda: fetch(revision=commit, allow_patterns=shards))
    if missing := _missing_file(folder, needs_weights):
        download(name, revision, partial(_ask_for, name, commit, missing))
    return folder


def _ask_for(name: str, commit: str, file: str) -> str:
    """When the hub fails, the library may return a partial snapshot in silence. Asking for one file raises."""
    with contextlib.suppress(errors.RemoteEntryNotFoundError):
        return huggingface_hub.hf_hub_download(name, file, revision=commit)
    return file
