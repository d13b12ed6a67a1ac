"""What `baton launch` says to a host, on the stdin of its ssh: its assignment, a beat each second, and orders.

When ssh dies its command gets no signal, and when the link is cut it does not even get the end of its input.
"""

import os
import select
import signal
import threading

import msgspec

from baton.core import Role, StartupError

READY = "This host is ready."
CHANGING = "It is this host's turn to change."
BEAT, STOP = b"\n", b"stop\n"
CHANGE = b"!"  # Stop when it is this host's turn. One byte, so that no read can split it.
BEAT_S = 1.0
SILENCE_S = 30

_STDIN = 0


class HostAssignment(msgspec.Struct, frozen=True):
    variables: dict[str, str] = {}  # The secrets, which a command line would show.
    expected: dict[Role, int] | None = None
    check_only: bool = False
    prepare_only: bool = False  # A check of a host that is running.
    controllers: int = 0  # For a check, which runs `head` on every host: how many this one will really have.


def read_assignment() -> HostAssignment:
    with open(_STDIN, "rb", buffering=0, closefd=False) as stdin:  # Unbuffered, or it would swallow a "stop".
        line = stdin.readline()
    try:
        return msgspec.json.decode(line, type=HostAssignment)
    except msgspec.DecodeError as error:
        raise StartupError("--launched is for `baton launch`. Drop it to run this command by hand.") from error


def watch_heartbeat() -> threading.Event:
    """The event is set once this host is asked to change."""
    asked = threading.Event()
    threading.Thread(target=_listen, args=[asked], name="heartbeat", daemon=True).start()
    return asked


def _listen(asked: threading.Event) -> None:
    was_told = False
    while select.select([_STDIN], [], [], SILENCE_S)[0] and (heard := os.read(_STDIN, 4096)):
        if CHANGE in heard:
            asked.set()
        if heard.replace(CHANGE, b"").strip():
            was_told = True
            os.kill(os.getpid(), signal.SIGTERM)
    # No one reads the output now, and a write to it could fail or block for ever.
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for descriptor in 1, 2:
        os.dup2(nowhere, descriptor)
    if not was_told:
        os.kill(os.getpid(), signal.SIGTERM)
