"""The log of a command that runs a cluster, as text or as JSON.

A record's `extra={"fields": {...}}` adds keys to its entry. Members, and the hosts of `baton launch`, always write
JSON, and the command that relays their lines gives those its own format.
"""

import contextlib
import io
import json
import logging
import re
import sys
import time
from datetime import UTC, datetime
from logging.handlers import MemoryHandler
from typing import TYPE_CHECKING, Any, Literal, TextIO

from baton.launch.output import never_block_output

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Entry = dict[str, Any]

_NOT_REPEATED = {"time", "level", "message", "host", "member", "pid", "request_id", "outcome"}  # In a line of text.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028\u2029]")
_is_one_word = re.compile(r"[\w./:@+-]+", re.ASCII).fullmatch

_log = logging.getLogger(__name__)
# Keeps what is logged while the settings, and so the format, are still being read.
_early = MemoryHandler(sys.maxsize, flushLevel=sys.maxsize)


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.entry(record))

    def entry(self, record: logging.LogRecord) -> Entry:
        entry = _entry(record.created, record.levelname, super().format(record))
        return entry | getattr(record, "fields", {})


class _Text(_Json):
    """Only an entry's first line starts in the first column, so no message can pass for another entry."""

    def format(self, record: logging.LogRecord) -> str:
        entry = self.entry(record)
        words = [entry["time"], entry["level"]]
        if "host" in entry:
            words.append(f"[{entry['host']}]")
        if "member" in entry:
            words.append(f"({entry['member']} pid={entry.get('pid')})")
        words.append(entry["message"])
        for name, value in entry.items():
            if name not in _NOT_REPEATED and value is not None:
                words.append(f"{name}={value if _is_one_word(str(value)) else json.dumps(value)}")
        return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], " ".join(words)).replace("\n", "\n    ")


class _PrintedAsJson(io.RawIOBase):
    """Makes an entry of each line that is printed rather than logged, by Baton, Ray or a library."""

    def __init__(self, stream: TextIO, level: str) -> None:
        self.name = stream.name
        self._stream = stream
        self._level = level
        self._rest = b""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream.fileno()

    def write(self, buffer: "ReadableBuffer", /) -> int:
        *lines, rest = (self._rest + (data := bytes(buffer))).split(b"\n")
        self._rest = rest[max(0, rest.rfind(b"\r")) :]  # Of a progress bar, only the last state is kept.
        for line in lines:
            if text := line.decode(errors="replace").rstrip().rpartition("\r")[2]:
                self._stream.write(json.dumps(_printed(text, self._level)) + "\n")
        return len(data)


def start_command_log() -> None:
    """Nothing that is logged comes out until `choose_log_format` has been called."""
    never_block_output()
    logging.getLogger("baton").addHandler(_early)
    logging.lastResort = _early


def choose_log_format(name: Literal["text", "json"]) -> None:
    """A log that has become JSON stays so. In a process that has not started a command's log, this does nothing."""
    if logging.lastResort is not _early or (_early.target and type(_early.target.formatter) is _Json):
        return
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Json() if name == "json" else _Text())
    if name == "json":
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(_PrintedAsJson(stream, level), "utf-8", "backslashreplace", write_through=True)
            for stream, level in ((sys.stdout, "INFO"), (sys.stderr, "WARNING"))
        )
    _early.setTarget(handler)
    _early.capacity = 1
    _early.flush()


def start_member_log(stream: TextIO) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Json())
    handler.addFilter(_is_news)
    logging.basicConfig(level=logging.WARNING, handlers=[handler])


def _is_news(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if a client hangs up just as its call ends, as a hand-off's sender does on its answer."""
    return not (record.exc_info and "SendStatusFromServerOperation" in str(record.exc_info[1]))


def read_entry(line: str) -> Entry:
    """Read a line from a member or a host. One that is not an entry, such as ssh's own, becomes a message."""
    with contextlib.suppress(ValueError, RecursionError):
        match entry := json.loads(line):
            case {"time": str(), "level": str(), "message": str()}:
                return dict(entry)
    return _printed(line.rstrip(), "WARNING")


def relay(entry: Entry, **origin: object) -> None:
    """Log another process's entry, with its own time and level."""
    _log.info("%s", entry["message"], extra={"fields": entry | origin})


def _printed(line: str, level: str) -> Entry:
    return _entry(time.time(), "ERROR" if line.startswith("Error: ") else level, line)


def _entry(time_s: float, level: str, message: str) -> Entry:
    stamp = datetime.fromtimestamp(time_s, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    return {"time": stamp, "level": level, "message": message}
