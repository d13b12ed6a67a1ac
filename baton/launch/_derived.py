"""Folders in Baton's cache that stand for a model whose files lie elsewhere, or in another format."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import xxhash

from baton.core import StartupError
from baton.launch._cache_folder import cache_folder


def derived_path(*key: object) -> Path:
    return cache_folder() / "models" / xxhash.xxh3_128_hexdigest(ascii(key).encode())


def derived_folder(name: str, links: Mapping[str, Path], texts: Mapping[str, str]) -> Path:
    """Its path is a hash of what it holds, so it is never out of date. Its `name` is its commit, as a snapshot's is."""
    folder = derived_path(name, links, texts) / name
    files: dict[str, Path | bytes] = {**links, **{file: text.encode() for file, text in texts.items()}}
    try:
        if not all(_content(folder / file) == content for file, content in files.items()):
            _write(folder, files)
    except OSError as error:
        raise StartupError(f"{folder} cannot be written: {error.strerror}. Fix that, or set XDG_CACHE_HOME.") from error
    return folder


def _content(path: Path) -> Path | bytes | None:
    return path.readlink() if path.is_symlink() else path.read_bytes() if path.exists() else None


def _write(folder: Path, files: Mapping[str, Path | bytes]) -> None:
    """Hosts may share the cache. So a folder appears whole, and a sound file, which one may have stamped, stays."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (made := Path(scratch, "folder")).mkdir()
        for file, content in files.items():
            if isinstance(content, Path):
                (made / file).symlink_to(content)
            else:
                (made / file).write_bytes(content)
        try:
            os.rename(made, folder)
        except OSError:  # Another host was first, or a crash or a cleaner has left a part of it.
            for file, content in files.items():
                if _content(folder / file) != content:
                    os.replace(made / file, folder / file)
