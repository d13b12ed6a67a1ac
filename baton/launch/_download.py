"""Finds a model's folder, and downloads it from the Hugging Face hub if need be."""

import contextlib
import glob
import logging
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import huggingface_hub
from huggingface_hub import errors

from baton.core import StartupError
from baton.launch._gguf import GUESSED, GgufModel, is_gguf
from baton.launch._hub import DownloadError, cached_snapshot, download
from baton.launch._other_tokenizer import TOKENIZER_FILES, find_tokenizer, with_tokenizer
from baton.models import HEAD, ModelSpec, as_stored, check_index, weight_files

_SMALL_FILES = ["config.json", "generation_config.json", *TOKENIZER_FILES]
_WEIGHTS = ["model.safetensors", "model.safetensors.index.json"]

Vet = Callable[[Path, ModelSpec], object]

_log = logging.getLogger(__name__)


def find_model(
    name: str,
    revision: str | None,
    *,
    needs_weights: bool,
    vet: Vet = lambda *_: None,
    commit: str | None = None,
    for_chat: bool = True,
    tokenizer: str | None = None,
) -> tuple[Path, ModelSpec]:
    """A model that is cached whole is used with no call to the hub. `vet` may refuse one before it is downloaded.

    `commit` is what `revision` meant on the head.
    """
    words = find_tokenizer(tokenizer) if tokenizer else None
    model = GgufModel(name, words) if is_gguf(name) else _Checkpoint(name, words)
    if not (folder := model.cached(commit or revision, needs_weights)):
        try:
            folder = model.download(commit or revision, needs_weights, lambda own: vet(own, ModelSpec.read(own)))
        except DownloadError as error:
            if not (commit and (other := model.cached(revision, needs_weights))):
                raise
            _log.warning("%s Trying the cached commit %s in place of the head's.", error, other.name)
            folder = other  # The fingerprint decides whether it will do.
    spec = ModelSpec.read(folder)
    if missing := _missing_file(folder, needs_weights):
        raise StartupError(f"The model {name} has no {missing}. Use one with safetensors weights and a tokenizer.json.")
    if for_chat and (folder / GUESSED).exists():
        _log.warning(
            "%s does not say how its tokenizer splits text (tokenizer.ggml.pre), so Baton guesses, and some prompts "
            "may get other tokens than in training. Name the original model with --tokenizer.",
            name,
        )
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
    if is_gguf(name):
        folder = GgufModel(name, needs_tokenizer=False).cached(revision, needs_weights=False)
    elif not (folder := Path(os.path.expanduser(name))).is_dir():
        folder = _Checkpoint(name).on_hand(revision, needs_weights=False)
    return ModelSpec.read(folder) if folder else None


def is_local(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))


def name_for_others(name: str) -> str:
    """Other hosts do not have this one's working directory. A link to a file stays, since its parts lie beside it."""
    path = os.path.expanduser(name)
    return os.path.realpath(path) if os.path.isdir(path) else os.path.abspath(path) if is_local(name) else name


def _missing_file(folder: Path, needs_weights: bool) -> str | None:
    needed = [folder / "config.json", folder / "tokenizer.json", *(weight_files(folder) if needs_weights else ())]
    return next((path.name for path in needed if not path.is_file()), None)


class _Checkpoint(NamedTuple):
    """A model in Hugging Face's format, with the methods of `GgufModel`."""

    name: str
    tokenizer: Path | None = None

    def cached(self, revision: str | None, needs_weights: bool) -> Path | None:
        name = self.name
        if (path := Path(os.path.expanduser(name))).is_dir():
            if revision:
                raise StartupError(f"--revision is for models on the hub, and {name} is a folder. Drop one of them.")
            return with_tokenizer(path.resolve(), self.tokenizer)
        if path.exists() or name.startswith(("/", ".", "~")):
            raise StartupError(
                f"{name} is not a folder. Name the folder that holds the model's config.json, or a GGUF file."
            )
        return self.on_hand(revision, needs_weights)

    def on_hand(self, revision: str | None, needs_weights: bool) -> Path | None:
        found = cached_snapshot(self.name, revision, _SMALL_FILES + _WEIGHTS * needs_weights)
        folder = found and with_tokenizer(found, self.tokenizer)
        return None if not folder or _missing_file(folder, needs_weights) else folder

    def download(self, revision: str | None, needs_weights: bool, vet: Callable[[Path], object]) -> Path:
        name, fetch = self.name, partial(huggingface_hub.snapshot_download, self.name)
        folder = download(name, revision, lambda: fetch(revision=revision, allow_patterns=_SMALL_FILES))
        vet(with_tokenizer(folder, self.tokenizer))  # Refuse what cannot run before its weights are fetched.
        commit = folder.name  # A branch may move meanwhile.
        if needs_weights:
            download(name, revision, lambda: fetch(revision=commit, allow_patterns=_WEIGHTS))
            check_index(ModelSpec.read(folder), folder)
            shards = [glob.escape(os.path.relpath(path, folder)) for path in weight_files(folder)]
            download(name, revision, lambda: fetch(revision=commit, allow_patterns=shards))
        if missing := _missing_file(with_tokenizer(folder, self.tokenizer), needs_weights):
            download(name, revision, partial(_ask_for, name, commit, missing))
        return with_tokenizer(folder, self.tokenizer)


def _ask_for(name: str, commit: str, file: str) -> str:
    """When the hub fails, the library may return a partial snapshot in silence. Asking for one file raises."""
    with contextlib.suppress(errors.RemoteEntryNotFoundError):
        return huggingface_hub.hf_hub_download(name, file, revision=commit)
    return file
