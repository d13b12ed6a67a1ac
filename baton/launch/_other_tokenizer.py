"""Finds the files of --tokenizer, which take the place of a model's own."""

import fnmatch
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import huggingface_hub

from baton.core import StartupError
from baton.launch._derived import derived_folder
from baton.launch._hub import cached_snapshot, download

TOKENIZER_FILES = [
    "tokenizer*.json",
    "special_tokens_map.json",
    "chat_template.*",
    "processor_config.json",
    "additional_chat_templates/*.jinja",
]


def find_tokenizer(name: str) -> Path:
    if (folder := Path(os.path.expanduser(name))).is_dir():
        folder = folder.resolve()
    elif folder.exists() or name.startswith(("/", ".", "~")):
        raise StartupError(f"--tokenizer {name} is not a folder. Name the folder that holds its tokenizer.json.")
    else:
        fetch = partial(huggingface_hub.snapshot_download, name, allow_patterns=TOKENIZER_FILES)
        cached = cached_snapshot(name, None, TOKENIZER_FILES)
        folder = cached if cached and (cached / "tokenizer.json").is_file() else download(name, None, fetch)
    if not (folder / "tokenizer.json").is_file():
        raise StartupError(f"--tokenizer {name} has no tokenizer.json. Name a model or a folder that has one.")
    return folder


def tokenizer_links(folder: Path) -> dict[str, Path]:
    return {path.name: path for path in sorted(folder.iterdir()) if _is_of_tokenizer(path)}


def with_tokenizer(model: Path, tokenizer: Path | None) -> Path:
    """A folder with the files of both."""
    if not (tokenizer and (model / "config.json").is_file()):
        return model
    if (own := model / "tokenizer.json").is_file():
        tokens, added = read_tokens(own)
        check_tokenizer(tokenizer, {token: text for token, text in tokens.items() if token not in added})
    links = {path.name: path for path in sorted(model.iterdir()) if not _is_of_tokenizer(path)}
    return derived_folder(model.name, links | tokenizer_links(tokenizer), {})


def check_tokenizer(tokenizer: Path, ordinary: Mapping[int, str]) -> None:
    """Refuse another vocabulary than that of the model's `ordinary` tokens. Added ones may differ."""
    tokens, added = read_tokens(tokenizer / "tokenizer.json")
    for token, text in sorted(ordinary.items()):
        if token not in added and tokens.get(token) != text:
            raise StartupError(
                f"--tokenizer has another vocabulary than the model: its token {token} is {tokens.get(token)!r}, and "
                f"the model's is {text!r}. Name the model that this one was made from."
            )


def read_tokens(path: Path) -> tuple[dict[int, str], set[int]]:
    """Each token's text, and which tokens are added ones."""
    from tokenizers import Tokenizer  # Late, since most starts do not need it.

    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library has no class of its own.
        raise StartupError(f"{path} cannot be read: {error}. Download the model again.") from error
    return {token: text for text, token in tokenizer.get_vocab().items()}, set(tokenizer.get_added_tokens_decoder())


def _is_of_tokenizer(path: Path) -> bool:
    return any(fnmatch.fnmatch(path.name, pattern.partition("/")[0]) for pattern in TOKENIZER_FILES)
