"""Folders in Baton's cache that stand for a model whose files lie elsewhere, or in another format."""

import os
import tempfile
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

import xxhash

from baton.core import StartupError
from baton.launch._cache_folder import cache_folder


def derived_path(*key: object) -> Path:
    return cache_folder() / "models" / xxhash.xxh3_128_hexdigest(ascii((version("baton-serve"), key)).encode())


def derived_folder(name: str, links: Mapping[str, Path], texts: Callable[[], Mapping[str, str]], *key: object) -> Path:
    """`key` stands for the `texts`, which are made only once. Its `name` is its commit, as a snapshot's is."""
    folder = derived_path(name, links, key) / name
    if (folder / "config.json").exists():
        return folder
    files = texts()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Several hosts may share the cache, so a folder appears whole.
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (made := Path(scratch, "folder")).mkdir()
            for file, target in links.items():
                (made / file).symlink_to(target)
            for file, text in files.items():
                (made / file).write_text(text, encoding="utf-8")
            os.rename(made, folder)
    except OSError as error:
        if not (folder / "config.json").exists():
            raise StartupError(
                f"{folder} cannot be written: {error.strerror}. Fix that, or set XDG_CACHE_HOME."
            ) from error
    return folder
