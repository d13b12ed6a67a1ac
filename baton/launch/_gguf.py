"""Finds a GGUF model, here or on the hub, and makes an ordinary model's folder that stands for it."""

import contextlib
import glob
import os
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from baton.core import StartupError
from baton.launch._derived import derived_folder, derived_path
from baton.launch._hub import DownloadError, cached_snapshot, download
from baton.launch._other_tokenizer import check_tokenizer, tokenizer_links
from baton.models import blaming_gguf, gguf, gguf_configs
from baton.models.gguf import Gguf, Part

GUESSED = "splitting-is-guessed"  # A folder has this file if its tokenizer may not be the model's.

_ON_HUB = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?):(.+)")
_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$")


def is_gguf(name: str) -> bool:
    path = Path(os.path.expanduser(name))
    return gguf.is_gguf_file(path) or (not os.path.exists(path) and bool(_ON_HUB.fullmatch(name)))


@dataclass(frozen=True)
class GgufModel:
    """Each method returns the folder that stands for it. Without `needs_weights`, only headers are fetched."""

    name: str
    tokenizer: Path | None = None  # In place of its own.
    needs_tokenizer: bool = True

    @property
    def is_local(self) -> bool:
        return os.path.exists(os.path.expanduser(self.name)) or not _ON_HUB.fullmatch(self.name)

    def cached(self, revision: str | None, needs_weights: bool) -> Path | None:
        if self.is_local:
            if revision:
                raise StartupError(f"--revision is for models on the hub, and {self.name} is a file. Drop one of them.")
            return self._of_files(Path(os.path.abspath(os.path.expanduser(self.name))), "local")
        if snapshot := cached_snapshot(self._repository, revision, []):
            names = [str(path.relative_to(snapshot)) for path in snapshot.rglob("*.gguf")]
            found = self._matches(names)
            if len(found) == 1 and set(gguf.part_names(found[0])) <= set(names):
                return self._of_files(snapshot / found[0], snapshot.name)
        memo = self._memo(revision)
        return memo.resolve() if not needs_weights and (memo / "config.json").is_file() else None

    def download(self, revision: str | None, needs_weights: bool, vet: Callable[[Path], object]) -> Path:
        """`vet` may refuse it by its headers, before its weights are fetched."""
        names: list[str] = []

        def read_headers() -> str:
            info = huggingface_hub.HfApi().model_info(self._repository, revision=revision)
            names.extend(gguf.part_names(self._choose([file.rfilename for file in info.siblings or ()])))
            commit = str(info.sha)
            return str(self._folder(Gguf.read(self._remote(name, commit) for name in names), commit, []))

        vet(folder := download(self._repository, revision, read_headers))
        if not needs_weights:
            with contextlib.suppress(OSError):  # Then the next start asks the hub again.
                self._memo(revision).unlink(missing_ok=True)
                self._memo(revision).symlink_to(folder)
            return folder
        fetch = partial(huggingface_hub.snapshot_download, self._repository, revision=revision)
        snapshot = download(self._repository, revision, lambda: fetch(allow_patterns=list(map(glob.escape, names))))
        if missing := next((name for name in names if not (snapshot / name).is_file()), None):
            raise DownloadError(f"The model {self.name} cannot be downloaded: {missing} did not arrive. Try again.")
        return self._of_files(snapshot / names[0], snapshot.name)

    @property
    def _repository(self) -> str:
        return self.name.partition(":")[0]

    def _memo(self, revision: str | None) -> Path:
        """The hub's cache has no place for a file's header alone, and other versions may make other files of it."""
        return derived_path(self, revision, constants.HF_HUB_CACHE, version("baton-serve"), version("tokenizers"))

    def _matches(self, names: Collection[str]) -> list[str]:
        """A first file for each model whose name ends with the tag. One that is also there in parts counts once."""
        tag = _ENDING.sub("", self.name.partition(":")[2])
        stems = {_ENDING.sub("", name): gguf.part_names(name)[0] for name in sorted(names) if _is_model(name)}
        if tag in stems:
            return [stems[tag]]
        return [name for stem, name in stems.items() if re.search(rf"(^|[-._/]){re.escape(tag)}$", stem, re.IGNORECASE)]

    def _choose(self, names: Collection[str]) -> str:
        if len(found := self._matches(names)) == 1:
            return found[0]
        if not (offered := found or sorted({gguf.part_names(name)[0] for name in names if _is_model(name)})):
            raise StartupError(f"{self._repository} has no GGUF files. Name it without a colon and a type.")
        raise StartupError(
            f"{self.name} names {'several files' if found else 'no file'}. After the colon, put the type or the whole "
            f"name of one of: {', '.join(offered)}."
        )

    def _remote(self, name: str, commit: str) -> Part:
        url = huggingface_hub.hf_hub_url(self._repository, name, revision=commit)

        def read(start: int, size: int) -> bytes:
            headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
            session, timeout = huggingface_hub.get_session(), constants.HF_HUB_DOWNLOAD_TIMEOUT
            with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=timeout) as reply:
                hf_raise_for_status(reply)
                if reply.status_code != 206:
                    raise ConnectionError("the hub or a proxy does not send parts of files")
                return bytes(reply.read())

        return Part(Path(self._repository, name), huggingface_hub.get_hf_file_metadata(url).size or 0, read)

    def _of_files(self, any_part: Path, commit: str) -> Path:
        paths = [any_part.with_name(name) for name in gguf.part_names(any_part.name)]
        return self._folder(Gguf.read(map(Part.local, paths)), commit, paths)

    def _folder(self, model: Gguf, commit: str, paths: list[Path]) -> Path:
        texts, links = gguf_configs(model), {gguf.link_name(number): path for number, path in enumerate(paths, 1)}
        with blaming_gguf(model):
            if self.tokenizer:
                check_tokenizer(self.tokenizer, gguf.ordinary_tokens(model))
                links |= tokenizer_links(self.tokenizer)
            elif self.needs_tokenizer:
                texts |= gguf.tokenizer_files(model) | ({GUESSED: ""} if gguf.splitting_is_guessed(model) else {})
        return derived_folder(commit, links, texts)


def _is_model(name: str) -> bool:
    """Beside a model may lie the projector of its vision tower, which has the same type in its name."""
    return name.endswith(".gguf") and "mmproj" not in name.lower()
