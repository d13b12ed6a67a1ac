"""Reduces a model's files to a fingerprint, and tells whether they have changed since."""

import contextlib
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import xxhash

from baton.core import StartupError
from baton.launch._cache_folder import cache_folder
from baton.models import weight_files
from baton.models.quantisation import ROUNDINGS
from baton.protocol import Fingerprint
from baton.settings import Settings

# A template is in one of these, and so are the special tokens that it writes.
_TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
)
_LARGE_BYTES = 1 << 30  # A smaller file is hashed in about a second.
_DIGEST_LEN = 32

_log = logging.getLogger(__name__)


class Stamps(NamedTuple):
    """The state of the files that decide a model's weights. Taken before they are hashed, it vouches for the hash."""

    files: dict[Path, tuple[int, ...]]

    @classmethod
    def of(cls, folder: Path, *, reads_weights: bool) -> Self:
        paths = [folder / "config.json", *(weight_files(folder) if reads_weights else [])]
        return cls({path: _stamp(path) for path in paths})

    def check(self) -> None:
        for path, stamp in self.files.items():
            if _stamp(path) != stamp:
                raise StartupError(f"{path} changed while the model was loading.")


def fingerprint(folder: Path, dtype: str, dummy_seed: int | None, *, reads_weights: bool = True) -> Fingerprint:
    """Hash whole files, since a fine-tune may share its name, size and most of its bytes with its base."""
    if dummy_seed is not None:
        weights = f"dummy-{dummy_seed}"
    else:
        weights = _digest(weight_files(folder)) if reads_weights else ""
    return Fingerprint(
        weights=weights,
        tokenizer=_digest([folder / "tokenizer.json"]),
        dtype=dtype,
        chat_template=template_digest(folder),
        generation_config=_digest([folder / "generation_config.json"]),
        config=_digest([folder / "config.json"]),
    )


def precision(dtype: str, settings: Settings) -> str:
    """For a fingerprint's `dtype`: all that makes the same files give other KV."""
    weights = f", {settings.quantization} weights" * (settings.quantization in ROUNDINGS)
    return dtype + weights + f", {settings.kv_cache_dtype} KV" * (settings.kv_cache_dtype != "auto")


def template_digest(folder: Path) -> str:
    paths = [*(folder / name for name in _TEMPLATE_FILES), *sorted(folder.glob("additional_chat_templates/*.jinja"))]
    return _digest(paths)


def _digest(paths: Iterable[Path]) -> str:
    """Of those that exist."""
    digest = xxhash.xxh3_128()
    for path in paths:
        try:
            with contextlib.suppress(FileNotFoundError):
                digest.update(_remembered_digest(path) if path.stat().st_size >= _LARGE_BYTES else _file_digest(path))
        except OSError as error:
            raise StartupError(f"{path} cannot be read: {error.strerror}.") from error
    return digest.hexdigest()


def _stamp(path: Path) -> tuple[int, ...]:
    """Any write changes the ctime. Whoever reads a file that has no stamp will say what is wrong with it."""
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _remembered_digest(path: Path) -> bytes:
    """So that a large model is not read once more at each start of a host."""
    stamp = path.resolve(), *_stamp(path)
    memo = cache_folder() / "digests" / xxhash.xxh3_128_hexdigest(ascii(stamp).encode())
    with contextlib.suppress(OSError):
        if len(digest := memo.read_bytes()) == _DIGEST_LEN:
            return digest
    _log.info("Hashing %s", path.name)
    digest = _file_digest(path)
    try:
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_bytes(digest)
    except OSError as error:
        _log.warning("%s will be hashed at every start: %s", path.name, error)
    return digest


def _file_digest(path: Path) -> bytes:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest().encode()
