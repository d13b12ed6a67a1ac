"""Runs a download from the Hugging Face hub so that a signal stops it, and words its failures."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import huggingface_hub
import psutil
from huggingface_hub import constants, errors

from baton.core import StartupError

_ABANDONED_AFTER_S = 600  # Another host may be writing to the same cache.


class DownloadError(StartupError):
    pass


def cached_snapshot(name: str, revision: str | None, patterns: list[str]) -> Path | None:
    """With no call to the hub. It may lack files that the hub has."""
    try:
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns, local_files_only=True)
        )
    except (OSError, errors.HFValidationError):
        return None


def download(name: str, revision: str | None, fetch: Callable[[], str]) -> Path:
    """The hub's library waits for its threads on KeyboardInterrupt, so it is kept off the main thread."""
    result: Future[str] = Future()

    def run() -> None:
        try:
            _remove_abandoned_files(name)
            result.set_result(fetch())
        except Exception as error:  # The errors of HTTP, Xet and the disk share no base class.
            result.set_exception(error)

    try:
        threading.Thread(target=run, name="download", daemon=True).start()
        return Path(result.result())
    except KeyboardInterrupt:
        for file in psutil.Process().open_files():
            if file.path.endswith(".incomplete"):
                Path(file.path).unlink(missing_ok=True)
        raise
    except StartupError:
        raise
    except Exception as error:
        raise DownloadError(_explain(name, revision, error)) from error


def _remove_abandoned_files(name: str) -> None:
    """A process that is killed leaves partial files, which no later download resumes."""
    for path in Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("blobs/*.*.incomplete"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_AFTER_S:
                path.unlink()


def _explain(name: str, revision: str | None, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError):  # This says only that the cache was no help either.
        error = error.__cause__ or error
    cause, cache = str(error).strip().partition("\n")[0], constants.HF_HUB_CACHE
    failed = f"The model {name} cannot be downloaded:"
    match error:
        case errors.RevisionNotFoundError():
            return f"The model {name} has no revision {revision!r}. Check --revision."
        case errors.GatedRepoError():
            return f"The model {name} is gated. Accept its licence on the hub, and set HF_TOKEN."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"The model {name} is neither a folder nor on the Hugging Face hub ({cause}). "
                "Check its spelling, and set HF_TOKEN if it is private."
            )
        case errors.OfflineModeIsEnabled():
            return f"{failed} HF_HUB_OFFLINE is set, and {cache} lacks all or part of revision {revision or 'main'!r}."
        case errors.HfHubHTTPError(response=reply):
            is_passing = reply.status_code == 429 or reply.status_code >= 500
            advice = "Try again later" if is_passing else "Check HF_TOKEN, and what your proxy allows"
            return f"{failed} the hub or a proxy answered {reply.status_code} {reply.reason_phrase}. {advice}."
        case OSError(strerror=str(reason)):
            return f"{failed} the cache {cache} cannot be used ({reason}). Fix that, or set HF_HUB_CACHE."
    kind = type(error).__name__  # Which HTTP library it comes from depends on the hub's release.
    if kind == "ProxyError":
        return f"{failed} the proxy refused the connection ({cause}). Check HTTPS_PROXY, and what it allows."
    return f"{failed} the transfer failed ({kind}: {cause}). Check your connection, and try again."
