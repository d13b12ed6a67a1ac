"""Reads length traces in Mooncake's format: a JSON object a line."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec

from baton.core._errors import StartupError
from baton.stress._workload import MAX_ROW_TOKENS, Row

_MAX_LINE_CHARACTERS = 1 << 20

_Length = Annotated[int, msgspec.Meta(ge=0, le=MAX_ROW_TOKENS)]


class _Line(msgspec.Struct):
    input_length: _Length
    output_length: _Length
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None = None  # In ms.
    hash_ids: tuple[int, ...] | None = None


def read_trace(path: Path, limit: int | None) -> list[Row]:
    """Read the first `limit` rows, or all."""
    try:
        numbered = list(islice(_rows(path), limit))
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise StartupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    if not numbered:
        raise StartupError(f"{path} has no rows. Each is a line of JSON with input_length and output_length.")
    untimed = [number for number, row in numbered if row.time_s is None]
    if 0 < len(untimed) < len(numbered):
        raise StartupError(f"{path}, line {untimed[0]}: it has no timestamp, though other rows do.")
    return [row for _, row in numbered]


def _rows(path: Path) -> Iterator[tuple[int, Row]]:
    started = False
    with path.open(encoding="utf-8-sig") as file:
        for number, raw in enumerate(iter(lambda: file.readline(_MAX_LINE_CHARACTERS + 1), ""), start=1):
            if len(raw) > _MAX_LINE_CHARACTERS:
                raise StartupError(f"{path}, line {number}: it is over the limit of {_MAX_LINE_CHARACTERS} characters.")
            text = raw.strip()
            is_title = not started and not any(mark in text for mark in "{}")
            if is_title or not text or text.startswith(("#", "//")):
                continue
            started = True
            try:
                fields = msgspec.json.decode(text.rstrip(","), type=dict[str, Any])
                named = {"_".join(key.lower().replace("-", " ").split()): value for key, value in fields.items()}
                line = msgspec.convert(named, _Line, strict=False)
            except (msgspec.DecodeError, RecursionError) as error:
                raise StartupError(f"{path}, line {number}: {error}. Each row is one JSON object a line.") from error
            time_s = None if line.timestamp is None else line.timestamp / 1000
            yield number, Row(line.input_length, line.output_length, time_s, line.hash_ids or ())
