"""A host's own copies of its LoRA adapters, each in a folder that is named by the hash of its files.

So an adapter's source may be overwritten or deleted, and one digest means the same weights on every host. The host's
processes share the store with no lock: a folder appears whole, by a rename, and never changes.
"""

import contextlib
import os
import re
import shutil
import tempfile
import time
from collections.abc import Container, Iterator
from pathlib import Path

import xxhash

from baton.core import StartupError
from baton.models._decoder import Decoder
from baton.models._lora import ADAPTER_FILES, LoraPair, adaptable_shapes, check_values, read_adapter

KEPT_S = 300  # After the last call of `keep`. Until then, a request that outlives its adapter's name can still recover.

_DIGEST = re.compile("[0-9a-f]{32}")


class AdapterStore:
    def __init__(self, folder: Path, model: Decoder, max_rank: int) -> None:
        self.folder = folder
        self.max_rank = max_rank
        self.shapes = adaptable_shapes(model)

    def add(self, source: Path) -> str:
        """Copy a PEFT folder, and return its digest. Raise StartupError unless the model can run it."""
        with self.arrival() as staged:
            read_adapter(source, self.shapes, self.max_rank)  # So that a refusal is quick, and names the user's files.
            for name in ADAPTER_FILES:
                shutil.copyfile(source / name, staged / name)
            return self.admit(staged)

    @contextlib.contextmanager
    def arrival(self) -> Iterator[Path]:
        """A folder in which to put an adapter's files for `admit`."""
        try:
            self.folder.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.folder) as staged:
                yield Path(staged)
        except OSError as error:
            raise StartupError(f"It cannot be copied to {self.folder}: {error}.") from error

    def admit(self, staged: Path) -> str:
        check_values(read_adapter(staged, self.shapes, self.max_rank))
        hashed = xxhash.xxh3_128()
        for _, piece in adapter_pieces(staged):
            hashed.update(piece)
        try:
            staged.rename(self.folder / (digest := hashed.hexdigest()))
        except OSError:
            if not self.keep(digest):  # Otherwise it was here already.
                raise
        return digest

    def keep(self, digest: str) -> bool:
        """Return whether the adapter is here. If so, it stays for KEPT_S."""
        if not _DIGEST.fullmatch(digest):
            return False
        with contextlib.suppress(OSError):
            os.utime(self.folder / digest)
        return os.path.isdir(self.folder / digest)

    def read(self, digest: str) -> dict[str, LoraPair]:
        return read_adapter(self.folder / digest, self.shapes, self.max_rank)

    def sweep(self, listed: Container[str]) -> None:
        """Remove what is neither `listed` nor kept, and what a killed process was copying."""
        for path in list(self.folder.glob("*")):
            with contextlib.suppress(OSError):
                if path.name not in listed and time.time() - path.stat().st_mtime > KEPT_S:
                    shutil.rmtree(path.rename(path.with_suffix(".swept")))


def adapter_pieces(folder: Path) -> Iterator[tuple[int, bytes]]:
    """An adapter's bytes, each run with its file's place in ADAPTER_FILES."""
    for index, name in enumerate(ADAPTER_FILES):
        with (folder / name).open("rb") as file:
            while piece := file.read(1 << 20):
                yield index, piece
