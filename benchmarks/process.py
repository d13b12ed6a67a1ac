"""For the benchmarks that read a model, or run an engine in a process of its own."""

import ctypes
import gc
import re
from pathlib import Path

from huggingface_hub import snapshot_download

from baton.core import BatonError


def fetch_model(name: str) -> Path:
    try:
        return Path(snapshot_download(name, allow_patterns=["config.json", "tokenizer.json", "model*.safetensors*"]))
    except OSError as error:
        raise BatonError(f"{name} cannot be fetched: {error}") from error


def peak_bytes() -> int:
    """This process's highest resident memory, on Linux."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def reset_peak() -> int:
    """Start the peak again from what is resident now, and return that."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def resident_bytes() -> int:
    """Of this process, once it has given back what it has freed. Mapped files do not count."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])
